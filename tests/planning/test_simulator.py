import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.json_graphs import CPU, chain, graph_of, node, npu, planned, random_graph

MB = 1_000_000
LINK = {"gb_per_s": 1, "latency_ms": 0.25}


def test_a_tensor_is_moved_in_once_and_out_once(tmp_path):
    graph = graph_of(
        node("p", "a", "x", cost_ms={"npu": 2}),
        node("q", "b", "p", cost_ms={"cpu": 3}),
        node("r", "a", "q", "p", "x"),
        sizes={"x": MB, "p": 2 * MB, "q": 4 * MB, "r": 8 * MB},
    )
    plan = planned(tmp_path, graph, [npu("a", link=LINK, launch_ms=0.5), CPU])
    first, last = 0.5 + 1.25 + 2 + 2.25, 0.5 + 4.25 + 1 + 8.25
    assert [(each["start_ms"], each["end_ms"]) for each in plan["subgraphs"]] == [(0, 6), (6, 9), (9, 23)]
    assert plan["predicted"]["latency_ms"] == pytest.approx(first + 3 + last)
    assert plan["predicted"]["period_ms"] == pytest.approx(first + last)
    assert plan["in_flight"] == 1
    assert any("slower than the fallback alone" in warning for warning in plan["warnings"])


def test_independent_subgraphs_overlap(tmp_path):
    graph = graph_of(node("p", "a", "x", cost_ms={"npu": 5}), node("q", "b", "x", cost_ms={"cpu": 4}))
    assert planned(tmp_path, graph, [npu("a"), CPU])["predicted"]["latency_ms"] == 5


@pytest.mark.parametrize(("ops", "in_flight"), [("a", 1), ("ab", 3), ("abc", 4), ("aaab", 3), ("abab", 3)])
def test_in_flight_is_what_the_period_needs_and_one_to_spare(tmp_path, ops, in_flight):
    devices = [npu("a"), {"name": "dsp", "ops": ["c"]}, CPU]
    assert planned(tmp_path, chain(*ops), devices, "--objective", "throughput")["in_flight"] == in_flight


def test_a_request_is_spare_only_if_the_memory_limit_has_room_for_it(tmp_path):
    graph = graph_of(node("p", "a", "x"), node("q", "b", "p"), sizes={"p": MB})
    plans = [
        planned(tmp_path, graph, [npu("a", max_memory_bytes=limit), CPU], "--objective", "throughput")
        for limit in (3 * MB - 1, 3 * MB)
    ]
    assert [(plan["in_flight"], plan["instances"][0]["peak_bytes"]) for plan in plans] == [(2, 2 * MB), (3, 3 * MB)]


@pytest.mark.parametrize(
    ("shares", "ends", "period"),
    [((0.5, 0.5, 0), [6, 2, 3], 6), ((1, 1, 0), [8, 4, 3], 8), ((1, 0.5, 0.5), [8.5, 4, 5.5], 8.5)],
)
def test_subgraphs_slow_down_while_they_ask_for_more_cores_than_there_are(tmp_path, shares, ends, period):
    times = {"a": 6, "b": 2, "c": 3}
    graph = graph_of(*(node(op, op, "x", cost_ms={op: ms}) for op, ms in times.items()))
    devices = [{"name": op, "ops": [op], "core_share": share} for op, share in zip(times, shares, strict=True)]
    plan = planned(tmp_path, graph, devices)
    assert {each["device"]: each["end_ms"] for each in plan["subgraphs"]} == dict(zip(times, ends, strict=True))
    assert (plan["predicted"]["latency_ms"], plan["predicted"]["period_ms"]) == (max(ends), period)
    assert any("too few cores" in warning for warning in plan["warnings"]) == (sum(shares) > 1)


@pytest.mark.parametrize(("first_ms", "second_ms", "period"), [(5, 5, 7.5), (6, 4, 8), (2, 8, 9)])
def test_a_pipeline_on_shared_cores_is_still_best_when_balanced(tmp_path, first_ms, second_ms, period):
    graph = graph_of(node("p", "a", "x", cost_ms={"a": first_ms}), node("q", "b", "p", cost_ms={"b": second_ms}))
    devices = [{"name": op, "ops": [op], "core_share": 0.75} for op in "ab"]
    assert planned(tmp_path, graph, devices, "--objective", "throughput")["predicted"]["period_ms"] == period


@pytest.mark.parametrize(
    "stages", [[(9.9, 0), (10, 0.5), (5, 1)], [(10.1, 0), (10, 0.5), (5, 1)], [(10, 0), (10, 0.75), (5, 0.75)]]
)
def test_a_busier_accelerator_does_not_hide_that_other_stages_share_cores(tmp_path, stages):
    nodes, devices = [], []
    for (op, source), (ms, share) in zip(["ax", "ba", "cb"], stages, strict=True):
        nodes.append(node(op, op, source, cost_ms={op: ms}))
        devices.append({"name": op, "ops": [op], "core_share": share})
    assert planned(tmp_path, graph_of(*nodes), devices, "--objective", "throughput")["predicted"]["period_ms"] == 12.5


def test_cost_based_makes_no_cut_for_an_overlap_that_the_cores_forbid(tmp_path):
    graph = graph_of(node("p", "a", "x"), node("q", "a", "x"))
    devices = [[{**CPU, "count": 2, "launch_ms": 0.1, "core_share": share}] for share in (0.5, 1)]
    plans = [planned(tmp_path, graph, each, "--partitioner", "cost-based") for each in devices]
    assert [(len(plan["subgraphs"]), plan["predicted"]["latency_ms"]) for plan in plans] == [(2, 1.1), (1, 2.1)]


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_devices_that_each_take_all_cores_take_the_sum_of_their_times(tmp_path_factory, seed):
    devices = [npu("a", core_share=1, link=LINK), {**CPU, "core_share": 1}]
    plan = planned(tmp_path_factory.mktemp("shared"), random_graph(seed, 12), devices)
    total = pytest.approx(sum(each["busy_ms"] for each in plan["instances"]))
    assert (plan["predicted"]["latency_ms"], plan["predicted"]["period_ms"]) == (total, total)
