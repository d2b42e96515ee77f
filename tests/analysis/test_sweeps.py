import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita import ModelPartitioner, PartitaError, Placement, partition, sweep
from partita.devices.spec import Device
from tests.support.command import partita, write_json
from tests.support.json_graphs import CPU, chain, npu, random_graph
from tests.support.onnx_models import floats, model_from

GRAPH = chain(*"aaaa", cost_ms={"npu": 1, "cpu": 50}, weight_bytes=1024)
DEVICES = [npu("a"), CPU]
GREEDY = "greedy-first-support"
SPEEDS = {"gflops": 1, "memory_gb_per_s": 1000}


def command(folder, *flags, graph=GRAPH, devices=DEVICES):
    model, listed = write_json(folder / "graph.json", graph), write_json(folder / "devices.json", devices)
    return partita("sweep", model, "--devices", listed, *flags)


def two_products(operator="Relu"):
    text = f"g (float[n, 64] x) => (float[n, 64] y) {{ a = MatMul(x, v)  b = {operator}(a)  y = MatMul(b, w) }}"
    return model_from(text, v=floats(64, 64), w=2 * floats(64, 64))


def test_rows_come_in_the_order_given_and_the_least_cannot_be_weakened(tmp_path):
    flags = ("--vary", "npu.count=4,1,2", "--vary", "npu.launch_ms=0,1", "--max-period-ms", 2)
    result = command(tmp_path, *flags, "--json").json()
    assert (result["partitioner"], result["objective"]) == ("cost-based", "throughput")
    rows = [(*row["settings"].values(), row["period_ms"], row["meets"]) for row in result["rows"]]
    assert rows == [
        (4, 0, 1, True),
        (4, 1, 2, True),
        (1, 0, 4, False),
        (1, 1, 5, False),
        (2, 0, 2, True),
        (2, 1, 3, False),
    ]
    assert result["least"] == [{"npu.count": 4, "npu.launch_ms": 1}, {"npu.count": 2, "npu.launch_ms": 0}]
    lines = command(tmp_path, *flags).out.splitlines()
    assert lines[3].split() == ["4", "1", "8", "ms", "2", "ms", "4", "4", "meets,", "least"]
    assert lines[-2:] == ["  npu.count=4, npu.launch_ms=1", "  npu.count=2, npu.launch_ms=0"]


@pytest.mark.parametrize("field", ["max_memory_bytes", "max_subgraphs", "min_subgraph_size", "runtime.threads"])
def test_varying_a_limit_or_a_setting_makes_neither_of_two_cpus_faster(field):
    values = [10**9, 10**10] if field.endswith("bytes") else [1, 2]
    devices = [{**CPU, "name": "other"}, CPU]
    rows = sweep(two_products(), devices, vary={f"other.{field}": values}, partitioner=GREEDY).rows
    alone_ms = partition(two_products(), [CPU]).predicted.latency_ms
    assert [row.latency_ms for row in rows] == [alone_ms, alone_ms]


def test_a_point_where_nothing_fits_is_a_row(tmp_path):
    vary = {"npu.max_weight_bytes": ["1KiB", "2 kib", 4096], "npu.count": [1, 2]}
    result = sweep(GRAPH, [npu("a")], vary=vary)
    assert [row.latency_ms for row in result.rows] == [None, None, None, 4, 4, 4]
    assert "4.0 KiB of weights may run only on npu" in result.rows[0].error
    assert [list(each.values()) for each in result.least] == [[2048, 2], [4096, 1]]
    outcome = command(tmp_path, "--vary=npu.max_weight_bytes=1,2", "--out", tmp_path / "p.html", devices=[npu("a")])
    assert (outcome.status, "No point has a plan." in outcome.out) == (0, True)
    assert "No point has a plan" in (tmp_path / "p.html").read_text()


def test_a_weaker_points_plan_is_kept_where_the_partitioner_does_worse():
    slow = chain("a", "a", cost_ms={"npu": 5, "cpu": 1}, weight_bytes=10)
    result = sweep(slow, DEVICES, vary=["npu.max_weight_bytes=0,10,20"], partitioner=GREEDY)
    assert [(row.latency_ms, row.planned_at) for row in result.rows] == [(2, None), *[(2, result.least[0])] * 2]
    assert "with the plan of npu.max_weight_bytes=0" in result.text()


class Scattering(ModelPartitioner):
    name = "scattering"

    def place(self, problem):
        choices = {node.name: problem.candidates(node) for node in problem.nodes}
        return Placement({name: each[at % len(each)] for at, (name, each) in enumerate(choices.items())})


FIELDS = {
    "count": [1, 2, 3],
    "link.gb_per_s": [1e-5, 1e-3],
    "link.latency_ms": [0.7, 0],
    "launch_ms": [2, 0.1],
    "max_weight_bytes": [10, 50, 200],
    "max_subgraphs": [0, 1, 3],
    "min_subgraph_size": [3, 1],
}


@pytest.mark.slow
@settings(max_examples=16, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 999),
    st.lists(st.sampled_from(sorted(FIELDS)), min_size=2, max_size=2, unique=True),
    st.sampled_from([GREEDY, "branch-parallel", "cost-based", Scattering]),
    st.sampled_from(["latency", "throughput"]),
)
def test_more_hardware_is_never_worse_and_no_row_is_worse_than_its_own_plan(seed, fields, strategy, objective):
    graph, link = random_graph(seed, 5 if strategy == "cost-based" else 12), {"gb_per_s": 1e-4}
    for at, each in enumerate(graph["nodes"]):
        each["cost_ms"] = {"npu": (0.2, 2)[at % 3 == 0], "cpu": 1}
    options = {"partitioner": strategy, "objective": objective}
    result = sweep(
        graph, [npu("a", link=link), CPU | {"count": 2}], vary={f"npu.{f}": FIELDS[f] for f in fields}, **options
    )
    steps = product(*(range(len(FIELDS[field])) for field in fields))
    figures = dict(zip(steps, map(result.ms, result.rows), strict=True))
    for (a, b), (c, d) in product(figures, repeat=2):
        assert not (a <= c and b <= d) or figures[c, d] <= figures[a, b] * (1 + 1e-9)
    for row in result.rows:
        device = npu("a", link=dict(link))
        for name, value in row.settings.items():
            (device["link"] if ".link." in name else device)[name.rpartition(".")[2]] = value
        alone = partition(graph, [device, CPU | {"count": 2}], **options).predicted
        assert result.ms(row) <= result.ms(alone) * 1.001
        assert row.planned_at or result.ms(row) == pytest.approx(result.ms(alone), rel=1e-3)


def test_a_row_that_is_worse_for_its_memory_limit_gets_a_warning():
    """Faster instances keep more requests in flight, and each holds its tensors."""
    graph = chain("a", "b", cost_ms={"npu": 1, "cpu": 1}) | {"tensors": {"n0": {"bytes": 100}}}
    devices = [npu("a", max_memory_bytes=150), {"name": "cpu", "ops": ["b"]}]
    result = sweep(graph, devices, vary=["npu.launch_ms=1000,0"], objective="throughput")
    assert [row.meets for row in result.rows] == [True, False]
    assert result.warnings[-1].startswith("npu.launch_ms=0 does worse than npu.launch_ms=1000")


def test_each_size_of_a_dimension_has_its_own_least():
    model, devices = two_products(), [npu("MatMul", "Relu", **SPEEDS), CPU | SPEEDS | {"gflops": 0.001}]
    result = sweep(model, devices, vary={"dim.n": [4, 1], "npu.gflops": [1, 4]}, dim={"n": 9}, max_latency_ms=0.02)
    assert result.least == [{"dim.n": 4, "npu.gflops": 4}, {"dim.n": 1, "npu.gflops": 1}]
    assert result.rows[0].latency_ms == partition(model, devices, dim={"n": 4}).predicted.latency_ms
    with pytest.raises(PartitaError, match=r'At dim\.m=1: The model has no dimension named "m"'):
        sweep(model, devices, vary=["dim.m=1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "device", "vary", "options"),
    [
        ("Relu", {}, "npu.opset=13,17", {"dim": {"n": 2}}),
        ("Relu", {}, "npu.gflops=1,2", {"variant": {"one": {"n": 1}, "two": {"n": 2}}}),
        ("HardSwish", {"ops": ["MatMul", "HardSigmoid", "Mul"]}, "npu.gflops=1,2", {"rewrite": True}),
        ("Relu", {"ops": [], "ask_provider": True, "max_weight_bytes": 20_000}, "npu.count=1,2", {"dim": {"n": 2}}),
    ],
    ids=["opsets", "variants", "rewrites", "asking"],
)
def test_rows_are_what_partition_gives_with_the_same_options(operator, device, vary, options):
    model, device, cpu = (
        two_products(operator),
        npu("MatMul", "Relu", **SPEEDS) | device,
        CPU | SPEEDS | {"gflops": 0.1},
    )
    for row in sweep(model, [device, cpu], vary=vary, partitioner=GREEDY, **options).rows:
        changed = device | {name.removeprefix("npu."): value for name, value in row.settings.items()}
        plans = partition(model, [changed, cpu], **options).by_variant().values()
        assert row.latency_ms == sum(each.predicted.latency_ms for each in plans)
    assert row.fallback_nodes == 0


def test_a_varied_link_keeps_the_latency_that_a_cost_table_measured():
    table = {"format_version": 1, "kinds": [{"kind": "npu", "link": {"gb_per_s": 1, "latency_ms": 100}, "nodes": []}]}
    devices = [npu("MatMul", "Relu"), CPU]
    result = sweep(two_products(), devices, vary=["npu.link.gb_per_s=8"], costs=table, partitioner=GREEDY)
    assert result.rows[0].latency_ms == pytest.approx(200, abs=0.1)


def test_what_may_mislead_gets_a_warning():
    result = sweep(GRAPH, DEVICES, vary=["npu.gflops=1,2"], objective="latency", max_period_ms=2, pin=["typo=cpu"])
    pin, speed, objective = result.warnings
    assert "matches no node" in pin
    assert speed == "npu.gflops changes nothing, since each node's time comes from its cost_ms."
    assert objective.endswith("Try --objective throughput.")


def test_a_warning_about_some_of_the_questions_names_them():
    table = {"format_version": 1, "kinds": [{"kind": "npu", "runtime": {"threads": 1}, "nodes": []}]}
    vary = {"npu.runtime.threads": [1, 2, 4], "npu.count": [1, 2]}
    result = sweep(two_products(), [npu("MatMul", "Relu"), CPU], vary=vary, costs=table, partitioner=GREEDY)
    start = 'At npu.runtime.threads=2 and 1 other setting: A cost table for "npu" was not used'
    assert any(each.startswith(start) for each in result.warnings)


def test_every_numeric_field_of_a_device_can_vary():
    schema = Device.model_json_schema()
    owners = {"": schema, "link.": schema["$defs"]["Link"], "runtime.": schema["$defs"]["Runtime"]}
    numeric = [
        f"npu.{owner}{name}"
        for owner, part in owners.items()
        for name, field in part["properties"].items()
        if re.search("^(?!.*'(array|object)').*'(integer|number)'", str(field))
    ]
    vary = {name: 3 if name.endswith("version") else 1 for name in numeric}
    assert len(vary) > 15
    assert sweep(GRAPH, DEVICES, vary=vary).rows[0].settings == vary


def test_progress_counts_the_points():
    seen = []
    sweep(GRAPH, DEVICES, vary={"npu.count": range(1, 3)}, progress=lambda *report: seen.append(report))
    assert seen[-2:] == [("planning point 1 of 2", 0), ("planning point 2 of 2", 0.5)]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["npu.count"], "Write it like npu.count=1,2,4"),
        (["npu.cuont=1"], 'Did you mean "npu.count"? The fields that can vary are count, gflops'),
        (["gpu.count=1"], 'It starts with a device\'s name ("npu", "cpu")'),
        (["npu.count=1,0"], 'npu.count can\'t be "0": input should be greater than or equal to 1.'),
        (["npu.count=1.5"], "valid integer"),
        (["npu.gflops=nan"], 'can\'t be "nan"'),
        (["npu.gflops=inf"], "finite number"),
        (["npu.max_weight_bytes=8 apples"], "a size such as 8MiB"),
        (["npu.max_weight_bytes=1KiB,1024"], 'has the value "1024" twice'),
        (["npu.max_weight_bytes=1,500,000"], "Commas separate the values"),
        (["npu.count=1", "npu.count=2"], "is varied twice"),
        (["npu.link.latency_ms=1"], "vary npu.link.gb_per_s too"),
        (["npu.count=1024"], "reaches 1,025 instances"),
        ([f"npu.{name}={','.join(map(str, range(1, 18)))}" for name in ("count", "gflops")], "at most 256 points"),
        (["dim.n=1"], "A JSON graph has no dimensions"),
    ],
)
def test_bad_values_are_refused_and_nothing_is_written(tmp_path, vary, message):
    outcome = command(tmp_path, *(f"--vary={each}" for each in vary), "--out", tmp_path / "page.html")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["devices.json", "graph.json"]


def test_a_fault_of_one_point_names_it(tmp_path):
    assert 'At npu.count=1: The pin "n0=npu:1"' in command(tmp_path, "--vary=npu.count=2,1", "--pin=n0=npu:1").err
    assert "Use .html" in command(tmp_path, "--vary=npu.count=1", "--out", tmp_path / "graph.json").err


def test_the_page_plots_every_point_and_keeps_names_as_text(tmp_path):
    name = "<b>n.p.u"
    graph = chain(*"aaaa", cost_ms={name: 1}, weight_bytes=1024)
    vary = {f"{name}.count": [4, 2, 1], f"{name}.launch_ms": [0, 1], f"{name}.max_weight_bytes": [2048, 4096]}
    sweep(graph, [{"name": name, "ops": ["a"]}], vary=vary, max_period_ms=2, out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert name not in page
    assert not re.search("<script|https?:", page)
    small, large = re.findall("<figure>.*?</figure>", page, re.DOTALL)
    assert [(panel.count(" dot"), panel.count('"cross"')) for panel in (small, large)] == [(4, 2), (6, 0)]
    limit = float(re.search(r'"limit" x2="100%" y1="([\d.]+)%', large)[1])
    dots = re.findall(r'class="(\w+) dot" cx="[\d.]+%" cy="([\d.]+)%', large)
    assert [kind == "fails" for kind, _ in dots] == [float(y) < limit for _, y in dots] == [1, 0, 0, 1, 1, 0]
