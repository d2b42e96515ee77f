"""`partita export` on the CPU: the joined model, and what the session file says of it."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime_extensions import get_library_path

import partita
from partita.exporting.versions import least_version
from partita.modelgraph.onnx_model.files import piece_files
from tests.support import variants
from tests.support.bundles import contents, counting, devices_for, layers
from tests.support.causal_decoders import HEAD_SIZE, PARTS, causal_decoder, decoder_steps, grouped_decoder
from tests.support.command import partita as command
from tests.support.decoders import decoder
from tests.support.differential.cases import draw_case
from tests.support.differential.rounding import is_close
from tests.support.exported import App, exported, planned
from tests.support.onnx_models import CPU, floats, model_from, npu
from tests.support.onnx_oracle import assert_same, run_whole

X = {"x": floats(3, 8)}
SAMPLES = Path(__file__).parents[1] / "formats" / "samples"


def test_the_command_writes_a_model_and_its_session_file(tmp_path):
    bundle = planned(tmp_path, layers(), npu("MatMul"))
    outcome = command("export", bundle, "--out", tmp_path / "app.onnx", "--json")
    assert outcome.json()["files"] == ["app.onnx", "app.session.json"]
    assert outcome.json()["devices"] == {"npu": "CPUExecutionProvider", "cpu": "CPUExecutionProvider"}
    assert '"npu" names no provider, so the export runs its nodes on the CPU' in outcome.err
    app = App(tmp_path)
    assert (app.settings["providers"], app.disabled) == ([], "")
    assert_same(app.run(X), run_whole(layers(), X))
    onnx.checker.check_model(app.file, full_check=True)


def optimized_operators(model, target, config):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    for entry in config.items():
        options.add_session_config_entry(*entry)
    ort.InferenceSession(model, options)
    return Counter(node.op_type for node in onnx.load(target).graph.node)


@pytest.mark.parametrize("is_declared", [False, True])
def test_it_optimizes_as_the_original_does(is_declared, tmp_path):
    text = """g (float[1, 3, N, 8] x) => (float[1, N, 8] y) {
        c = Conv(x, k) b = BatchNormalization(c, s, s, s, s) r = Relu(b) a = ReduceMean<keepdims=0>(r, one)
        m = MatMul(a, w) n = Add(m, bias) skip = Add(n, a) y = LayerNormalization(skip, bias, bias)
    }"""
    weights = {"k": floats(4, 3, 1, 1), "s": abs(floats(4)), "w": floats(8, 8), "bias": floats(8), "one": [1]}
    model = model_from(text, **weights)
    model = onnx.shape_inference.infer_shapes(model) if is_declared else model
    app = exported(tmp_path, model, npu("Conv", "Relu", "Add"), {"x": floats(1, 3, 5, 8)})
    wanted = optimized_operators(tmp_path / "model.onnx", tmp_path / "a.onnx", {})
    assert "BatchNormalization" not in wanted
    assert optimized_operators(app.file, tmp_path / "b.onnx", app.settings["session_config"]) == wanted


def test_instances_of_the_cpu_share_its_provider(tmp_path):
    model = model_from("g (float[3, 8] x) => (float[3, 8] y) { a = Sin(x) b = Cos(x) y = Add(a, b) }")
    devices = [{"name": "cpu", "ops": "*", "count": 2, "gflops": 1e-6, "runtime": {"threads": 1}}]
    result = partita.export(planned(tmp_path, model, devices, partitioner="branch-parallel"), tmp_path / "app.onnx")
    assert ["share its one CPU provider" in each for each in result.warnings] == [True]
    assert App(tmp_path).settings["intra_op_num_threads"] == 0
    assert_same(App(tmp_path).run(X), run_whole(model, X))


def test_one_instances_threads_and_the_lowest_level_are_kept(tmp_path):
    app = exported(tmp_path, layers(), [{**CPU, "runtime": {"threads": 1, "fuser": "basic"}}], X)
    assert (app.settings["intra_op_num_threads"], app.settings["graph_optimization_level"]) == (1, "basic")


def test_pieces_of_different_opsets_get_one(tmp_path):
    text = """g (float[3, 8] x) => (float[3, 1] y) {
        m = ReduceMean(x, one) u = Unsqueeze(m, one) n = LayerNormalization(x, s) t = Add(n, u)
        v = ReduceMax<keepdims=0>(t, one) y = ReduceMean(v, one)
    }"""
    devices = devices_for(["ReduceMean", "Unsqueeze"], ["ReduceMax"])
    devices[0] |= {"opset": 11, "max_ir_version": 3}
    devices[1] |= {"opset": 13}
    app = exported(tmp_path, model_from(text, one=[1], s=floats(8)), devices, X)
    assert [(each.domain, each.version) for each in app.model.opset_import] == [("", 18)]
    assert [each.name for each in app.model.graph.input] == ["x"]
    onnx.checker.check_model(app.file, full_check=True)


def test_functions_and_control_flow(tmp_path):
    text = """g (float[3, 8] x, bool c) => (float[3, 8] y) {
        a = local.Twice(x) n = Neg(a) b = local.Twice(n)
        y = If(c) <then_branch = t () => (float[3, 8] r) { r = Add(a, b) }, else_branch = e () => (float[3, 8] r) {
            r = Mul(n, w)
        }>
    }
    <domain: "local", opset_import: ["" : 18]> Twice (p) => (q) { s = Sin(p) q = Add(s, s) }"""
    model = model_from(text, domains=["local"], w=floats(8))
    app = exported(tmp_path, model, npu("Neg"), X | {"c": np.array(False)})
    assert (len(app.model.functions), app.settings["custom_op_domains"]) == (1, [])
    onnx.checker.check_model(app.file, full_check=True)


def test_a_loop(tmp_path):
    exported(tmp_path, counting(), npu("Neg"), {"x": np.array(2, np.float32), "n": np.array(5)})


def test_outputs_that_are_inputs_or_constants_or_read_again(tmp_path):
    text = """g (float[3, 8] x, float[2] unread) => (float[3, 8] a, float[3, 8] x, float[8] w, float[3, 8] y) {
        [same] a = Neg(x) [same] b = Mul(a, w) [same] y = Neg(b)
    }"""
    model = model_from(text, w=floats(8))
    app = exported(tmp_path, model, npu("Neg"))
    for node in model.graph.node:
        node.ClearField("name")
    feed = X | {"unread": floats(2)}
    assert_same(app.run(feed), run_whole(model, feed))


def test_what_pieces_share_is_there_once(tmp_path):
    text = """g (float[3, 64] x) => (float[3, 64] y) {
        w = DequantizeLinear(q, s) a = MatMul(x, w) t = Tanh(a) u = Add(t, small) b = MatMul(u, w) v = Tanh(b)
        y = Add(v, small)
    }"""
    model = model_from(text, q=(floats(64, 64) * 30).astype(np.int8), s=np.float32(0.01), small=floats(64))
    app = exported(tmp_path, model, npu("MatMul", "DequantizeLinear"), {"x": floats(3, 64)})
    assert sorted(each.name for each in app.model.graph.initializer) == ["q", "s", "small"]
    assert len(app.model.graph.node) == len(model.graph.node)


def test_variants_share_one_copy_of_the_weights(tmp_path):
    bundle = planned(tmp_path, variants.encoder(), npu("MatMul"), variant=variants.VARIANTS)
    result = partita.export(bundle, tmp_path / "app" / "app.onnx")
    assert result.files == ["app.shared_000.data", "app.t16.onnx", "app.t2.onnx", "app.t8.onnx", "app.session.json"]
    assert sum(map(len, contents(tmp_path / "app").values())) < 4.2 * variants.LAYER_BYTES
    for name, dims in variants.VARIANTS.items():
        app, feed = App(tmp_path / "app", name), {"x": floats(dims["length"], 128)}
        assert {"variant": name, "dims": dims}.items() <= app.settings["models"][
            variants.LENGTHS.index(dims["length"])
        ].items()
        assert_same(app.run(feed), run_whole(variants.encoder(), feed))


def test_a_large_model_keeps_its_weights_in_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_files, "LARGE_PIECE", 2 * variants.LAYER_BYTES)
    app = exported(tmp_path, variants.encoder(), npu("MatMul"), {"x": floats(3, 128)})
    assert app.settings["models"][0]["data_files"] == ["app.onnx.data"]
    assert app.file.stat().st_size < 4096


def test_a_fixed_input_is_gone(tmp_path):
    model = model_from("g (float[3, 8] x, float k) => (float[3, 8] y) { n = Neg(x) y = Mul(n, k) }")
    app = exported(tmp_path, model, npu("Neg"), value={"k": 3})
    assert app.settings["fixed_values"] == {"k": 3}
    assert_same(app.run(X), {"y": -3 * X["x"]})


def test_the_session_file_says_how_to_carry_state(tmp_path):
    app = exported(tmp_path, decoder(), npu("MatMul"), state="auto")
    state = app.settings["state"]
    assert state[0] == {"input": "past_key_values.0.key", "output": "present.0.key", "growing_axes": [2]}
    feed = {"input_ids": np.array([[3, 7]])} | {each["input"]: np.zeros((1, 1, 0, 64), np.float32) for each in state}
    outputs = app.run(feed)
    feed |= {each["input"]: outputs[each["output"]] for each in state}
    np.testing.assert_allclose(app.run(feed)["logits"], run_whole(decoder(), feed)["logits"], atol=1e-2)


def test_a_random_model_is_checked_with_a_seed_and_shipped_without(tmp_path):
    model = model_from("g (float[3, 8] x) => (float[3, 8] y) { r = RandomNormalLike(x) n = Neg(r) y = Add(n, x) }")
    assert not exported(tmp_path, model, npu("Neg")).model.graph.node[0].attribute


@pytest.mark.parametrize("fuser", ["default", "none"])
def test_an_optimizer_that_would_give_wrong_results_is_left_out(fuser, tmp_path):
    text = """g (float[3, 8] x) => (float[3, 8] y) {
        q = QuantizeLinear(x, coarse, zero) d = DequantizeLinear(q, coarse, zero)
        p = QuantizeLinear(d, fine, zero) e = DequantizeLinear(p, fine, zero) y = Neg(e)
    }"""
    model = model_from(text, coarse=np.float32(0.5), fine=np.float32(0.03), zero=np.int8(0))
    # The app sets no optimization level.
    app = exported(tmp_path, model, npu("Neg", runtime={"fuser": fuser}), X)
    assert "DoubleQDQPairsRemover" in app.disabled
    assert app.settings["session_config"]["session.qdq_matmulnbits_accuracy_level"] == "0"


@pytest.mark.parametrize("options", [{}, {"state": "auto"}])
def test_a_cache_whose_head_size_is_open_needs_no_samples(options, tmp_path):
    model = grouped_decoder()
    app = exported(tmp_path, model, npu("MatMul"), **options)
    ((feed, wanted),) = decoder_steps(model, [3])
    empty = {f"past_key_values.{part}": np.zeros((1, 2, 0, 4 * HEAD_SIZE), np.float32) for part in PARTS}
    assert_same(app.run(feed | empty), wanted)
    assert partita.verify(tmp_path / "bundle", tmp_path / "model.onnx").ok


def test_no_path_of_the_machine_is_written(tmp_path):
    model = layers()
    for part in (model.graph.node[0], model.graph.initializer[0], model.graph.input[0], model.graph.output[0]):
        part.doc_string = str(tmp_path)
    model.graph.node[1].metadata_props.add(key="stack_trace", value=str(tmp_path))
    model.metadata_props.add(key="labels", value="cat,dog")
    app = exported(tmp_path, model, npu("MatMul"), X)
    assert not any(str(tmp_path).encode() in content for content in contents(tmp_path / "app").values())
    assert app.session.get_modelmeta().custom_metadata_map == {"labels": "cat,dog"}


@pytest.mark.parametrize(
    ("node", "dtype", "opset", "ir_version", "wanted"),
    [
        ("Trilu(x)", "float", 14, 7, "1.21"),
        ("Trilu(x)", "float", 23, 10, "1.23"),
        ("Trilu(x)", "float", 18, 13, "1.24"),
        ("Trilu(x)", "int32", 14, 7, "1.29"),
        ("com.microsoft.Gelu(x)", "float", 14, 7, "1.32"),
    ],
)
def test_the_least_version(node, dtype, opset, ir_version, wanted):
    model = model_from(
        f"g ({dtype}[3, 8] x) => ({dtype}[3, 8] y) {{ y = {node} }}", opset, ir_version, ["com.microsoft"]
    )
    assert "{}.{}".format(*least_version(model, False, "1.32.1")) == wanted
    assert least_version(model, False, "1.40.0") == (1, 40)


def test_a_fixed_cache_is_described_and_checked(tmp_path):
    bundle = planned(tmp_path, causal_decoder(), npu("MatMul"), cache=16, prompt_chunk=4)
    partita.export(bundle, tmp_path / "app.onnx")
    app = App(tmp_path, "token")
    assert [each["file"] for each in app.settings["models"]] == ["app.prompt.onnx", "app.token.onnx"]
    cache, (feed, wanted) = app.settings["cache"], next(decoder_steps(causal_decoder(), [1]))
    shapes = {each.name: each.shape for each in app.session.get_inputs()}
    feed |= {each["input"]: np.zeros(shapes[each["input"]], np.float32) for each in cache["tensors"]}
    feed[cache["mask"]] = np.array([[0] * cache["length"] + [1]])
    assert_same(app.run(feed)["logits"], wanted["logits"])


def test_custom_operators_need_their_library(tmp_path):
    text = """g (float[3, 8] x) => (float[3, 8] y) <float[3, 8] low, float[3, 8] high> {
        n = Neg(x) low, high = ai.onnx.contrib.NegPos(n) y = Sub(high, low)
    }"""
    bundle = planned(tmp_path, model_from(text, domains=["ai.onnx.contrib"]), npu("Neg", "Sub"))
    with pytest.raises(partita.PartitaError, match="--custom-ops"):
        partita.export(bundle, tmp_path / "app.onnx")
    result = partita.export(bundle, tmp_path / "app.onnx", custom_ops=[get_library_path()])
    assert json.loads(Path(result.session_file).read_text())["custom_op_domains"] == ["ai.onnx.contrib"]


@pytest.mark.parametrize("release", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_a_stored_bundle(release, tmp_path):
    partita.export(release / "bundle.zip", tmp_path / "app.onnx")
    feed = {"x": floats(2, 32)}
    assert_same(App(tmp_path).run(feed), dict(partita.run(release / "bundle.zip", feed)))


def test_a_cut_at_float16_may_round_where_the_export_does_not(tmp_path):
    model = model_from("g (float16[3, 8] x) => (float16[3, 8] y) { e = Exp(x) m = Mul(e, e) y = Sin(m) }")
    feed = {"x": np.tanh(X["x"]).astype(np.float16)}
    partita.export(planned(tmp_path, model, npu("Mul")), tmp_path / "app.onnx", samples=[feed])
    assert_same(App(tmp_path).run(feed), run_whole(model, feed))


@pytest.mark.slow
def test_random_models_devices_and_flags(tmp_path):
    """In the last case, one piece's copy of a node has the name of a model output that another piece writes."""
    outcomes = Counter()
    for seed in [*range(12), 141]:
        if not (case := draw_case(seed)):
            continue
        (feed, wanted), folder = case.runs[0], tmp_path / str(seed)
        folder.mkdir()
        devices = [{**each, "kind": "cpu", "computes_in": []} for each in case.devices]
        options = {key: value for key, value in case.options.items() if key not in ("min_sqnr_db", "samples")}
        partita.export(planned(folder, case.model, devices, **options), folder / "app.onnx", samples=[feed])
        app = App(folder)
        outcomes[is_close(app.run({each.name: feed[each.name] for each in app.session.get_inputs()}), wanted)] += 1
    assert outcomes[True] > 10
