import pytest

from tests.support.json_graphs import CPU, chain, graph_of, node, npu, planned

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


@pytest.mark.parametrize(("ops", "in_flight"), [("a", 1), ("ab", 2), ("abc", 3), ("aaab", 2), ("abab", 2)])
def test_in_flight_is_what_the_period_needs(tmp_path, ops, in_flight):
    devices = [npu("a"), {"name": "dsp", "ops": ["c"]}, CPU]
    assert planned(tmp_path, chain(*ops), devices, "--objective", "throughput")["in_flight"] == in_flight
