import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from partita.api.examples import example_bytes
from partita.basics.progress import no_progress
from partita.devices.spec import Link
from partita.execution.profiler import core_share, stopwatch
from partita.execution.profiler.kernel_tracer import trace_kernels
from partita.execution.profiler.overheads import Overheads
from partita.execution.profiler.profiling_bundles import slices, whole, write_cut
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.model_reader import read_model
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores
from tests.support.command import partita, partition, write_json
from tests.support.onnx_models import model_from, saved
from tests.support.profiled_models import convolutions, save_model

ROOT = Path(__file__).parents[3]
ONE_THREAD = {"runtime": {"threads": 1}}
CPU = {"name": "cpu", "ops": "*", **ONE_THREAD}
DEVICES = [{"name": "npu", "ops": ["Conv", "BatchNormalization", "Relu"], **ONE_THREAD}, CPU]
HEADER = '<ir_version: 8, opset_import: ["" : 17, "com.acme" : 1]>'


def profile(folder, model, *flags, devices=(CPU,)):
    listed = write_json(folder / "devices.json", list(devices))
    return partita("profile", model, "--devices", listed, "--out", folder / "costs.json", "--seconds", 0.02, *flags)


def nodes_in(folder):
    return json.loads((folder / "costs.json").read_text())["kinds"][0]["nodes"]


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    model = convolutions(folder / "model.onnx")
    report = profile(folder, model, "--dim", "batch=2", "--json", devices=DEVICES).json()
    return SimpleNamespace(folder=folder, model=model, costs=folder / "costs.json", report=report)


def test_the_table_meets_its_schema_and_fused_nodes_have_a_share(profiled):
    schema = json.loads((ROOT / "docs" / "schemas" / "costs.schema.json").read_text())
    jsonschema.validate(json.loads(profiled.costs.read_text()), schema)
    times = {cost["op"]: cost["ms"] for cost in nodes_in(profiled.folder)}
    assert times["Conv"] > times["BatchNormalization"] > 0
    assert times["Relu"] > 0


def test_plans_are_priced_by_the_measurements(profiled, tmp_path):
    flags = "--dim", "batch=2", "--costs", profiled.costs
    measured = profiled.report["devices"]["cpu"]
    alone = partition(profiled.model, [CPU], tmp_path / "alone", *flags)
    assert alone["predicted"]["latency_ms"] >= 0.999 * measured["whole_ms"]
    assert alone["priced_by"] == {"cpu": {"costs": 7}}
    cut = partition(profiled.model, DEVICES, tmp_path / "cut", *flags)
    more_ms = cut["predicted"]["latency_ms"] - alone["predicted"]["latency_ms"]
    # Two more subgraphs, and two tensors that each move out and in.
    move_ms = measured["link"]["latency_ms"] + 2 * 16 * 12 * 12 * 4 / measured["link"]["gb_per_s"] / 1e6
    assert more_ms == pytest.approx(2 * measured["launch_ms"] + 4 * move_ms)


def test_the_table_says_how_much_of_the_machine_a_device_takes_unless_the_devices_file_does(profiled, tmp_path):
    table = json.loads(profiled.costs.read_text())
    assert all(1 / usable_cores() <= kind["core_share"] <= 1 for kind in table["kinds"])
    table["kinds"] = [kind | {"core_share": 1} for kind in table["kinds"]]
    flags = "--dim", "batch=2", "--costs", write_json(tmp_path / "one-core.json", table)
    for stated, period_of in (({}, sum), ({"core_share": 0}, max)):
        plan = partition(profiled.model, [DEVICES[0] | stated, CPU], tmp_path / "out", *flags)
        assert plan["predicted"]["period_ms"] == pytest.approx(period_of(each["busy_ms"] for each in plan["instances"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "threads", "slowdown", "copies", "share"),
    [
        # Two threads of each physical core.
        (4, 1, 1.6, [4], 0.4),
        (2, 2, 1.6, [2], 0.8),
        (2, 2, 3, [2], 1),
        (4, 1, 1.1, [4], 0.25),
        # Nothing to learn: half of the cores stay free, no two instances run, or one takes all the cores.
        (2, 1, 1.6, [], 0.25),
        (1, 3, 1.6, [], 0.75),
        (2, 4, 1.6, [], 1),
    ],
)
def test_cores_that_slow_each_other_down_count_as_fewer(
    profiled, tmp_path, monkeypatch, count, threads, slowdown, copies, share
):
    measured = []

    def slowdown_at_once(requests, seconds):
        assert stopwatch.slowdown_at_once(requests, seconds) > 0
        measured.append(len(requests))
        return slowdown

    monkeypatch.setattr(core_share, "usable_cores", lambda: 4)
    monkeypatch.setattr(core_share, "slowdown_at_once", slowdown_at_once)
    devices = [{**CPU, "count": count, "runtime": {"threads": threads}}]
    profile(tmp_path, profiled.model, "--dim", "batch=2", "--json", devices=devices).json()
    (kind,) = json.loads((tmp_path / "costs.json").read_text())["kinds"]
    assert (measured, kind["core_share"]) == (copies, share)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "most_bytes"),
    [([DEVICES[0], {"name": "cpu", "ops": "*", "runtime": {"threads": 4}}], 2**30), ([{**CPU, "count": 4}], 1000)],
    ids=["lone instance", "large model"],
)
def test_the_machine_is_not_filled_with_needless_or_large_copies(profiled, tmp_path, monkeypatch, devices, most_bytes):
    monkeypatch.setattr(core_share, "usable_cores", lambda: 4)
    monkeypatch.setattr(core_share, "slowdown_at_once", lambda requests, seconds: 2)
    monkeypatch.setattr(core_share, "_MOST_BYTES_OF_COPIES", most_bytes)
    profile(tmp_path, profiled.model, "--dim", "batch=2", "--json", devices=devices).json()
    assert json.loads((tmp_path / "costs.json").read_text())["kinds"][0]["core_share"] == 0.25


def test_the_kernels_that_are_traced_are_those_that_the_executor_runs(tmp_path):
    text = "g (float[1, 4, 8] x) => (float[1, 4, 8] y) { m = MatMul(x, w) y = Add(m, b) }"
    path = saved(model_from(text, w=np.eye(8, dtype="f"), b=np.ones(8, "f")), tmp_path)
    model = read_model(path, ReadOptions(), no_progress)
    written = write_cut(model, whole(model.graph), tmp_path / "bundle")
    kernels = trace_kernels(written, Runtime(), {"x": np.ones((1, 4, 8), "f")}, (), 0)
    assert [kernel.op for kernel in kernels] == ["MatMul", "Add"]


def test_a_subgraph_waits_for_a_thread_to_wake_only_if_another_starts_with_it(profiled, tmp_path):
    table = json.loads(profiled.costs.read_text())
    assert all(kind["wake_ms"] > 0 for kind in table["kinds"])
    table["kinds"] = [kind | {"core_share": 0, "wake_ms": 7} for kind in table["kinds"]]
    text = "g (float[4] x) => (float[4] y) { c = Cos(x) d = Relu(c) y = Cos(d) }"
    model, costs = save_model(tmp_path / "model.onnx", HEADER + text), write_json(tmp_path / "costs.json", table)
    assert partition(model, DEVICES, tmp_path / "out", "--costs", costs)["predicted"]["latency_ms"] < 7
    text = "g (float[4] x) => (float[4] b, float[4] y) { b = Relu(x) c = Cos(x) y = Sin(c) }"
    plan = partition(save_model(model, HEADER + text), DEVICES, tmp_path / "out", "--costs", costs)
    assert [each["start_ms"] for each in plan["subgraphs"]][:2] == [0, 7]


def test_the_table_serves_another_model(profiled, tmp_path):
    text = HEADER + "other (float[2, 16, 12, 12] in) => (float[2, 16, 12, 12] out) { t = Erf(in) out = Sin(t) }"
    plan = partition(save_model(tmp_path / "other.onnx", text), [CPU], tmp_path / "out", "--costs", profiled.costs)
    assert plan["priced_by"] == {"cpu": {"costs": 1, "roofline": 1}}


def test_a_table_of_other_shapes_is_not_used_in_silence(profiled, tmp_path):
    plan = partition(profiled.model, [CPU], tmp_path / "out", "--dim", "batch=3", "--costs", profiled.costs)
    assert any("--shape or --dim that was profiled" in warning for warning in plan["warnings"])


def test_what_a_cut_costs_beyond_the_fixed_overheads_sets_the_links_speed():
    uncut = SimpleNamespace(launches=1, moves=2, moved_bytes=10**6)
    cut = SimpleNamespace(launches=11, moves=22, moved_bytes=5 * 10**6)
    fixed = Overheads(0.1, Link(gb_per_s=1000, latency_ms=0.05))
    fitted = fixed.fitted_to(4.0, uncut, cut)
    assert (fitted.launch_ms, fitted.link.gb_per_s) == pytest.approx((0.1, 2))
    assert fixed.fitted_to(0.0, uncut, cut) == fixed


def test_inputs_fix_the_shapes_and_scratch_files_go(profiled, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    np.savez(tmp_path / "in.npz", x=np.ones((3, 16, 12, 12), np.float32), unused=np.ones(1, np.float32))
    outcome = profile(tmp_path, profiled.model, "--inputs", tmp_path / "in.npz")
    assert outcome.status == 0, outcome.err
    assert "--shape x=3x16x12x12" in outcome.err
    assert nodes_in(tmp_path)[0]["inputs"][0] == "float32[3x16x12x12]"
    assert not list(scratch.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "flags", "ops"),
    [
        ("g (float[4] x) => (float[4] y) { y = Abs(x) }", [], ["Abs"]),
        ("g (float[4] x) => (float[4] y) { y = Identity(x) }", [], ["Identity"]),
        ("g (float[4] x, float k) => (float[4] y, float[4] x) { y = Mul(x, k) }", ["--value", "k=2"], ["Mul"]),
        (
            """g (float[4] x, bool c) => (float[4] y) {
                y = If(c) <then_branch = a () => (float[4] p) { p = Abs(x) },
                           else_branch = b () => (float[4] q) { q = Neg(x) }> }""",
            [],
            ["If"],
        ),
    ],
)
def test_models_at_the_edges(tmp_path, graph, flags, ops):
    outcome = profile(tmp_path, save_model(tmp_path / "model.onnx", HEADER + graph), *flags)
    assert outcome.status == 0, outcome.err
    assert [cost["op"] for cost in nodes_in(tmp_path) if cost["ms"] > 0] == ops


def test_the_trial_cut_passes_no_tensor_of_unknown_type(tmp_path):
    text = HEADER + "g (float[4] x) => (float[4] y) { a = Abs(x)  b = com.acme.Warp(a)  y = com.acme.Warp(b) }"
    graph = read_model(save_model(tmp_path / "model.onnx", text), ReadOptions(), no_progress).graph
    assert slices(graph, 16).sides == [0, 1, 1]


def test_bad_input_names_its_cause_and_keeps_the_earlier_table(profiled, tmp_path):
    (tmp_path / "costs.json").write_text("earlier")
    np.savez(tmp_path / "in.npz", X=np.ones(1))
    custom = save_model(tmp_path / "c.onnx", HEADER + "g (float[4] x) => (float[4] y) { y = com.acme.Warp(x) }")
    (graph := tmp_path / "graph.json").write_bytes(example_bytes("two-branches.graph.json"))
    gpu = {**CPU, "runtime": {"provider": "no-such"}}
    for outcome, words in [
        (profile(tmp_path, graph), "JSON graph can't be run"),
        (profile(tmp_path, profiled.model, devices=[gpu]), "no execution provider"),
        (profile(tmp_path, profiled.model, "--inputs", tmp_path / "in.npz"), 'Did you mean "x"'),
        (profile(tmp_path, profiled.model, "--seconds", "nan"), "--seconds"),
        (profile(tmp_path, profiled.model, "--out", profiled.model), "which this command reads"),
        (profile(tmp_path, custom), "--custom-ops"),
        (profile(tmp_path, custom, "--custom-ops", tmp_path / "absent.so"), "absent.so"),
    ]:
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert (tmp_path / "costs.json").read_text() == "earlier"
