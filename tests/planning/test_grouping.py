import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.json_graphs import CPU, chain, graph_of, layout, node, npu, planned, random_graph, refused


def test_each_node_goes_to_the_first_device_that_supports_it(tmp_path):
    plan = planned(tmp_path, chain("a", "b", "c"), [npu("a"), {"name": "dsp", "ops": ["a", "b"]}, CPU])
    assert layout(plan) == [("npu", ["n0"]), ("dsp", ["n1"]), ("cpu", ["n2"])]


def test_opposite_chains_side_by_side_make_no_cycle(tmp_path):
    graph = graph_of(node("a1", "a", "x"), node("b1", "b", "a1"), node("b2", "b", "x"), node("a2", "a", "b2"))
    assert layout(planned(tmp_path, graph, [npu("a"), CPU])) == [
        ("cpu", ["b2"]),
        ("npu", ["a1", "a2"]),
        ("cpu", ["b1"]),
    ]


def test_the_fallback_is_not_split_where_that_saves_the_accelerator_nothing(tmp_path):
    graph = graph_of(node("early", "b", "x"), node("a", "a", "x"), node("late", "b", "a", "early"))
    assert layout(planned(tmp_path, graph, [npu("a"), CPU])) == [("npu", ["a"]), ("cpu", ["early", "late"])]


def test_a_node_of_weights_alone_stays_with_its_reader(tmp_path):
    graph = graph_of(node("w", "a"), node("a1", "a", "x"), node("b", "b", "a1"), node("a2", "a", "b", "w"))
    assert layout(planned(tmp_path, graph, [npu("a"), CPU]))[-1] == ("npu", ["w", "a2"])


def most_visits_on_a_path(graph):
    """No grouping has fewer accelerator subgraphs than one path has separate visits to it."""
    nodes = {each["name"]: each for each in graph["nodes"]}
    visits = {}
    for name in sorted(nodes, key=lambda name: int(name[1:])):
        here = nodes[name]["op"] == "a"
        before = [visits[n] + (here and nodes[n]["op"] != "a") for n in nodes[name]["inputs"] if n in nodes]
        visits[name] = max([here, *before])
    return max(visits.values())


@pytest.mark.slow
@settings(max_examples=60)
@given(seed=st.integers(0, 10**6), size=st.integers(1, 40))
def test_two_devices_get_the_fewest_accelerator_subgraphs(tmp_path, seed, size):
    graph = random_graph(seed, size)
    assert planned(tmp_path, graph, [npu("a"), CPU])["instances"][0]["subgraphs"] == most_visits_on_a_path(graph)


@pytest.mark.slow
@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_more_devices_get_a_plan_that_runs_and_has_no_needless_cut(tmp_path, seed):
    devices = [npu("a"), {"name": "dsp", "ops": ["b"]}, {"name": "gpu", "ops": ["c"]}, CPU]
    order = [device for device, _ in layout(planned(tmp_path, random_graph(seed, 40, "abcd"), devices))]
    assert all(order[at] != order[at - 1] for at in range(1, len(order)))


@pytest.mark.slow
def test_a_very_long_residual_chain_needs_no_recursion(tmp_path):
    nodes = [node(f"n{at}", "ab"[at % 97 == 50], f"n{at - 1}", f"n{max(0, at - 3)}") for at in range(1, 20_000)]
    plan = planned(tmp_path, graph_of(node("n0", "a", "x"), *reversed(nodes)), [npu("a"), CPU])
    assert plan["instances"][1]["subgraphs"] == 206


def test_an_unsupported_node_is_named_with_each_devices_reason(tmp_path):
    devices = [npu("a"), {"name": "cpu", "ops": "*", "except_ops": ["nms"]}]
    message = refused(tmp_path, chain("a", "nms"), devices, status=3)
    assert 'No device supports node "n1" (nms). npu: not in its ops. cpu: ' in message
    assert "except_ops" in message


def test_an_accelerator_that_gets_nothing_is_warned_of(tmp_path):
    [warning] = planned(tmp_path, chain("conv", "conv", "relu"), [npu("pool"), CPU])["warnings"]
    assert warning.startswith("npu got no nodes: it supports none of them (conv: not in its ops")
