"""The docs' links lead somewhere, and their small examples work."""

import json
import re
from itertools import pairwise
from urllib.parse import urlsplit

import jsonschema
import pytest
import yaml

from partita.cli.main import main
from tests.support.command import partita, partition
from tests.support.doc_pages import ROOT, block, blocks, tokens

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
CONTRIBUTORS_PAGES = [ROOT / "docs/architecture.md", *sorted(ROOT.glob("docs/contributing/*.md"))]
USERS_PAGES = [page for page in PAGES if page not in CONTRIBUTORS_PAGES]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def name_of(page):
    return page.name


def links(page):
    """The file and the anchor of each relative link and image."""
    for token in tokens(page):
        for child in token.children or ():
            target = child.attrs.get("href") or child.attrs.get("src")
            if target and not (url := urlsplit(target)).scheme:
                yield ((page.parent / url.path).resolve() if url.path else page), url.fragment


def anchors(page):
    """As GitHub makes them."""
    titles = [title.content for start, title in pairwise(tokens(page)) if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def flags_named_in(page):
    """The flags in the page's `partita` commands, and those that its text names on their own."""
    commands = [line for _, text in blocks(page) for line in text.replace("\\\n", "").splitlines()]
    spans = [child.content for token in tokens(page) for child in token.children or () if child.type == "code_inline"]
    for text in commands + spans:
        if text.startswith(("partita ", "$ partita ", "--")) and not text.startswith("--build-arg"):
            yield from FLAG.findall(text)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


def test_the_readme_lists_the_users_pages_and_the_architecture_page_the_contributors():
    for index, folder in (README, "docs"), (ROOT / "docs/architecture.md", "docs/contributing"):
        assert set((ROOT / folder).glob("*.md")) - {file for file, _ in links(index)} == set()


@pytest.mark.slow
def test_every_flag_that_the_manual_names_exists(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    commands = [*re.findall(r"^    ([a-z]+)\b", help_of(), re.MULTILINE), "costs import"]
    helps = " ".join(help_of(*command.split()) for command in commands)
    named = {flag for page in USERS_PAGES for flag in flags_named_in(page)}
    assert "--max-upload" in named
    assert named - set(FLAG.findall(helps)) == set()


def test_every_devices_file_shown_fits_the_schema():
    schema = json.loads((ROOT / "docs/schemas/devices.schema.json").read_text("utf-8"))
    shown = [text for page in USERS_PAGES for _, text in blocks(page) if text.startswith("devices:")]
    assert shown
    for text in shown:
        jsonschema.validate(yaml.safe_load(text), schema)


def test_the_json_graph_is_planned_at_its_own_costs(tmp_path):
    graph = json.loads(block("docs/json-graphs.md", "json", "cost_ms"))
    plan = partition(graph, [{"name": "npu", "ops": ["conv2d"]}, {"name": "cpu", "ops": "*"}], tmp_path / "bundle")
    assert [subgraph["device"] for subgraph in plan["subgraphs"]] == ["npu", "cpu"]
    assert plan["predicted"]["latency_ms"] == 2


def test_the_strategy_shown_takes_the_faster_device_whatever_its_priority(tmp_path):
    (tmp_path / "mine.py").write_text(block("docs/plug-ins.md", "python", "class Fastest"))
    graph = json.loads(block("docs/json-graphs.md", "json", "cost_ms"))
    devices = [{"name": "cpu", "ops": "*"}, {"name": "npu", "ops": ["conv2d"]}]
    plan = partition(graph, devices, tmp_path / "bundle", "--partitioner", f"{tmp_path / 'mine.py'}:Fastest")
    assert [subgraph["device"] for subgraph in plan["subgraphs"]] == ["npu", "cpu"]


@pytest.mark.slow
def test_the_sweep_shown_is_the_examples(tmp_path, monkeypatch):
    partita("example", tmp_path, "--files-only")
    monkeypatch.chdir(tmp_path)
    command, shown = block("docs/sweeps.md", "console", "sweep").replace("\\\n", "").split("\n", 1)
    assert partita(*command.split()[2:]).out == shown


def test_the_indexes_shown_are_the_examples(tmp_path):
    partita("example", tmp_path, "--files-only")
    files = tmp_path / "two-branches.onnx", tmp_path / "two-branches.devices.yaml", tmp_path / "bundle"
    plan = partition(*files, "--partitioner", "branch-parallel")
    for shown, subgraph in zip(json.loads(block("docs/plans.md", "json", "npu:1")), plan["subgraphs"], strict=True):
        assert shown.items() <= subgraph.items()


@pytest.mark.parametrize("page", CONTRIBUTORS_PAGES, ids=name_of)
def test_the_source_files_named_for_contributors_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"`((?:partita|devices|partitioners|service|tests|docs)/[\w./]*)`", text)
    for package, files in re.findall(r"^\| `(\w+)` \|.*\| (`.*\.py`) \|$", text, re.MULTILINE):
        paths += [f"partita/{package}/{file}" for file in re.findall(r"`(.+?)`", files)]
    assert [path for path in paths if not (ROOT / path).exists()] == []
