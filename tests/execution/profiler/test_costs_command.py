import json
import statistics
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from tests.support.command import partita, partition, write_json
from tests.support.profiled_models import convolutions, save_model

PHONE = [{"name": "phone", "ops": "*"}]
FEED = {"x": np.ones((2, 16, 12, 12), np.float32), "unused": np.ones(1, np.float32)}


def onnxruntime_profile(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling = True
    options.profile_file_prefix = str(model.with_suffix(""))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for _ in range(4):
        session.run(None, feed)
    return Path(session.end_profiling())


def imported(profile, model, out, *flags):
    return partita("costs", "import", profile, "--model", model, "--kind", "phone", "--out", out, *flags)


def times_in(path):
    return {cost["op"]: cost["ms"] for cost in json.loads(path.read_text())["kinds"][0]["nodes"]}


def kernel_events(profile):
    return [event for event in json.loads(profile.read_text()) if event["name"].endswith("_kernel_time")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return convolutions(tmp_path_factory.mktemp("device") / "model.onnx")


@pytest.fixture(scope="module")
def profile(model):
    return onnxruntime_profile(model, FEED)


def test_an_imported_profile_predicts_the_time_that_it_recorded(model, profile, tmp_path):
    assert imported(profile, model, tmp_path / "costs.json", "--dim", "batch=2").status == 0
    plan = partition(model, PHONE, tmp_path / "out", "--dim", "batch=2", "--costs", tmp_path / "costs.json")
    events = kernel_events(profile)
    names = {event["name"] for event in events}
    micros = sum(statistics.median([event["dur"] for event in events if event["name"] == name][1:]) for name in names)
    assert plan["predicted"]["latency_ms"] == pytest.approx(micros / 1000, rel=1e-3)
    assert plan["priced_by"] == {"phone": {"costs": 7}}


def test_nameless_nodes_after_constants_get_their_own_times(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[4] x) => (float[4] y) {
        k = Constant<value_floats = [2.0]>()  a = Sin(x)  b = Cos(a)  y = Pow(b, k) }"""
    model = save_model(tmp_path / "model.onnx", text)
    events = kernel_events(onnxruntime_profile(model, {"x": np.ones(4, np.float32)}))
    times = {"Sin": 1, "Cos": 2, "Pow": 3}
    profile = write_json(tmp_path / "p.json", [{**e, "dur": 1000 * times[e["args"]["op_name"]]} for e in events])
    assert imported(profile, model, tmp_path / "costs.json").status == 0
    assert times_in(tmp_path / "costs.json") == times


def test_one_providers_share_of_a_mixed_profile(model, tmp_path):
    def event(name, op, provider, micros):
        details = {"op_name": op, "provider": f"{provider}ExecutionProvider"}
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": 0, "dur": micros, "args": details}

    events = [event("NnapiExecutionProvider_NNAPI_42_0_0", "NNAPI_42_0", "Nnapi", 900), event("erf", "Erf", "CPU", 50)]
    profile, out = write_json(tmp_path / "profile.json", events), tmp_path / "costs.json"
    assert '"cpu", "nnapi". Choose one with --provider' in imported(profile, model, out).err
    assert imported(profile, model, out, "--provider", "cpu").status == 0
    assert times_in(out) == {"Erf": 0.05}
    assert imported(profile, model, out, "--provider", "NNAPI").status == 0
    assert times_in(out).keys() == {"Conv", "BatchNormalization", "Relu", "Identity"}


def test_a_profile_that_does_not_fit_is_refused(model, profile, tmp_path):
    other = '<ir_version: 8, opset_import: ["" : 17]> g (float[4] x) => (float[4] y) { y = Sin(x) }'
    (tmp_path / "short.json").write_bytes(profile.read_bytes()[:-20])
    out = tmp_path / "costs.json"
    for outcome, words in [
        (imported(profile, model, out, "--dim", "batch=3"), "Give the profiled sizes"),
        (imported(profile, save_model(tmp_path / "other.onnx", other), out), "the model that was profiled"),
        (imported(tmp_path / "short.json", model, out), "cut short"),
        (imported(write_json(tmp_path / "empty.json", []), model, out), "no node times"),
        (imported(write_json(tmp_path / "other.json", {"a": 1}), model, out), "not one that onnxruntime wrote"),
        (imported(profile, model, profile), "which this command reads"),
    ]:
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert not out.exists()


def test_merging_keeps_the_fastest_and_may_replace_a_source(tmp_path):
    def table(name, **times):
        nodes = [{"op": op, "ms": ms} for op, ms in times.items()]
        return write_json(tmp_path / name, {"format_version": 1, "kinds": [{"kind": "npu", "nodes": nodes}]})

    first, second = table("first.json", Abs=1, Neg=5), table("second.json", Neg=2, Sin=3)
    assert partita("costs", "merge", first, second, "--out", first, "--json").json()["kinds"][0]["nodes"] == 3
    assert times_in(first) == {"Abs": 1, "Neg": 2, "Sin": 3}
    second.write_text("{")
    outcome = partita("costs", "merge", first, second, "--out", first)
    assert (outcome.status, "second.json" in outcome.err) == (2, True)
