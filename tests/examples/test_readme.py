"""The README's lines work as typed, and the docs' links lead somewhere."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import partita

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def block(language, holding):
    [found] = [text for text in re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL) if holding in text]
    return found


def typed(lines, folder):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*"}
    return subprocess.run(["bash", "-ec", lines], cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.slow
def test_the_server_replies_with_the_commands_plan(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = block("sh", "partita serve").replace("8000", str(port))
    output = typed(f"export PARTITA_PORT={port}\ntrap 'kill $!; wait' EXIT\n{lines}", tmp_path)
    assert (
        partita("partition", tmp_path / "two-branches.onnx", "--devices", "nnapi", "--out", tmp_path / "b").status == 0
    )
    assert output.endswith((tmp_path / "b" / "plan.json").read_bytes())


@pytest.mark.slow
def test_your_own_model(tmp_path):
    partita("example", tmp_path, "--files-only")
    (tmp_path / "two-branches.onnx").rename(tmp_path / "model.onnx")
    (tmp_path / "devices.yaml").write_text(block("yaml", "devices:"))
    typed(block("sh", "partita verify"), tmp_path)
    assert json.loads((tmp_path / "bundle" / "plan.json").read_text())["partitioner"] == "cost-based"
    assert (tmp_path / "report.html").stat().st_size


def test_every_link_leads_to_a_file_and_every_page_is_listed():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert [page.name for page in pages if f"(docs/{page.name})" not in README] == []
