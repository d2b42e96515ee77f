import json
import random
import shutil
from xml.etree import ElementTree

import pytest

from tests.support.json_graphs import CPU, attempt, chain, npu, refused

DEVICES = [npu("a", count=2), CPU]
BLOCKS = ["a", "erf", "a", "a", "shape", "a"] * 4


def verdict(folder, graph, *flags):
    outcome = attempt(folder, graph, DEVICES, "--junit", folder / "junit.xml", *flags)
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    failures = {case.get("name"): case[0].text.split("\n")[1:] for case in cases if case[0].tag == "failure"}
    assert outcome.status == (1 if failures else 0), outcome.err
    assert (folder / "bundle" / "plan.json").exists()
    return failures


def renamed(graph):
    names = [each["name"] for each in graph["nodes"]]
    for each, name in zip(graph["nodes"], random.Random(0).sample(names, len(names)), strict=True):
        each["name"] = name
    return graph


@pytest.fixture
def baseline(tmp_path):
    attempt(tmp_path, chain(*BLOCKS), DEVICES)
    return "--baseline", shutil.copy(tmp_path / "bundle" / "plan.json", tmp_path / "old.json")


def test_require_device_names_the_nodes_that_fall_back(tmp_path):
    graph = chain("a", "erf", "shape", "a")
    assert verdict(tmp_path, graph, "--require-device", "npu") == {"require-device": ["n1", "n2"]}
    assert verdict(tmp_path, graph, "--require-device", "npu:0", "--allow-fallback", "erf") == {
        "require-device": ["n2"]
    }
    assert verdict(tmp_path, graph, "--require-device", "npu", "--allow-fallback", "n[12]") == {}


def test_limits_on_subgraphs_and_latency(tmp_path):
    graph = chain("a", "erf", "a", cost_ms={"npu": 1, "cpu": 1})
    assert verdict(tmp_path, graph, "--max-subgraphs", 2, "--max-latency-ms", 3) == {}
    assert list(verdict(tmp_path, graph, "--max-subgraphs", 1, "--max-latency-ms", 2.9)) == [
        "max-subgraphs",
        "max-latency-ms",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--require-device", "nup"], 'Did you mean "npu"?'),
        (["--allow-fallback", "erf"], "require_device"),
        (["--max-latency-ms", "nan"], "max_latency_ms"),
        (["--baseline", "missing.json"], "missing.json"),
    ],
)
def test_a_gate_that_could_never_fail_is_bad_input(tmp_path, flags, cause):
    assert cause in refused(tmp_path, chain("a"), DEVICES, *flags)


@pytest.mark.slow
def test_renaming_every_node_passes_the_baseline(tmp_path, baseline):
    assert verdict(tmp_path, renamed(chain(*BLOCKS)), *baseline) == {}


@pytest.mark.slow
@pytest.mark.parametrize("op", ["erf", "new"])
@pytest.mark.parametrize("position", [0, 3, 4, 9, 12, 17, 24])
def test_one_inserted_operator_is_the_only_one_blamed(tmp_path, baseline, op, position):
    graph = renamed(chain(*BLOCKS[:position], op, *BLOCKS[position:]))
    failures = verdict(tmp_path, graph, *baseline)
    assert [name for names in failures.values() for name in names] == [graph["nodes"][position]["name"]]


def test_the_tolerance_lets_figures_grow_by_a_share(tmp_path, baseline):
    graph = chain(*BLOCKS, "erf", "a")
    assert list(verdict(tmp_path, graph, *baseline)) == ["baseline-fallback", "baseline-subgraphs", "baseline-time"]
    assert verdict(tmp_path, graph, *baseline, "--baseline-tolerance", 0.25) == {}


def test_a_run_may_be_gated_by_the_plan_that_it_replaces(tmp_path):
    attempt(tmp_path, chain("a"), DEVICES)
    assert "baseline-time" in verdict(tmp_path, chain("a", "a"), "--baseline", tmp_path / "bundle" / "plan.json")


def test_a_tolerance_may_be_in_percent_and_is_repeated_back(tmp_path, baseline):
    graph = chain(*BLOCKS, "erf", "a")
    assert "baseline-time" in verdict(tmp_path, graph, *baseline, "--baseline-tolerance", "5%")
    assert "The tolerance is 500%." in attempt(tmp_path, graph, DEVICES, *baseline, "--baseline-tolerance", 5).err


def test_a_run_without_a_plan_replaces_the_reports_of_one_that_passed(tmp_path):
    flags = ("--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "summary.md")
    assert attempt(tmp_path, chain("a"), [npu("a")], *flags).status == 0
    assert attempt(tmp_path, chain("b"), [npu("a")], *flags).status == 3
    assert "No device supports" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text
    assert "no plan" in (tmp_path / "summary.md").read_text()


def test_a_misspelt_gate_is_refused_before_the_model_is_read(tmp_path):
    assert "nup" in refused(tmp_path, tmp_path / "missing.onnx", DEVICES, "--require-device", "nup")


def test_a_baseline_that_was_priced_otherwise_still_holds_the_time(tmp_path, baseline):
    slower = chain(*BLOCKS, "a")
    assert list(verdict(tmp_path, slower, *baseline)) == ["baseline-time"]
    old = json.loads(baseline[1].read_text())
    del old["predicted"]["pricing_version"]
    baseline[1].write_text(json.dumps(old))
    outcome = attempt(tmp_path, slower, DEVICES, *baseline)
    assert outcome.status == 1
    assert "The pricing changed too" in outcome.out + outcome.err
    assert verdict(tmp_path, chain(*BLOCKS), *baseline) == {}
    assert list(verdict(tmp_path, chain(*BLOCKS, "erf", "a"), *baseline))[:2] == [
        "baseline-fallback",
        "baseline-subgraphs",
    ]
