"""Profiles as onnxruntime, its GPU providers and trtexec write them. Times are set by hand, so no test is timed."""

import json
from pathlib import Path

import numpy as np
import pytest

import partita
from partita.runtime.sessions import ort
from tests.support.command import write_json
from tests.support.onnx_models import floats, model_from, saved
from tests.support.providers import WEBGPU, require

LINEAR = "g (float[1, {0}, 64] x) => (float[1, {0}, 64] y) {{ m = MatMul(x, w) a = Add(m, b) y = Softmax(a) }}"
CHAIN = "g (float[64, 64] x) => (float[64, 64] y) { [mat] m = MatMul(x, w) [relu] r = Relu(m) [erf] y = Erf(r) }"
WEIGHTS = {"w": np.eye(64, dtype="f"), "b": np.ones(64, "f")}


def events_of(model, shapes, level="ORT_ENABLE_ALL", **fixed):
    """onnxruntime's own events for a run on each shape."""
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(model.with_suffix(""))
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    for name, size in fixed.items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for shape in shapes:
        session.run(None, {"x": np.ones(shape, "f")})
    return [event for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]


def retimed(events, **ms_by_op):
    return [event | {"dur": 1000 * ms_by_op.get(event["args"]["op_name"], 0)} for event in events]


def imported(model, events, **keywords):
    profile = write_json(model.with_name("profile.json"), events)
    (kind,) = partita.costs(profile=profile, model=model, kind="npu", **keywords).kinds
    return {cost.op: cost.ms for cost in kind.nodes}


def launch(name, op, provider, start, micros=20, index=0):
    details = {"op_name": op, "provider": f"{provider}ExecutionProvider", "node_index": str(index)}
    return {"cat": "Node", "name": f"{name}_kernel_time", "ts": start, "dur": micros, "args": details}


def launches(provider, start=0):
    steps = [("mat", "MatMul"), ("relu", "Relu"), ("erf", "Erf")]
    return [launch(name, op, provider, start + 30 * index, index=index) for index, (name, op) in enumerate(steps)]


@pytest.fixture
def chain(tmp_path):
    return saved(model_from(CHAIN, w=WEIGHTS["w"]), tmp_path)


@pytest.mark.parametrize("level", ["ORT_ENABLE_ALL", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL"])
@pytest.mark.parametrize("rows", ["32", "S"])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_fusion_among_added_reshapes_is_charged_to_its_nodes(tmp_path, level, rows, is_named):
    model = model_from(LINEAR.format(rows), **WEIGHTS)
    for node in model.graph.node if is_named else ():
        node.name = f"/layer/{node.op_type}"
    model, sizes = saved(model, tmp_path), {"S": 32} if rows == "S" else {}
    events = retimed(events_of(model, [(1, 32, 64)] * 2, level, **sizes), Gemm=8, Reshape=1, MatMul=8, Add=2, Softmax=3)
    times = imported(model, events, dim=sizes)
    assert (times["MatMul"] + times["Add"], times["Softmax"]) == pytest.approx((10, 3), rel=1e-3)
    assert times["MatMul"] > times["Add"] > 0


def test_an_expanded_operator_gets_the_time_of_its_parts(tmp_path):
    text = """g (float[8] x) => (float[8] y) {
        j = Constant<value_float = 2.0>() k = Constant<value_float = 3.0>()
        h = HardSwish(x) p = Pow(h, j) y = Mul(p, k) }"""
    model = saved(model_from(text), tmp_path)
    events = retimed(events_of(model, [(8,)] * 2), HardSigmoid=4, Mul=1, Pow=2)
    assert imported(model, events) == {"HardSwish": 5, "Pow": 2, "Mul": 1}


def test_a_partition_that_directml_fused(chain):
    events = [launch("DmlFusedNode_0_0", "DmlFusedNode_0_0", "Dml", 0, 5000), launch("erf", "Erf", "CPU", 6000)]
    times = imported(chain, events, provider="dml")
    assert times.keys() == {"MatMul", "Relu"}
    assert sum(times.values()) == pytest.approx(5, rel=1e-3)


@pytest.mark.parametrize(("rows", "ms"), [(1, 1), (64, 64), (512, 512)])
def test_only_the_runs_of_the_given_size_count(tmp_path, rows, ms):
    text = "g (float[S, 64] x) => (float[S, 64] y) { y = Mul(x, x) }"
    model, sizes = saved(model_from(text), tmp_path), [*[1] * 7, 512, 64, 512]
    events = events_of(model, [(size, 64) for size in sizes])
    events = [event | {"dur": 1000 * size} for event, size in zip(events, sizes, strict=True)]
    events[0]["dur"] = 10**7
    assert imported(model, events, dim={"S": rows}) == {"Mul": ms}


def test_a_cache_is_not_taken_for_that_of_the_step_before(tmp_path):
    model = saved(
        model_from("g (float[P] x) => (float[Q] y) { c = Concat<axis = 0>(x, k) y = Erf(c) }", k=floats(1)), tmp_path
    )
    events = events_of(model, [(3,), (4,), (5,), (6,)])
    events = [event | {"dur": 1000 * (3 + position // 2)} for position, event in enumerate(events)]
    assert imported(model, events, dim={"P": 5}) == {"Concat": 5, "Erf": 5}


@pytest.mark.parametrize("form", ["after each", "with parents", "with parents, last"])
def test_cuda_is_timed_by_its_kernels(chain, form):
    events, last = [], []
    for run in range(3):
        for event, micros in zip(launches("CUDA", 10_000 * run), [(4000, 1000), (300,), ()], strict=True):
            details = {"op_name": event["args"]["op_name"]} | (
                {} if "after" in form else {"parent_name": event["name"]}
            )
            work = [
                {"cat": "Kernel", "name": "sgemm", "ts": event["ts"] + 99, "dur": each, "args": details}
                for each in micros
            ]
            events.append(event)
            (last if "last" in form else events).extend(work)
    assert imported(chain, events + last) == {"MatMul": 5, "Relu": 0.3, "Erf": 0}


def test_a_copy_that_no_node_started_leaves_the_cpus_times_alone(chain):
    copy = {"cat": "Kernel", "name": "MemcpyHostToDevice", "ts": 99, "dur": 7000, "args": {}}
    assert imported(chain, [*launches("CPU"), copy]) == {"MatMul": 0.02, "Relu": 0.02, "Erf": 0.02}


@pytest.mark.parametrize("is_named", [True, False])
def test_webgpu_is_timed_by_its_programs(tmp_path, is_named):
    model = model_from(CHAIN, w=WEIGHTS["w"])
    events = launches("WebGpu") + launches("WebGpu", 1000)
    if not is_named:
        for node in model.graph.node:
            node.name = ""
        for event in events:
            event["name"] = "{op_name}_{node_index}_kernel_time".format(**event["args"])
    programs = [("mat", "MatMul", 1000), ("mat", "MatMul", 4000), ("relu", "Relu", 300), ("erf", "Erf", 700)]
    for name, op, micros in programs * 2:
        events.append({"cat": "Api", "name": f"{name * is_named}&{op}&Program", "ts": 0, "dur": micros, "args": {}})
    assert imported(saved(model, tmp_path), events) == {"MatMul": 5, "Relu": 0.3, "Erf": 0.7}


def test_a_gpu_without_events_gets_the_time_that_the_run_waited(chain):
    copy = launch("Memcpy", "MemcpyToHost", "CUDA", 100, 4000, index=3)
    run = {"cat": "Session", "name": "model_run", "ts": 0, "dur": 5000}
    times = imported(chain, [*launches("CUDA"), copy, run])
    assert sum(times.values()) == pytest.approx(5, rel=1e-3)
    assert times["MatMul"] > times["Erf"]


@pytest.mark.slow
def test_webgpu_launches_are_not_taken_for_its_work(tmp_path):
    require("webgpu")
    small = " ".join(f"t{n + 1} = {('Sin', 'Cos')[n % 2]}(t{n})" for n in range(12))
    text = f"g (float[384, 384] x) => (float[1, 1] t12) {{ m = MatMul(x, w) t0 = ReduceMax(m) {small} }}"
    model = saved(model_from(text, w=floats(384, 384)), tmp_path)
    result = partita.profile(model, [{"name": "gpu", "ops": "*", "runtime": WEBGPU}], seconds=0.05)
    times = {cost.op: cost.ms for cost in result.table.kinds[0].nodes}
    assert max(times, key=times.get) == "MatMul"
    assert any("estimates divide it" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "first",
    [
        {"mat + relu": 5},
        {"node_of_m + node_of_r": 5},
        {"Reformatting CopyNode for Input Tensor 0 to mat + PWN(relu)": 1, "mat + PWN(relu)": 4},
        {"{ForeignNode[mat...relu]}": 5},
        {"mat_myl0_1": 4, "__myl_Rel_myl0_2": 1},
    ],
)
def test_trtexecs_layers(chain, first):
    layers = [{"name": name, "averageMs": 9, "medianMs": ms} for name, ms in (first | {"PWN(erf)": 2}).items()]
    times = imported(chain, [{"count": 100}, *layers])
    assert (times["MatMul"] + times["Relu"], times["Erf"]) == pytest.approx((5, 2), rel=1e-3)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([{"count": 9}, {"name": "conv + norm", "averageMs": 1}], "the model that was profiled"),
        ([{"count": 9}, {"name": "mat", "averageMs": -1}], "--exportProfile"),
        ([{"startEnqMs": 1, "latencyMs": 2}], "--exportProfile"),
    ],
)
def test_other_files_of_trtexec_are_refused(chain, entries, words):
    with pytest.raises(partita.PartitaError, match=words):
        imported(chain, entries)
