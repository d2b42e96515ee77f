import itertools

import pytest

from tests.support.json_graphs import CPU, graph_of, node, planned, refused, where

DEVICES = [{"name": "npu", "count": 2, "ops": "*", "except_ops": ["nms"]}, CPU]
GRAPH = graph_of(
    node("/stem/conv", "conv", "in:0"),
    node("/left/conv", "conv", "/stem/conv"),
    node("/left/relu", "relu", "/left/conv"),
    node("sum", "vendor:add", "/left/relu", "in:0"),
    node("boxes", "nms", "sum"),
    inputs=["in:0"],
)


def fallen(plan):
    return sorted(name for name, device in where(plan).items() if device == "cpu" and name != "boxes")


def with_rules(folder, text, *flags, encoding="utf-8"):
    (folder / "rules.txt").write_bytes(text.encode(encoding))
    return planned(folder, GRAPH, DEVICES, "--partition-config", folder / "rules.txt", *flags)


@pytest.mark.parametrize("strategy", ["greedy-first-support", "branch-parallel", "cost-based"])
def test_the_narrowest_pin_wins_under_every_strategy(tmp_path, strategy):
    pins = ["--pin=/left/relu=npu:0", "--pin=/left/*=npu:1", "--pin=conv=cpu", "--pin=op:vendor:add = npu:1"]
    plan = planned(tmp_path, GRAPH, DEVICES, *pins, "--partitioner", strategy)
    assert where(plan) == {
        "/stem/conv": "cpu",
        "/left/conv": "npu:1",
        "/left/relu": "npu:0",
        "sum": "npu:1",
        "boxes": "cpu",
    }


def test_a_pin_that_matches_nothing_is_reported(tmp_path):
    plan = planned(tmp_path, GRAPH, DEVICES, "--pin", "Relu=cpu")
    assert 'The pin "Relu=cpu" matches no node. Did you mean "relu"?' in plan["warnings"]


@pytest.mark.parametrize(
    ("pins", "status", "cause"),
    [
        (["conv"], 2, "Write it like"),
        (["conv=npy"], 2, 'Did you mean "npu"?'),
        (["boxes=npu"], 3, "except_ops"),
        (["sum=npu", "sum=cpu"], 3, 'the pin "sum=npu" and the pin "sum=cpu"'),
    ],
)
def test_bad_pins(tmp_path, pins, status, cause):
    assert cause in refused(tmp_path, GRAPH, DEVICES, *(f"--pin={pin}" for pin in pins), status=status)


@pytest.mark.parametrize(
    ("rule", "nodes"),
    [
        ("conv", ["/left/conv", "/stem/conv"]),
        ("conv:", ["/left/conv", "/stem/conv"]),
        ("conv:/stem/conv", ["/left/conv"]),
        ("conv::/stem/conv", ["/stem/conv"]),
        ("conv:in:0:/stem/conv", ["/stem/conv"]),
        ("vendor:add: in:0 , /left/relu :sum", ["sum"]),
    ],
)
def test_a_rule_matches_nodes_that_have_all_its_tensors(tmp_path, rule, nodes):
    assert fallen(with_rules(tmp_path, rule)) == nodes


def test_all_rules_apply_in_any_order(tmp_path):
    for rules in itertools.permutations(["conv::/stem/conv", "conv::/left/conv", "relu"]):
        assert fallen(with_rules(tmp_path, "\n".join(rules))) == ["/left/conv", "/left/relu", "/stem/conv"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_rules_as_windows_saves_them(tmp_path, encoding):
    assert fallen(with_rules(tmp_path, " relu \r\n\r\n# why\r\n", encoding=encoding)) == ["/left/relu"]


def test_a_rule_that_matches_nothing_is_reported(tmp_path):
    plan = with_rules(tmp_path, "RELU\nconv:in:0,sum")
    assert fallen(plan) == []
    assert plan["warnings"][:2] == [
        'The partition config\'s rule "RELU" matches no node. Did you mean "relu"?',
        'The partition config\'s rule "conv:in:0,sum" matches no node. No such node has all those tensors.',
    ]


def test_comments_and_spacing_in_the_rules_leave_the_plan_the_same(tmp_path):
    assert with_rules(tmp_path, "relu\nRELU") == with_rules(tmp_path, "# why\r\n\r\n  relu \r\nRELU\r\nrelu\r\n")


def test_a_rule_without_an_operator_is_refused_by_its_line(tmp_path):
    (tmp_path / "rules.txt").write_text("# why\n:in:0")
    assert "line 2" in refused(tmp_path, GRAPH, DEVICES, "--partition-config", tmp_path / "rules.txt")


def test_a_flood_of_stale_rules_and_pins_is_counted(tmp_path):
    plan = with_rules(tmp_path, "\n".join(f"conv:t{at}" for at in range(99)), *(f"--pin=n{at}=cpu" for at in range(50)))
    assert len(plan["warnings"]) < 25
    assert {"99 rules of the partition config match no node in all.", "50 pins match no node in all."} < {
        *plan["warnings"]
    }


@pytest.mark.parametrize(
    ("pattern", "nodes"),
    [
        ("*/conv", ["/left/conv", "/stem/conv"]),
        ("/[ls]*/r?lu", ["/left/relu"]),
        ("su*", ["sum"]),
        ("op:vendor:*", ["sum"]),
        ("/left", []),
    ],
)
def test_globs(tmp_path, pattern, nodes):
    assert fallen(planned(tmp_path, GRAPH, DEVICES, f"--pin={pattern}=cpu")) == nodes
