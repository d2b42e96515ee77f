import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.planning.limits import remedies, repair
from tests.support.json_graphs import CPU, chain, graph_of, layout, node, npu, planned, random_graph, refused, where

STRATEGIES = ["greedy-first-support", "branch-parallel", "cost-based"]
LAST_RESORT = {**CPU, "last_resort": True}


def weighing(*sizes):
    graph = chain(*"a" * len(sizes))
    for each, size in zip(graph["nodes"], sizes, strict=True):
        each["weight_bytes"] = size
    return graph


def test_greedy_takes_the_first_instance_with_room_and_warns_of_a_spill(tmp_path):
    plan = planned(tmp_path, weighing(6, 6, 3, 8), [npu("a", count=2, max_weight_bytes=10), CPU])
    assert where(plan) == {"n0": "npu:0", "n1": "npu:1", "n2": "npu:0", "n3": "cpu"}
    assert plan["moves"] == [{"nodes": ["n1", "n3"], "instance": "npu:0", "reason": "out-of-memory"}]
    assert any("spilled 1 node to the fallback" in warning for warning in plan["warnings"])


def test_weightless_nodes_do_not_go_back_to_a_full_instance(tmp_path):
    plan = planned(tmp_path, weighing(900, 0, 900, 0, 1, 0), [npu("a", count=2, max_weight_bytes=1000), CPU])
    assert layout(plan) == [("npu:0", ["n0", "n1"]), ("npu:1", ["n2", "n3", "n4", "n5"])]


def test_nor_where_like_devices_are_listed_apart(tmp_path):
    devices = [npu("a", name="left", max_weight_bytes=1000), npu("a", name="right", max_weight_bytes=2000), CPU]
    plan = planned(tmp_path, weighing(900, 0, 900, 0, 900, 0), devices)
    assert layout(plan) == [("left", ["n0", "n1"]), ("right", ["n2", "n3", "n4", "n5"])]


def test_room_is_kept_for_a_node_that_can_run_nowhere_else(tmp_path):
    plan = planned(tmp_path, weighing(8, 8), [npu("a", max_weight_bytes=10), CPU], "--pin", "n1=npu")
    assert where(plan) == {"n0": "cpu", "n1": "npu"}


def test_a_group_shares_an_instance_that_supports_all_of_it(tmp_path):
    graph = graph_of(node("p", "a", "x", group="g"), node("q", "a", "p"), node("r", "b", "q", group="g"))
    assert where(planned(tmp_path, graph, [npu("a"), CPU])) == {"p": "cpu", "q": "npu", "r": "cpu"}


def test_a_group_that_no_device_supports_whole_has_no_plan(tmp_path):
    message = refused(tmp_path, chain("a", "b", group="g"), [npu("a"), {"name": "cpu", "ops": ["b"]}], status=3)
    assert 'all of group "g"' in message


def test_live_tensors_count_against_max_memory_bytes(tmp_path):
    graph = weighing(10, 10, 10, 10)
    graph["tensors"] = {"n2": {"bytes": 500}}
    plan = planned(tmp_path, graph, [npu("a", max_memory_bytes=100), CPU])
    assert layout(plan) == [("npu", ["n0", "n1"]), ("cpu", ["n2", "n3"])]


def test_moving_one_arm_of_a_diamond_for_its_size_leaves_no_cycle(tmp_path):
    graph = graph_of(
        *(node("s1", "a", "x"), node("s2", "a", "s1")),
        *(node("l1", "b", "s2"), node("l2", "a", "l1"), node("l3", "b", "l2"), node("r", "a", "s2")),
        *(node("j1", "a", "l3", "r"), node("j2", "a", "j1")),
    )
    plan = planned(tmp_path, graph, [npu("a"), CPU], "--min-subgraph-size", "2")
    assert layout(plan) == [("npu", ["s1", "s2", "r"]), ("cpu", ["l1", "l2", "l3"]), ("npu", ["j1", "j2"])]
    assert plan["moves"] == [{"nodes": ["l2"], "instance": "npu", "reason": "below-minimum-size"}]


def test_a_pin_outranks_the_minimum_size_with_a_warning(tmp_path):
    plan = planned(tmp_path, chain(*"bab"), [npu("a", min_subgraph_size=2), CPU], "--pin", "n1=npu")
    assert where(plan)["n1"] == "npu"
    assert any("below the minimum size" in warning for warning in plan["warnings"])


def test_max_subgraphs_keeps_those_that_do_the_most(tmp_path):
    plan = planned(tmp_path, chain(*"abaaabaa"), [npu("a", max_subgraphs=1), CPU])
    assert [names for device, names in layout(plan) if device == "npu"] == [["n2", "n3", "n4"]]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_node_too_big_for_any_instance_is_named_with_a_limit_that_works(tmp_path, strategy):
    graph, devices = weighing(100, 700, 100), [npu("a", count=2, max_weight_bytes=500), LAST_RESORT]
    message = refused(tmp_path, graph, devices, "--partitioner", strategy, status=3)
    assert "No plan exists" in message
    assert 'node "n1"' in message
    assert "count:" not in message
    limit = int(re.search(r"max_weight_bytes: (\d+) on npu", message)[1])
    assert 700 <= limit <= 707
    devices[0]["max_weight_bytes"] = limit
    assert "cpu" not in where(planned(tmp_path, graph, devices, "--partitioner", strategy)).values()


def test_too_much_in_all_is_answered_with_a_count_that_works(tmp_path):
    message = refused(tmp_path, weighing(*[6] * 5), [npu("a", count=2, max_weight_bytes=10), LAST_RESORT], status=3)
    assert "No plan exists" in message
    assert "count: 5 on npu" in message


def test_greedy_does_not_claim_that_no_plan_exists_where_one_does(tmp_path):
    graph, devices = weighing(4, 4, 6, 6), [npu("a", count=2, max_weight_bytes=10), LAST_RESORT]
    assert "greedy-first-support found no plan" in refused(tmp_path, graph, devices, status=3)
    assert "cpu" not in where(planned(tmp_path, graph, devices, "--partitioner", "cost-based")).values()


@pytest.mark.slow
@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    objective=st.sampled_from(["latency", "throughput"]),
    limits=st.fixed_dictionaries(
        {},
        optional={
            "max_weight_bytes": st.integers(0, 200),
            "max_memory_bytes": st.integers(0, 500),
            "min_subgraph_size": st.integers(2, 4),
            "max_subgraphs": st.integers(0, 3),
        },
    ),
)
def test_with_an_unlimited_fallback_every_limit_is_met(tmp_path, seed, objective, limits):
    graph = random_graph(seed, 30, "aaab")
    for each in graph["nodes"][:3]:
        each["group"] = "g"
    plan = planned(tmp_path, graph, [npu("a", count=2, **limits), CPU], "--objective", objective)
    assert len({where(plan)[each["name"]] for each in graph["nodes"][:3]}) == 1
    for instance in plan["instances"][:2]:
        weights = sum(each["weight_bytes"] for each in graph["nodes"] if where(plan)[each["name"]] == instance["name"])
        sizes = [len(names) for device, names in layout(plan) if device == instance["name"]]
        assert weights <= limits.get("max_weight_bytes", weights)
        assert instance["peak_bytes"] <= limits.get("max_memory_bytes", instance["peak_bytes"])
        assert len(sizes) <= limits.get("max_subgraphs", len(sizes))
        assert all(size >= limits.get("min_subgraph_size", 1) for size in sizes)


def test_a_spill_that_more_instances_would_not_cure_names_its_node(tmp_path):
    [warning] = planned(tmp_path, weighing(1, 50), [npu("a", max_weight_bytes=10), CPU])["warnings"]
    assert '"n1" alone has 50 B of weights' in warning
    assert "count" not in warning


def test_a_light_node_goes_back_to_an_instance_with_room_before_it_spills(tmp_path):
    plan = planned(tmp_path, weighing(900, 1000, 1), [npu("a", count=2, max_weight_bytes=1000), CPU])
    assert where(plan) == {"n0": "npu:0", "n1": "npu:1", "n2": "npu:0"}


def test_subgraphs_are_dealt_to_more_instances_than_there_are_rounds(tmp_path):
    plan = planned(tmp_path, chain(*"ab" * 110), [npu("a", count=100, max_subgraphs=1), CPU])
    assert [instance["subgraphs"] for instance in plan["instances"][:-1]] == [1] * 100


def test_the_largest_node_named_is_one_that_a_limit_applies_to(tmp_path):
    graph = weighing(900, 6, 7)
    graph["nodes"][0]["op"] = "b"
    message = refused(tmp_path, graph, [npu("a", max_weight_bytes=10), LAST_RESORT], status=3)
    assert 'can\'t be divided is node "n2"' in message


def test_a_node_whose_tensors_fit_nowhere_is_the_only_one_named(tmp_path):
    graph = {**weighing(9, 1), "tensors": {"n1": {"bytes": 500}}}
    message = refused(tmp_path, graph, [npu("a", max_memory_bytes=100), LAST_RESORT], status=3)
    assert '"n1" (a) has 1 B of weights and 500 B of tensors' in message
    assert '"n0"' not in message


def test_a_minimum_size_that_leaves_no_plan_is_the_remedy_named(tmp_path):
    devices = [npu("a"), {"name": "dsp", "ops": ["a"]}, {"name": "cpu", "ops": ["b"]}]
    message = refused(tmp_path, chain(*"bab"), devices, "--min-subgraph-size", "2", status=3)
    assert "It fits with no minimum subgraph size." in message


@pytest.mark.slow
def test_remedies_for_a_big_graph_take_few_rounds_and_work(tmp_path, monkeypatch):
    rounds, group = [], repair.group
    monkeypatch.setattr(repair, "group", lambda *given: rounds.append(1) or group(*given))
    monkeypatch.setattr(remedies, "_NODES_A_SEARCH", 0)
    graph, limits = random_graph(0, 300, "aaab"), {"count": 3, "max_memory_bytes": 1000}
    message = refused(tmp_path, graph, [npu("a", **limits), LAST_RESORT], status=3)
    assert len(rounds) < 60
    offered = re.findall(r"(\w+): (\d+) on npu", message)
    assert offered
    for field, value in offered:
        planned(tmp_path, graph, [npu("a", **{**limits, field: int(value)}), LAST_RESORT])
