"""A node that fails a device's conditions gets a form that meets them."""

import numpy as np
import pytest

import partita
from partita.basics.errors import NoPlanError
from tests.support.asked_devices import asking, ops_on, use_mock
from tests.support.causal_decoders import causal_decoder, decoder_steps
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole
from tests.support.rewritten import rewritten

FREE = ["Reshape", "Cast", "Expand", "Squeeze", "Unsqueeze"]
IMAGE = {"input_ranks": {0: [4]}}
MATRICES = {"input_ranks": {0: [2], 1: [2]}}
WEIGHTS = {
    "w": floats(4, 5),
    "v": floats(4),
    "c": floats(3),
    "k": floats(3, 3, 2),
    "b": floats(3, 1, 1),
    "rows": np.array([[2, 0], [-1, 1]]),
    "row": np.array(1),
    "one": np.array([1]),
    "three": np.array([3]),
    "pads": np.array([0, 1, 0, 0, 2, 0]),
    "times": np.array([1, 2, 1]),
}


def one_node(call, shape, opset=18):
    used = {name: value for name, value in WEIGHTS.items() if name in call.rpartition("(")[2][:-1].split(", ")}
    return model_from(f"g (float[{shape}] x) => (y) {{ y = {call} }}", opset, **used)


def feed_of(shape):
    return {"x": floats(*(int(size) if size.isdigit() else 5 for size in shape.split(",")))}


def planned(tmp_path, model, device, feed, **options):
    """The plan on the device and a CPU, whose bundle gives the model's results."""
    path, bundle = saved(model, tmp_path), tmp_path / "bundle"
    plan = partita.partition(path, [{"name": "npu", **device}, CPU], rewrite=True, out=bundle, **options)
    assert_same(run_bundle(bundle, feed), run_whole(model, feed))
    return [(subgraph.device, *subgraph.ops) for subgraph in plan.subgraphs]


@pytest.mark.parametrize(
    ("call", "shape", "conditions", "rule"),
    [
        ("MatMul(x, w)", "2,3,4", MATRICES, "matmul-in-rank-2"),
        ("MatMul(x, w)", "2,n,4", MATRICES, "matmul-in-rank-2"),
        ("MatMul(x, v)", "2,3,4", MATRICES, "matmul-in-rank-2"),
        ("MatMul(x, x)", "2,3,2,4,4", {"max_rank": 4}, "matmul-in-rank-4"),
        ("Transpose<perm=[0,1,3,2,4,5]>(x)", "2,2,3,4,2,3", {"max_rank": 4}, "transpose-in-rank-4"),
        ("Transpose<perm=[0,3,1,4,2]>(x)", "2,2,3,4,5", {"max_rank": 4}, "transpose-in-steps transpose-in-rank-4"),
        ("Add(x, b)", "2,2,3,4,5", {"max_rank": 3}, "add-in-rank-3"),
        ("Add(x, v)", "2,3,4", {"input_sizes": {1: {0: [2]}}}, "add-with-expand"),
        ("Tanh(x)", "n", IMAGE, "tanh-in-rank-4"),
        ("Tanh(x)", "36", {"max_dim": 6}, "tanh-in-rank-4"),
        ("Softmax(x)", "2,3", {"input_sizes": {0: {0: [1]}}}, "softmax-in-rank-4"),
        ("Concat<axis=-2>(x, x)", "2,3,4,5", {**IMAGE, "axes": [1]}, "concat-in-rank-4"),
        ("ReduceMax<keepdims=0>(x, one)", "2,3,4", {"attributes": {"keepdims": 1}}, "reducemax-in-rank-4"),
        ("ArgMax<axis=1, keepdims=0>(x)", "2,3", IMAGE, "argmax-in-rank-4"),
        ("Slice(x, one, three)", "4,3", IMAGE, "slice-in-rank-4"),
        ("Pad(x, pads)", "2,3,4", IMAGE, "pad-in-rank-4"),
        ("Tile(x, times)", "2,3,4", IMAGE, "tile-in-rank-4"),
        ("Gather<axis=1>(x, rows)", "2,3,4", {"input_ranks": {1: [1]}}, "gather-in-rank-3"),
        ("Gather(x, row)", "2,3", {"input_dtypes": {1: ["int32"]}}, "gather-with-int32-indices"),
        ("ConvTranspose<strides=[2], pads=[1,0]>(x, k)", "n,3,m", IMAGE, "convtranspose1d-by-convtranspose2d"),
        ("MaxPool<kernel_shape=[2], pads=[0,1]>(x)", "2,3,5", IMAGE, "maxpool1d-by-maxpool2d"),
        ("InstanceNormalization(x, c, c)", "2,3,2,2,2", IMAGE, "instancenormalization-in-rank-4"),
    ],
)
def test_a_node_gets_a_form_that_meets_the_conditions(call, shape, conditions, rule):
    model, feed = one_node(call, shape), feed_of(shape)
    device = {"name": "npu", "ops": [*FREE, {"op": call.split("<")[0].split("(")[0], **conditions}]}
    result = rewritten(model, device, feed)
    assert result.rules == set(rule.split())
    assert_same(result.outputs, run_whole(model, feed))


def test_an_old_softmax_over_several_axes_is_not_taken_for_one_over_a_single_axis():
    device = {"name": "npu", "ops": [*FREE, {"op": "Softmax", **IMAGE}]}
    with pytest.raises(NoPlanError):
        rewritten(one_node("Softmax<axis=1>(x)", "2,3,4", opset=11), device, feed_of("2,3,4"))


def test_forms_combine_with_each_other_and_with_rules():
    model = model_from("g (float16[2,3,4] x) => (y) { y = HardSigmoid(x) }")
    ops = [{"op": op, "dtypes": ["float32"], **IMAGE} for op in ("Mul", "Add", "Clip")]
    feed = {"x": floats(2, 3, 4).astype(np.float16)}
    result = rewritten(model, {"name": "npu", "ops": [*FREE, *ops]}, feed)
    assert {"hardsigmoid-by-clip", "clip-in-float32", "clip-in-rank-4"} <= result.rules
    assert np.allclose(result.outputs["y"], run_whole(model, feed)["y"], atol=2e-3)


def test_a_shape_that_inference_knows_becomes_a_constant():
    model = model_from("g (float[2,6] x, float[3,4] like) => (y) { s = Shape(like) y = Reshape(x, s) }")
    feed = {"x": floats(2, 6), "like": floats(3, 4)}
    result = rewritten(model, {"name": "npu", "ops": [{"op": "Reshape", "constant_inputs": [1]}]}, feed)
    assert (result.rules, result.ops) == ({"reshape-with-constants"}, ["Reshape"])


def test_reshapes_between_forms_cancel_and_equal_ones_are_shared(tmp_path):
    text = """g (float[2,3,4] x) => (y, z) { t = MatMul(x, a) y = MatMul(t, a) z = MatMul(x, w) }"""
    model = model_from(text, a=floats(4, 4), w=floats(4, 5))
    [(device, *ops)] = planned(tmp_path, model, {"preset": "nnapi"}, {"x": floats(2, 3, 4)})
    assert (device, sorted(ops)) == ("npu", ["MatMul"] * 3 + ["Reshape"] * 3)


WINDOWS = """g (float[2,4,6,3] x) => (y) {
    [cut] t = Reshape(x, six) u = Transpose<perm=[0,1,3,2,4,5]>(t) y = Reshape(u, flat) }"""


@pytest.mark.parametrize(("pins", "devices"), [([], ["npu"]), (["cut=cpu"], ["cpu", "npu"])])
def test_a_rank_that_the_device_refuses_vanishes_with_the_reshapes_around_it(tmp_path, pins, devices):
    model = model_from(WINDOWS, six=np.array([2, 2, 2, 3, 2, 3]), flat=np.array([12, 4, 3]))
    pieces = planned(tmp_path, model, {"preset": "nnapi"}, {"x": floats(2, 4, 6, 3)}, pin=pins)
    assert [piece[0] for piece in pieces] == devices
    assert pieces[-1][-2:] == ("Transpose", "Reshape")


@pytest.mark.slow
def test_a_provider_that_gives_no_reason_is_asked_about_the_forms(tmp_path, monkeypatch):
    use_mock(monkeypatch, max_rank=4)
    model = model_from(WINDOWS, six=np.array([2, 2, 2, 3, 2, 3]), flat=np.array([12, 4, 3]))
    pieces = planned(tmp_path, model, asking()[0], {"x": floats(2, 4, 6, 3)})
    assert pieces == [("npu", "Reshape", "Transpose", "Reshape")]


def test_a_cast_that_the_device_lacks_runs_on_the_cpu(tmp_path):
    model = model_from("g (int64[1,9] ids) => (y) { t = Gather(w, ids) y = Relu(t) }", w=floats(7, 64))
    pieces = planned(tmp_path, model, {"preset": "nnapi"}, {"ids": np.arange(-4, 5)[None]})
    assert pieces == [("cpu", "Cast"), ("npu", "Gather", "Relu")]


@pytest.mark.parametrize(
    ("dtype", "second", "casts"), [("bool", "Transpose", 2), ("float16", "Transpose", 2), ("float16", "Exp", 4)]
)
def test_casts_cancel_only_where_no_value_is_rounded(dtype, second, casts):
    model = model_from(f"g ({dtype}[2,3] x) => (y) {{ t = {second}(x) y = Concat<axis=0>(t, t) }}")
    device = {"name": "npu", "ops": ["Cast", *({"op": op, "dtypes": ["float32"]} for op in (second, "Concat"))]}
    feed = {"x": np.maximum(floats(2, 3), 0).astype(dtype)}
    result = rewritten(model, device, feed)
    assert result.ops.count("Cast") == casts
    assert_same(result.outputs, run_whole(model, feed))


def test_a_quantized_matmul_keeps_its_integers_and_scales(tmp_path):
    text = """g (uint8[2,3,4] x) => (y, q) { a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, z)
        t = MatMul(a, b) y = QuantizeLinear(t, s, z) u = MatMul(a, b) q = QuantizeLinear(u, s, z) }"""
    weights = {"w": np.arange(120, 140, dtype=np.uint8).reshape(4, 5), "s": np.float32(0.125), "z": np.uint8(128)}
    feed = {"x": np.arange(116, 140, dtype=np.uint8).reshape(2, 3, 4)}
    device = {"ops": [{"op": "MatMul", "quantized": True, **MATRICES}, {"op": "Reshape", "quantized": True}]}
    pieces = planned(tmp_path, model_from(text, **weights), device, feed)
    assert [piece[0] for piece in pieces] == ["npu"]


def test_the_reshapes_in_a_function_body_cancel_against_those_of_its_forms(tmp_path):
    model = model_from('g (float[1,8,3,5] x) => (y) { y = DepthToSpace<blocksize=2, mode="CRD">(x) }', 28)
    ops = [{"op": op, "max_rank": 4} for op in ("Reshape", "Transpose")]
    feed = {"x": floats(1, 8, 3, 5)}
    result = rewritten(model, {"name": "npu", "ops": ops}, feed)
    assert_same(result.outputs, run_whole(model, feed))


def test_a_float_is_expanded_in_a_rank_that_the_device_lacks(tmp_path):
    text = "g (float[1,2,5,4] x) => (y) { t = Unsqueeze(x, two) u = Expand(t, five) y = Reshape(u, four) }"
    model = model_from(text, two=np.array([2]), five=np.array([1, 2, 3, 5, 4]), four=np.array([1, 6, 5, 4]))
    pieces = planned(tmp_path, model, {"preset": "nnapi"}, {"x": floats(1, 2, 5, 4)})
    assert [piece[0] for piece in pieces] == ["npu"]


@pytest.mark.parametrize(("depth", "is_exact"), [(256, True), (260, False)])
def test_integers_are_multiplied_as_floats_only_where_no_sum_can_round(depth, is_exact):
    text = f"g (uint8[2,3,{depth}] x, uint8 zero) => (y) {{ y = MatMulInteger(x, w, zero) }}"
    model = model_from(text, w=np.full((depth, 2), 255, np.uint8))
    feed = {"x": np.full((2, 3, depth), 255, np.uint8), "zero": np.array(0, np.uint8)}
    device = {"name": "npu", "ops": [*FREE, "Sub", {"op": "MatMul", **MATRICES}]}
    if is_exact:
        assert_same(rewritten(model, device, feed).outputs, run_whole(model, feed))
    else:
        with pytest.raises(NoPlanError, match="would round"):
            rewritten(model, device, feed)


@pytest.mark.slow
def test_each_variant_of_a_decoder_gets_forms_for_its_own_sizes(tmp_path):
    model = causal_decoder()
    plan = partita.partition(model, "nnapi", cache=8, prompt_chunk=3, rewrite=True, out=tmp_path / "b")
    assert "MatMul" not in ops_on(plan, "cpu")
    with partita.Executor.open(tmp_path / "b") as executor, executor.sequence() as sequence:
        for feed, wanted in decoder_steps(model, [5, 1, 1]):
            np.testing.assert_allclose(sequence.run(feed)["logits"], wanted["logits"], atol=2e-4)
