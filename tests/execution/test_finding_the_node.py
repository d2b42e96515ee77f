"""`verify` names the node at fault and the cause, on a provider that narrows. QNN runs where it is installed."""

import json
import shlex
from contextlib import closing

import numpy as np
import onnx
import pytest

import partita
from partita.accuracy.diagnosis import checked_tensors
from partita.execution.verification import node_search
from partita.modelgraph.onnx_model.files import piece_files
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.runtime.provider_process import ProviderProcess
from partita.runtime.reference import SessionError
from partita.runtime.runtime_settings import Runtime
from tests.support.bundles import bundle_of, devices_for, layers, npz
from tests.support.command import partita as command
from tests.support.half_devices import HALF, half_provider
from tests.support.onnx_models import floats, model_from, npu, saved
from tests.support.providers import QNN, require

UNCHECKED = ("--min-sqnr-db", "none")
X = floats(4, 16)
LOWEST = np.finfo(np.float32).min


@pytest.fixture(scope="module")
def shared_processes(tmp_path_factory):
    """Starting a provider's process takes longer than a diagnosis, so the tests share one."""
    folder, processes = tmp_path_factory.mktemp("logs"), {}

    class Kept(ProviderProcess):
        def close(self):
            pass

    def process_for(device, provider, timeout_s, _):
        if provider not in processes:
            processes[provider] = Kept(device, provider, timeout_s, folder / provider)
        return processes[provider]

    yield process_for
    for process in processes.values():
        ProviderProcess.close(process)


@pytest.fixture
def half(monkeypatch, shared_processes):
    monkeypatch.setattr(node_search, "ProviderProcess", shared_processes)
    with half_provider():
        yield HALF


@pytest.fixture(params=["half", pytest.param("qnn", marks=pytest.mark.slow)])
def runtime(request):
    if request.param == "half":
        return request.getfixturevalue("half")
    require("qnn")
    return QNN


def graph(body, **weights):
    constants = {name: np.asarray(value, np.float32) for name, value in weights.items()}
    return model_from(f"g (float[4, 16] x) => (float[4, 16] y) {{ {body} }}", opset=17, **constants)


def planned(folder, model, runtime, *flags, on_cpu=()):
    ops = {node.op_type for node in nested_nodes(model.graph.node)} - {"Constant", *on_cpu}
    return bundle_of(folder, model, npu(*sorted(ops), runtime=runtime, computes_in=["float16", "int32"]), *flags)


def verified(folder, model, runtime, *flags, on_cpu=(), x=X, **keywords):
    return partita.verify(
        planned(folder, model, runtime, *UNCHECKED, *flags, on_cpu=on_cpu), model, {"x": x}, **keywords
    )


def blamed(result):
    assert not result.ok
    return result.culprit.node, result.culprit.cause


def rms_norm(gain):
    body = """[gain] a = Mul(x, gain) [square] s = Mul(a, a) [mean] m = ReduceMean<axes = [1]>(s)
        [root] r = Sqrt(m) [turn] t = Abs(r) [divide] y = Div(a, t)"""
    return graph(body, gain=gain)


def masked_tanh():
    body = "[mask] m = Mul(hidden, x2) [add] a = Add(x, m) [softmax] s = Softmax(a) [tanh] y = Tanh(s)"
    return graph(f"[sign] n = Abs(x) [one] x2 = Div(n, n) {body}", hidden=np.where(np.arange(16) % 2, LOWEST, 0))


@pytest.mark.parametrize(("gain", "cause"), [(1e3, "overflow"), (1e-4, "underflow")])
def test_a_square_out_of_range_is_named(tmp_path, runtime, gain, cause):
    result = verified(tmp_path, rms_norm(gain), runtime)
    assert blamed(result) == ("square", cause)
    assert json.loads(result.json_text())["culprit"]["tensor"] == "s"


def test_the_pins_that_it_names_mend_the_plan(tmp_path, runtime):
    text = verified(tmp_path, rms_norm(1e3), runtime).text()
    assert "amplifies" not in text
    pins = shlex.split(next(line[line.index("--pin") :] for line in text.splitlines() if "--pin" in line))
    assert "divide=cpu" not in pins
    assert verified(tmp_path, rms_norm(1e3), runtime, *pins).ok


@pytest.mark.parametrize("on_cpu", [(), ["Add"]])
def test_a_harmless_mask_is_not_blamed(tmp_path, half, on_cpu):
    result = verified(tmp_path, masked_tanh(), half, on_cpu=on_cpu)
    assert (*blamed(result), result.culprit.keep_off) == ("tanh", "wrong-result", ["tanh"])


def test_an_error_that_a_norm_cancels_is_not_blamed(tmp_path, half):
    body = "[first] t = Tanh(x) [norm] n = LayerNormalization(t, scale) [last] y = Tanh(n)"
    assert verified(tmp_path, graph(body, scale=np.ones(16)), half).culprit.keep_off == ["last"]


def test_a_tiny_error_that_a_later_piece_turns_into_a_decision_is_named(tmp_path, runtime):
    body = """[scale] a = Mul(x, gain) [ceil] c = Ceil(a) [less] l = Less(two, c)
        [choose] w = Where(l, x, two) [last] y = Add(w, x)"""
    x = np.where(X > 0, np.float32(0.75), np.float32(1.25))
    result = verified(tmp_path, graph(body, gain=2, two=2), runtime, on_cpu=["Less", "Where"], x=x)
    assert (*blamed(result), result.culprit.subgraph) == ("ceil", "wrong-result", 0)


@pytest.mark.parametrize(("on_cpu", "node"), [(["Abs"], "less"), (["Less"], "positive")])
def test_a_flipped_comparison_is_named(tmp_path, half, on_cpu, node):
    body = "[positive] a = Abs(x) [less] l = Less(one, a) [choose] y = Where(l, x, minus)"
    x = np.where(X > 0, np.float32(1.0001), X)
    result = verified(tmp_path, graph(body, one=1, minus=-5), half, on_cpu=on_cpu, x=x)
    assert (*blamed(result), result.culprit.tensor) == (node, "flipped-comparison", "l")


def test_rounding_before_a_subtraction_is_named(tmp_path, half):
    body = "[first] r = Relu(x) [offset] a = Add(r, big) [back] b = Sub(a, big) [last] y = Add(b, r)"
    assert blamed(verified(tmp_path, graph(body, big=2000), half, on_cpu=["Sub"])) == ("offset", "rounding")


def test_integers_beyond_32_bits_are_named(tmp_path, half):
    text = "g (int64[8] x) => (int64[8] y) { [small] a = Abs(x) [large] y = Mul(a, big) }"
    result = verified(tmp_path, model_from(text, big=np.int64(2**30)), half, x=np.arange(8))
    assert blamed(result) == ("large", "wide-integers")


def test_errors_that_fail_only_together_are_found_across_pieces(tmp_path, half):
    body = "[small] s = Mul(x, small) [first] a = Tanh(s) n = Neg(a) [second] b = Tanh(n) [last] y = Abs(b)"
    result = verified(tmp_path, graph(body, small=0.01), half, on_cpu=["Neg"], min_sqnr_db=26)
    assert (result.culprit.keep_off in (["first"], ["second"]), result.culprit.cause) == (True, "wrong-result")


def test_a_fault_of_a_fusion_is_found_although_no_node_has_it_alone(tmp_path, half):
    body = "a = Add(x, x) b = Abs(a) [negate] n = Neg(b) [fused] s = Sigmoid(n) c = Add(s, s) y = Relu(c)"
    result = verified(tmp_path, graph(body), half)
    assert (*blamed(result), "--pin fused=cpu" in result.text()) == ("fused", "wrong-result", True)


def test_tensors_beyond_the_memory_budget_are_checked_in_a_second_round(tmp_path, half, monkeypatch):
    monkeypatch.setattr(checked_tensors, "MOST_ELEMENTS", 4 * X.size)
    body = "a = Abs(x) b = Neg(a) c = Abs(b) [tanh] t = Tanh(c) d = Neg(t) y = Abs(d)"
    assert blamed(verified(tmp_path, graph(body), half)) == ("tanh", "wrong-result")


def test_a_quantized_unit_is_named_by_its_operator(tmp_path, half):
    text = """g (float[4, 16] x) => (float[4, 16] y) {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) [tanh] t = Tanh(d)
        r = QuantizeLinear(t, fine, zero) y = DequantizeLinear(r, fine, zero)
    }"""
    model = model_from(text, step=np.float32(1 / 32), fine=np.float32(1 / 127), zero=np.uint8(128))
    assert blamed(verified(tmp_path, model, half, min_sqnr_db=35)) == ("tanh", "wrong-result")


def test_the_piece_of_the_node_is_saved(tmp_path, half):
    result = verified(tmp_path, masked_tanh(), half, on_cpu=["Add"], save_repro=tmp_path / "repro")
    got = partita.run(tmp_path / "repro", tmp_path / "repro" / "inputs.npz")["y"]
    np.testing.assert_allclose(got / 0.965, np.load(tmp_path / "repro" / "expected.npz")["y"], atol=2e-3)
    assert result.culprit.subgraph == 2


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_changed_weight_inside_a_cpu_piece_is_named(tmp_path, layer):
    model = layers()
    for node in model.graph.node:
        node.name = node.output[0]
    bundle = bundle_of(tmp_path, model, devices_for(["MatMul", "Tanh"]))
    model.graph.initializer[layer].CopyFrom(onnx.numpy_helper.from_array(floats(8, 8, seed=9), f"w{layer}"))
    assert blamed(partita.verify(bundle, model)) == (f"m{layer}", "wrong-result")


def test_a_changed_weight_is_named_behind_a_device_that_rounds_a_mask(tmp_path, half):
    body = "n = Abs(x) o = Div(n, n) m = Mul(hidden, o) a = Add(x, m) s = Softmax(a) [shift] t = Sub(s, w) y = Sin(t)"
    hidden = np.where(np.arange(16) % 2, LOWEST, 0)
    bundle = planned(tmp_path, graph(body, hidden=hidden, w=0), half, *UNCHECKED, on_cpu=["Add", "Sub", "Sin"])
    result = partita.verify(bundle, graph(body, hidden=hidden, w=1), {"x": X})
    assert (*blamed(result), result.culprit.device) == ("shift", "wrong-result", "cpu")


def test_the_cpu_standing_in_proves_nothing_about_a_device_that_narrows(tmp_path):
    result = verified(tmp_path, rms_norm(1e3), {})
    assert (result.ok, result.narrowing_unchecked) == (True, {"npu": ["float16", "int32"]})
    assert result.text().startswith("OK: the cut is right, but this is no check of the device's results.")


def test_the_worst_and_the_median_sample_are_reported(tmp_path, half):
    model = rms_norm(1)
    bundle, folder = planned(tmp_path, model, half, *UNCHECKED), tmp_path / "samples"
    folder.mkdir()
    levels = {}
    for name, gain in {"a": 1, "b": 300, "c": 2e-3, "d": 1000}.items():
        path = npz(folder / f"{name}.npz", x=X * np.float32(gain))
        levels[name] = partita.verify(bundle, model, path).outputs["y"].sqnr_db
    extra = npz(tmp_path / "e.npz", x=X)
    words = ("verify", bundle, "--model", tmp_path / "model.onnx", "--samples", folder, "--inputs", extra)
    result = json.loads(command(*words, "--json").out)
    spread = result["over_samples"]["y"]
    assert (result["samples"], spread["failed"], spread["worst_sample"]) == (5, 2, str(folder / "d.npz"))
    assert (spread["worst"]["sqnr_db"], spread["median"]["sqnr_db"]) == (levels["d"], levels["c"])
    assert (result["outputs"]["y"]["sqnr_db"], result["culprit"]["node"]) == (levels["d"], "square")
    assert f"SQNR {levels['d']:.1f} dB at worst" in command(*words).out


@pytest.mark.parametrize(("op", "code"), [("Sinh", "provider-crashed"), ("Cosh", "provider-timeout")])
def test_a_provider_that_crashes_or_hangs_in_a_run_is_reported(tmp_path, half, op, code):
    runtime = Runtime(**half)
    with closing(ProviderProcess("npu", "half", 60, tmp_path / "log")) as process:
        with process.session(runtime, saved(graph("y = Abs(x)"), tmp_path)) as run:
            for x in (X, 2 * X):
                np.testing.assert_array_equal(run({"x": x})["y"], np.abs(x).astype(np.float16))
            with pytest.raises(SessionError, match="x"):
                run({})
        with process.session(runtime, saved(graph(f"y = {op}(x)"), tmp_path, "bad.onnx")) as run:
            process._timeout_s = 0.2 if op == "Cosh" else 60
            with pytest.raises(partita.PartitaError) as caught:
                run({"x": X})
    assert caught.value.code == code


@pytest.mark.parametrize(("limit", "passes"), [(20, True), (30, False)])
def test_the_plans_own_limit_is_the_gate(tmp_path, half, limit, passes):
    model = graph("[tanh] y = Tanh(x)")
    result = partita.verify(planned(tmp_path, model, half, "--min-sqnr-db", limit), model)
    assert (result.ok, result.accuracy_gates.min_sqnr_db, result.accuracy_gates.min_cosine) == (passes, limit, None)


def test_a_model_with_noise_is_diagnosed(tmp_path, half):
    body = "n = RandomNormalLike(x) a = Add(x, n) [tanh] t = Tanh(a) y = Abs(t)"
    result = verified(tmp_path, graph(body), half, on_cpu=["RandomNormalLike"])
    assert (*blamed(result), result.culprit.keep_off) == ("tanh", "wrong-result", ["tanh"])


def test_a_node_after_rescaled_tensors_is_named(tmp_path, half):
    body = """[gain] a = Mul(x, gain) [square] s = Mul(a, a) [mean] m = ReduceMean<axes = [1]>(s)
        [root] r = Sqrt(m) [divide] n = Div(a, r) [tanh] y = Tanh(n)"""
    model = graph(body, gain=1e3)
    bundle = planned(tmp_path, model, half, "--rewrite", "--min-sqnr-db", 35)
    result = partita.verify(bundle, model, {"x": X})
    assert partita.load_plan(bundle).rewrites
    assert (*blamed(result), result.culprit.keep_off) == ("tanh", "wrong-result", ["tanh"])


def test_a_rewritten_node_has_the_models_name(tmp_path, half):
    text = 'g (float[64] x) => (float[64] y) { a = Abs(x) [gelu] g = Gelu<approximate = "tanh">(a) y = Abs(g) }'
    model = model_from(text, opset=20)
    devices = npu("Mul", "Add", "Tanh", "Pow", "Abs", runtime=half, computes_in=["float16"], launch_ms=1)
    result = partita.verify(bundle_of(tmp_path, model, devices, "--rewrite", *UNCHECKED), model, min_sqnr_db=45)
    assert blamed(result) == ("gelu", "wrong-result")


def test_a_node_with_branches_is_named(tmp_path, half):
    body = """a = Abs(x) total = ReduceSum<keepdims = 0>(a) c = Greater(total, one) big = Mul(a, gain)
        [branch] y = If(c) <then_branch = t () => (float[4, 16] p) { s = Mul(big, big) p = Sqrt(s) },
            else_branch = e () => (float[4, 16] q) { q = Abs(a) }>"""
    assert verified(tmp_path, graph(body, one=1, gain=1e3), half).culprit.node == "branch"


def test_a_later_step_of_a_sequence_is_diagnosed(tmp_path, half):
    text = "g (float[8] x, float[8] past) => (float[8] y, float[8] next) { next = Add(past, x) [tanh] y = Tanh(past) }"
    model = model_from(text)
    bundle = planned(tmp_path, model, half, *UNCHECKED, "--state", "next=past")
    result = partita.verify(bundle, model, samples=[{"x": floats(8)}])
    assert blamed(result) == ("tanh", "wrong-result")


def test_a_piece_with_external_weights_is_diagnosed(tmp_path, half, monkeypatch):
    monkeypatch.setattr(piece_files, "LARGE_PIECE", 1000)
    text = "g (float[4, 16] x) => (float[4, 4096] y) { m = MatMul(x, w) [tanh] y = Tanh(m) }"
    model = model_from(text, w=floats(16, 4096))
    bundle = planned(tmp_path, model, half, *UNCHECKED)
    assert partita.load_plan(bundle).data_files
    assert blamed(partita.verify(bundle, model, {"x": X})) == ("tanh", "wrong-result")
