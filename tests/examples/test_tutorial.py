"""The tutorial's commands work as typed, and print what it shows."""

import re
import subprocess

import pytest

from tests.support.doc_pages import blocks, typed

# Only a busy machine prints these, so the page can't show them.
PROGRESS = re.compile(r"^.* \(\d+ s\)\n", re.MULTILINE)


def matches(shown, printed):
    """`...` stands for any lines where it is a line of its own, and otherwise for the rest of a word or line."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )
    return re.fullmatch(pattern, printed) is not None


@pytest.mark.downloads
@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # The two streams come in the order that a terminal shows.
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    for language, text in blocks("docs/tutorial.md"):
        if language == "yaml":
            (tmp_path / "devices.yaml").write_text(text)
        elif language == "sh":
            typed(text, tmp_path)
        else:
            command, shown = re.fullmatch(r"\$ ((?:[^\n]*\\\n)*[^\n]*\n)(.*)", text, re.DOTALL).groups()
            output = typed(f"set +e\n{command}", tmp_path, stderr=subprocess.STDOUT)
            printed = PROGRESS.sub("", output.decode())
            assert matches(shown, printed), f"{command}\n{printed}"
    assert "Erf" in (tmp_path / "report.html").read_text("utf-8")
    assert 'failures="0"' in (tmp_path / "gates.xml").read_text("utf-8")
