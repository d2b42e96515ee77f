"""Exports for WebGPU and QNN, for real."""

import numpy as np
import pytest

import partita
from partita import PartitaError
from partita.exporting import onnx_export, session_settings
from tests.support import variants
from tests.support.bundles import contents
from tests.support.exported import CPU_PROVIDER, App, exported, planned
from tests.support.onnx_models import CPU, floats, model_from, npu
from tests.support.onnx_oracle import run_whole
from tests.support.providers import AROUND_DET, QNN, WEBGPU, require, with_a_determinant

pytestmark = pytest.mark.slow
GPU, NPU = "WebGpuExecutionProvider", "QNNExecutionProvider"
DISABLED = "optimization.disable_specified_optimizers"
X = {"x": floats(8, 8)}


def gpu(*ops, **settings):
    require("webgpu")
    return npu(*ops, runtime=WEBGPU | settings)


def test_each_node_runs_where_the_plan_has_it(tmp_path):
    model = with_a_determinant()
    # The user's own annotation must not count.
    model.graph.node[3].metadata_props.add(key="layer_ann", value=GPU)
    app = exported(tmp_path, model, gpu(*AROUND_DET), X)
    assert {name for name, provider in app.placement.items() if provider == CPU_PROVIDER} == {"det", "cos"}
    assert (app.disabled, app.settings["min_onnxruntime"]) == ("", "1.25")


WEIGHTS = {
    "low": np.float32(-1),
    "w": floats(8, 8),
    "b": floats(8),
    "k": floats(2, 2, 3, 3),
    "s": abs(floats(2)),
    "pads": [0, 0, 1, 1] * 2,
}
CROSSING = {
    "MatMulAddFusion": ("MatMul", "m = MatMul(x, w) y = Add(m, b)"),
    "ConvBNFusion": ("Conv", "c = Conv(x, k) n = BatchNormalization(c, s, s, s, s) y = Sin(n)"),
    "Pad_Fusion": ("Conv", "p = Pad(x, pads) y = Conv(p, k)"),
    "FuseReluClip": ("Relu", "r = Relu(x) c = Clip(r, low) y = Sin(c)"),
}


def fusible(nodes):
    return model_from(f"g (float[1, 2, 8, 8] x) => (float[1, 2, H, W] y) {{ {nodes} }}", **WEIGHTS)


@pytest.mark.parametrize("optimizer", CROSSING)
def test_only_the_fusion_that_crosses_a_cut_is_turned_off(optimizer, tmp_path):
    op, nodes = CROSSING[optimizer]
    app = exported(tmp_path, fusible(nodes), gpu(op), {"x": floats(1, 2, 8, 8)})
    assert app.disabled == optimizer
    assert set(app.placement.values()) == {GPU, CPU_PROVIDER}
    assert App(tmp_path / "app", **{DISABLED: ""}).placement != app.placement


@pytest.mark.parametrize("ops", [["Sin"], ["Conv", "BatchNormalization", "MatMul", "Add"]])
def test_fusions_within_a_piece_stay_on(ops, tmp_path):
    nodes = (
        "c = Conv<pads=[1,1,1,1]>(x, k) n = BatchNormalization(c, s, s, s, s) t = Sin(n) m = MatMul(t, w) y = Add(m, b)"
    )
    app = exported(tmp_path, fusible(nodes), gpu(*ops), {"x": floats(1, 2, 8, 8)})
    assert app.disabled == ""


def test_a_cut_after_a_dequantization(tmp_path):
    nodes = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) a = Sin(d) c = Cos(d) y = Add(a, c)"
    model = model_from(f"g (float[8, 8] x) => (float[8, 8] y) {{ {nodes} }}", step=np.float32(0.1), zero=np.uint8(99))
    assert exported(tmp_path, model, gpu("Sin"), X).disabled == ""


def test_functions_and_bodies_stay_on_their_provider(tmp_path):
    text = """g (float[8, 8] x, bool c) => (float[8, 8] y) {
        [neg] n = Neg(x) a = local.Twice(n)
        y = If(c) <then_branch = t () => (float[8, 8] r) { r = Add(a, n) }, else_branch = e () => (float[8, 8] r) {
            r = Neg(a)
        }>
    }
    <domain: "local", opset_import: ["" : 18]> Twice (p) => (q) { s = Sin(p) q = Add(s, s) }"""
    app = exported(tmp_path, model_from(text, domains=["local"]), gpu("Neg"), X | {"c": np.array(True)})
    assert [name for name, provider in app.placement.items() if provider == GPU] == ["neg"]


def refusal(folder, model, devices):
    with pytest.raises(PartitaError) as caught:
        exported(folder, model, devices)
    assert not (folder / "app").exists()
    return caught.value


def test_a_declined_node_is_refused_unless_the_device_allows_for_it(tmp_path):
    error = refusal(tmp_path, with_a_determinant(), gpu(*AROUND_DET, "Det"))
    assert (error.code, '"det" (Det)' in str(error)) == ("provider-declined", True)
    result = partita.export(
        planned(tmp_path, with_a_determinant(), gpu("Tanh", "Det", strict=False)), tmp_path / "a.onnx"
    )
    assert ['"det" (Det)' in each for each in result.warnings] == [True]


@pytest.mark.parametrize("strict", [None, False])
def test_a_provider_that_takes_nothing_is_refused(strict, tmp_path):
    error = refusal(tmp_path, with_a_determinant(), gpu("Det", strict=strict))
    assert (error.code, 'would not use "npu" at all' in str(error)) == ("provider-declined", True)
    assert ("set ask_provider" in str(error), "strict: false" in str(error)) == (True, False)


def test_an_app_that_sets_no_optimization_level_keeps_the_placement(tmp_path):
    model, feed = fusible(CROSSING["ConvBNFusion"][1]), {"x": floats(1, 2, 8, 8)}
    app = exported(tmp_path, model, gpu("Conv", fuser="none"), feed)
    (norm,) = [node.name for node in app.model.graph.node if node.op_type == "BatchNormalization"]
    assert (app.settings["graph_optimization_level"], app.placement.get(norm)) == ("disabled", CPU_PROVIDER)


def test_rules_that_onnxruntime_ignores_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(session_settings, "annotation_rules", lambda _: f"npu({GPU});npu({CPU_PROVIDER})")
    error = refusal(tmp_path, with_a_determinant(), gpu(*AROUND_DET))
    assert (error.code, f'"cos" (Cos) runs on {GPU}' in str(error)) == ("export-misplaced", True)


def test_a_fusion_that_it_cant_turn_off_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "BASIC_OPTIMIZERS", ("MatMulAddFusion",))
    error = refusal(tmp_path, fusible(CROSSING["ConvBNFusion"][1]), gpu("Conv"))
    assert "(BatchNormalization) is changed by an optimizer across a cut" in str(error)


def test_qnns_pieces_become_context_nodes(tmp_path):
    require("qnn")
    app = exported(tmp_path, with_a_determinant(), npu(*AROUND_DET, runtime=QNN))
    assert [node.op_type for node in app.model.graph.node] == ["EPContext", "Det", "Cos", "EPContext"]
    assert sorted(app.placement.values()) == [CPU_PROVIDER, CPU_PROVIDER, NPU, NPU]
    np.testing.assert_allclose(app.run(X)["y"], run_whole(with_a_determinant(), X)["y"], atol=0.05)
    (provider,) = app.settings["providers"]
    assert provider["options"] == {"soc_model": "57", "backend_type": "htp", "offload_graph_io_quantization": "0"}
    partita.compile(tmp_path / "bundle", tmp_path / "compiled.zip")
    partita.export(tmp_path / "compiled.zip", tmp_path / "again" / "app.onnx")
    assert App(tmp_path / "again").placement == app.placement
    assert not any(str(tmp_path).encode() in content for content in contents(tmp_path / "app").values())


def test_qnn_without_a_chip_is_warned_of(tmp_path):
    require("qnn")
    bundle = planned(tmp_path, with_a_determinant(), npu("Tanh", runtime={"provider": "qnn"}))
    assert ["soc_model" in each for each in partita.export(bundle, tmp_path / "app.onnx").warnings] == [True]


def test_qnn_with_webgpu_and_the_cpu(tmp_path):
    require("qnn")
    devices = [{**gpu("Tanh", "Mul")[0], "name": "gpu"}, npu("MatMul", runtime=QNN)[0], CPU]
    app = exported(tmp_path, with_a_determinant(), devices)
    named = {"tanh": GPU, "det": CPU_PROVIDER, "cos": CPU_PROVIDER, "scale": GPU, "skip": CPU_PROVIDER}
    assert [provider for name, provider in app.placement.items() if named.get(name) != provider] == [NPU, NPU]
    assert named.items() <= app.placement.items()


def test_qnns_variants(tmp_path):
    require("qnn")
    two = {"a": {"length": 2}, "b": {"length": 4}}
    bundle = planned(tmp_path, variants.encoder(), variants.static_npu(runtime=QNN), variant=two)
    partita.export(bundle, tmp_path / "app.onnx")
    feed = {"x": floats(4, 128)}
    np.testing.assert_allclose(App(tmp_path, "b").run(feed)["h4"], run_whole(variants.encoder(), feed)["h4"], atol=0.1)


def test_equal_nodes_on_two_providers_are_not_merged(tmp_path):
    require("webgpu")
    text = """g (float[8, 8] x) => (float[8, 8] y) {
        [left] a = Mul(x, two) [sin] s = Sin(a) [right] b = Mul(x, twice) [cos] c = Cos(b) y = Add(s, c)
    }"""
    devices = [{"name": "gpu", "nodes": ["left", "sin"], "runtime": WEBGPU}, CPU]
    app = exported(tmp_path, model_from(text, two=np.float32(2), twice=np.float32(2)), devices, X)
    assert (app.placement.get("left"), app.placement.get("right")) == (GPU, CPU_PROVIDER)
