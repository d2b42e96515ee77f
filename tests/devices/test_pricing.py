import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.basics.errors import InputError
from partita.devices.cost_tables import CostLayers, CostTable, KindCosts, parse_cost_table
from partita.devices.devices_file import devices_from
from partita.devices.node_prices import price_graph
from partita.devices.spec import Link
from partita.devices.table_builder import merge_tables, node_costs, table_json
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.runtime.runtime_settings import Runtime

X = Tensor("x", "float32", ("batch", 8), (1, 8))
NODES = [Node(op, op, (), (), operands=(X,), results=(X,), flops=1e6, accessed_bytes=1000) for op in "ABCD"]
CPU = {"name": "cpu", "ops": "*"}
NPU = {"name": "npu", "ops": ["A"]}


def price(nodes=NODES, devices=(CPU,), runnable=True, **layers):
    graph = Graph(tuple(nodes), {}, (), (), [], [], runnable)
    return price_graph(graph, devices_from(list(devices)), CostLayers(**layers))


def table(times, nodes=NODES, kind="cpu", **fields):
    costs = node_costs((node, times[node.name]) for node in nodes if node.name in times)
    return CostTable(format_version=1, kinds=[KindCosts(kind=kind, nodes=costs, **fields)])


def test_a_json_node_takes_its_own_times_and_one_ms_elsewhere():
    nodes = [replace(NODES[0], cost_ms={"npu": 0.0}), replace(NODES[1], cost_ms={})]
    npu, cpu = price(nodes, [NPU, CPU], runnable=False, tables=(table({"A": 9}, launch_ms=9),))
    assert (npu.node_ms, cpu.node_ms) == ((0, 1), (1, 1))
    assert (cpu.launch_ms, cpu.link, cpu.priced_by, cpu.assumed) == (0, None, {"cost_ms": 2}, {})
    assert "JSON graph" in npu.warnings[0]


def test_the_roofline_takes_the_slower_of_arithmetic_and_memory():
    nodes = [replace(NODES[0], flops=4e9), replace(NODES[1], accessed_bytes=10**8)]
    (cpu,) = price(nodes, [{**CPU, "gflops": 2000, "memory_gb_per_s": 20}])
    assert cpu.node_ms == pytest.approx((2, 5))
    assert (cpu.priced_by, cpu.assumed) == ({"roofline": 2}, {})


@pytest.mark.parametrize("changed", [0, 1], ids=["on the first", "on the fallback"])
@pytest.mark.parametrize(
    "field",
    [
        {"max_memory_bytes": "1GiB"},
        {"max_weight_bytes": "1GiB"},
        {"max_subgraphs": 4},
        {"min_subgraph_size": 2},
        {"launch_ms": 0.1},
        {"core_share": 0.5},
        {"last_resort": True},
        {"ask_timeout_s": 5},
        {"runtime": {"threads": 2, "fuser": "basic", "provider": "CPUExecutionProvider"}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_limit_or_a_setting_makes_neither_of_two_cpus_faster(field, changed):
    devices = [{**CPU, "name": "other"}, dict(CPU)]
    devices[changed] |= field
    assert [cost.assumed for cost in price(devices=devices)] == [{"gflops": 50, "memory_gb_per_s": 10}] * 2


@pytest.mark.parametrize(
    "field",
    [
        {"except_ops": ["Erf"]},
        {"static_shapes_only": True},
        {"tops": 4},
        {"link": {"gb_per_s": 4}},
        {"runtime": {"provider": "cuda"}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_other_support_speeds_a_link_or_a_provider_show_an_accelerator(field):
    assert price(devices=[{**CPU, "name": "other", **field}, CPU])[0].assumed["gflops"] == 1000


def test_the_speed_of_a_link_does_not_tell_two_devices_apart():
    devices = [{**CPU, "name": name, "link": {"gb_per_s": speed}} for name, speed in (("a", 1), ("b", 2))]
    assert [cost.assumed["gflops"] for cost in price(devices=devices)] == [50, 50]


def test_assumed_speeds_are_stated_and_only_a_true_accelerator_is_faster():
    npu, twin, cpu = price(devices=[{**NPU, "memory_gb_per_s": 5}, {**CPU, "name": "other"}, CPU])
    assert npu.assumed == {"gflops": 1000}
    assert cpu.assumed == twin.assumed == {"gflops": 50, "memory_gb_per_s": 10}
    assert cpu.node_ms[0] == pytest.approx(20 * npu.node_ms[0])


def test_the_layers_in_order():
    tables = (table({"A": 1, "B": 5}), table({"B": 3}), table({"B": 4}))
    (cpu,) = price(preferred=table({"A": 9}), tables=tables, fallback=table({"A": 1, "B": 1, "C": 7}))
    assert cpu.node_ms == pytest.approx((9, 3, 7, 0.02))
    assert cpu.priced_by == {"preferred": 1, "costs": 1, "fallback": 1, "roofline": 1}
    assert cpu.warnings == ()


def test_measured_overheads_fill_in_only_what_the_devices_file_leaves_out():
    measured = table({"A": 1}, launch_ms=0.5, link=Link(gb_per_s=3))
    (cpu,) = price(preferred=table({"B": 1}), tables=(measured,))
    assert (cpu.launch_ms, cpu.link) == (0.5, Link(gb_per_s=3))
    (cpu,) = price(devices=[{**CPU, "launch_ms": 0, "link": {"gb_per_s": 8}}], tables=(measured,))
    assert (cpu.launch_ms, cpu.link) == (0, Link(gb_per_s=8))


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"name": "renamed", "operands": (replace(X, name="z", shape=(1, 8)),)}, True),
        ({"op": "Other"}, False),
        ({"attributes": {"axis": 1}}, False),
        ({"operands": (replace(X, dtype="int8"),)}, False),
        ({"operands": (replace(X, assumed_shape=(2, 8)),)}, False),
        ({"operands": (replace(X, constant=True),)}, False),
        ({"results": (replace(X, assumed_shape=(8,)),)}, False),
    ],
)
def test_the_key_is_operator_attributes_shapes_and_types(change, found):
    (cpu,) = price([replace(NODES[0], **change)], tables=(table({"A": 1}),))
    assert cpu.priced_by == {"costs" if found else "roofline": 1}
    assert found or "hold none of this model's nodes" in cpu.warnings[0]


def test_a_table_prices_its_own_kind_under_its_own_runtime():
    tables = (table({"A": 1}, kind="core", runtime=Runtime(threads=1)),)
    one_thread = {"ops": "*", "runtime": {"threads": 1}}
    devices = [{"name": "core", **one_thread}, {"name": "b", "kind": "core", **one_thread}]
    devices += [{"name": "c", **one_thread}, {"name": "d", "kind": "core", "ops": "*"}]
    assert ["costs" in costs.priced_by for costs in price(devices=devices, tables=tables)] == [True, True, False, False]
    assert 'table for "core" was not used' in price(devices=devices[2:], tables=tables)[0].warnings[0]
    empty = parse_cost_table(b'{"format_version": 1, "kinds": []}', "costs")
    assert "list of kinds is empty" in price(tables=(empty,))[0].warnings[0]


def test_odd_attributes_survive_the_file():
    attributes = {"max": math.inf, "nan": (math.nan, 0.1), "mode": "ü\n", "trees": tuple(range(10_000)), "none": ()}
    nodes = [replace(NODES[0], attributes=attributes)]
    written = table_json(table({"A": 2}, nodes))
    assert len(written) < 500
    assert price(nodes, tables=(parse_cost_table(written.decode().encode("utf-16"), "costs"),))[0].node_ms == (2,)


TABLES = st.builds(
    table,
    st.dictionaries(st.sampled_from("ABC"), st.integers(0, 3)),
    kind=st.sampled_from(["cpu", "npu"]),
    runtime=st.sampled_from([None, Runtime(), Runtime(threads=1)]),
    launch_ms=st.none() | st.integers(0, 3),
    link=st.none() | st.builds(Link, gb_per_s=st.integers(1, 2), latency_ms=st.integers(0, 1)),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(TABLES, min_size=1, max_size=4))
def test_a_merged_table_prices_as_its_parts_do(tables):
    merged = parse_cost_table(table_json(merge_tables(tables)), "costs")
    apart, together = (price(devices=[NPU, CPU], tables=tuple(each)) for each in (tables, [merged]))
    assert [replace(costs, warnings=()) for costs in apart] == [replace(costs, warnings=()) for costs in together]


def with_node(**fields):
    return json.dumps({"format_version": 1, "kinds": [{"kind": "cpu", "nodes": [{"op": "A", "ms": 1, **fields}]}]})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (with_node()[:-5], "malformed"),
        ("[]", "partita costs import"),
        ('{"devices": []}', "not a cost table"),
        ('{"format_version": 2, "entries": []}', "Upgrade Partita"),
        (with_node(ms=-1), r"kinds\[0\].nodes\[0\].ms"),
        (with_node(ms=True), "should be a number"),
        (with_node(input=[]), 'Did you mean "inputs"'),
        (with_node(attributes={"a": [[1]]}), "a list of them"),
        (with_node(inputs=["float32[1, 8]"]), "such as"),
    ],
)
def test_a_bad_table_names_its_cause(text, words):
    with pytest.raises(InputError, match=words) as caught:
        parse_cost_table(text.encode(), "preferred_costs")
    assert caught.value.field == "preferred_costs"
