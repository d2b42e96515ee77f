"""Users' names stay text in the JUnit and Markdown files of `partita partition`."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.awkward_names import AWKWARD_NAMES, awkward_case
from tests.support.json_graphs import attempt


@pytest.fixture
def written(tmp_path):
    """Every node falls to the last device, and so fails the gate."""
    graph, devices = awkward_case()
    for device in devices[:-1]:
        device["ops"] = ["absent"]
    files = "--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "summary.md"
    outcome = attempt(tmp_path, graph, devices, "--require-device", AWKWARD_NAMES[0], *files)
    assert outcome.status == 1, outcome.err
    return tmp_path


def test_junit(written):
    failure = ElementTree.parse(written / "junit.xml").find(".//failure")
    assert failure.text.splitlines()[1:] == AWKWARD_NAMES
    assert AWKWARD_NAMES[0] in failure.get("message")


def test_markdown(written):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = ElementTree.fromstring(f"<body>{parser.render((written / 'summary.md').read_text('utf-8'))}</body>")
    assert [item.text for item in page.iter("li")] == [f'"{name}"' for name in AWKWARD_NAMES]
    assert [row[0].text for row in page.find("table/tbody")] == AWKWARD_NAMES
    assert not {element.tag for element in page.iter()} & {"a", "b", "em", "img", "script"}
