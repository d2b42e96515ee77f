import numpy as np
import onnx
import pytest

from partita.basics.errors import NoPlanError
from partita.rewrites.catalog import BUILT_IN_RULES
from tests.support.onnx_models import cut, floats, model_from, npu
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.rewritten import only, rewritten, without

EXTREMES = np.array([np.nan, np.inf, -np.inf, 0, 1e-9, 100, -100, 1e4, -1e4, 2.5, -2.5, 0.7, -0.7], np.float32)
TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64}
NORM = "ReduceMean Sub Mul Add Sqrt Div Reshape Cast Shape"


def same_after(model, device, feed, **options):
    result = rewritten(model, device, feed, **options)
    assert result.plan.rewrites
    assert_same(result.outputs, run_whole(model, feed))
    return result


def one_node(call, opset=18, dtype="float", shape="n", result=None, **weights):
    text = f"g ({dtype}[{shape}] x) => ({dtype}[{shape if result is None else result}] y) {{ y = {call} }}"
    return model_from(text, opset, domains=["com.microsoft"], **weights)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("call", "opset", "ops", "rules"),
    [
        ("HardSwish(x)", 14, "HardSigmoid Mul", "hardswish-by-onnx-body"),
        ("HardSwish(x)", 14, "Mul Add Clip", "hardswish-by-onnx-body hardsigmoid-by-clip"),
        ("HardSigmoid<alpha=0.3>(x)", 9, "Mul Add Min Max", "hardsigmoid-by-onnx-body"),
        ("HardSigmoid(x)", 10, "Mul Add Sub Relu", "hardsigmoid-by-clip clip-by-relu"),
        ("Softplus(x)", 13, "Abs Neg Exp Add Log Relu", "softplus-by-exp"),
        ("Mish(x)", 18, "Tanh Mul Exp Add Log Relu", "mish-by-onnx-body softplus-by-exp abs-by-relu neg-by-mul"),
        ("LeakyRelu(x)", 11, "Less Mul Where", "leakyrelu-by-onnx-body"),
        ("LeakyRelu(x)", 16, "PRelu", "leakyrelu-by-prelu"),
        ("LeakyRelu<alpha=0.2>(x)", 16, "Mul Max", "leakyrelu-by-max"),
        ("LeakyRelu<alpha=3.0>(x)", 16, "Relu Neg Mul Sub", "leakyrelu-by-prelu prelu-by-relu"),
        ("PRelu(x, k)", 16, "Relu Mul Add", "prelu-by-relu neg-by-mul sub-by-add"),
        ("Elu(x)", 13, "Min Exp Sub Mul Relu Add", "elu-by-min"),
        ("Relu(x)", 13, "Clip", "relu-by-clip"),
        ("Abs(x)", 13, "Neg Max", "abs-by-max"),
        ("Clip<min=-1.0, max=2.0>(x)", 9, "Min Max", "clip-by-min-max"),
        ("Gelu(x)", 20, "Mul Add Erf", "gelu-by-erf"),
        ('Gelu<approximate="tanh">(x)', 20, "Mul Add Tanh", "gelu-by-tanh"),
        ("com.microsoft.QuickGelu(x)", 13, "Mul Sigmoid", "quickgelu-by-sigmoid"),
        ("Pow(x, k)", 13, "Mul", "pow-by-mul"),
        ("Mean(x, x, x)", 13, "Mul Add", "mean-by-add"),
    ],
)
def test_activations_keep_their_type_and_their_extremes(call, opset, ops, rules, dtype):
    model = one_node(call, opset, dtype, k=np.array(3, TYPES[dtype]))
    assert same_after(model, only(ops), {"x": EXTREMES.astype(TYPES[dtype])}).rules == set(rules.split())


@pytest.mark.parametrize("opset", [11, 20])
def test_isnan_tells_nan_from_infinity(opset):
    model = model_from("g (float[n] x) => (bool[n] y) { y = IsNaN(x) }", opset)
    assert same_after(model, only("Equal Not"), {"x": EXTREMES}).rules == {"isnan-by-equal"}


def test_the_qnn_preset_gets_a_div_for_the_reciprocal_that_it_cannot_compile():
    model = model_from("g (float[4] x) => (float[4] y) { s = Sqrt(x) r = Reciprocal(s) y = Mul(x, r) }")
    result = same_after(model, {"name": "npu", "preset": "qnn-htp"}, {"x": abs(floats(4))}, min_sqnr_db="none")
    assert result.ops == ["Sqrt", "Div", "Mul"]


def test_softplus_does_not_overflow_in_float16():
    x = np.array([100, 12, -100], np.float16)
    outputs = rewritten(one_node("Softplus(x)", 18, "float16"), without("Softplus"), {"x": x}).outputs
    np.testing.assert_array_equal(outputs["y"], np.maximum(x, 0), strict=True)


@pytest.mark.parametrize("exponent", [1, 2, 5, -2, 0.5, -0.5])
def test_powers(exponent):
    model = one_node("Neg(p)", dtype="double", k=np.array(exponent, np.float64))
    model.graph.node.insert(0, onnx.helper.make_node("Pow", ["x", "k"], ["p"]))
    same_after(model, only("Mul Sqrt Div Neg"), {"x": np.array([0, -2, 0.3, 9, np.inf])})


def test_values_near_a_tiny_bound_keep_their_digits():
    feed = {"x": np.array([-5, 1e-8, 3e9], np.float32)}
    outputs = rewritten(one_node("Clip(x, low)", low=np.float32(1e-9)), only("Sub Add Relu"), feed).outputs
    np.testing.assert_allclose(outputs["y"], [1e-9, 1e-8, 3e9], 1e-6)


@pytest.mark.parametrize(("low", "high"), [(1e-9, 1), (-1, -1e-9)])
def test_a_clip_that_relu_would_round_away_stays(low, high):
    model = one_node("Clip(x, low, high)", low=np.float32(low), high=np.float32(high))
    with pytest.raises(NoPlanError, match="can't be rewritten"):
        rewritten(model, only("Sub Add Relu"), {})


@pytest.mark.parametrize(("dtype", "scale"), [("float", 1), ("float16", 1e3), ("double", 1e100)])
@pytest.mark.parametrize(("call", "opset"), [("ReduceL2<axes=[1]>(x)", 11), ("ReduceL2(x, axes)", 18)])
def test_a_norm_does_not_overflow(call, opset, dtype, scale):
    model = one_node(call, opset, dtype, "n,2", "n,1", axes=np.array([1]))
    feed = {"x": (scale * np.array([[3, -4]])).astype(TYPES[dtype])}
    outputs = rewritten(model, only("Mul ReduceSum Sqrt Cast"), feed).outputs
    np.testing.assert_allclose(outputs["y"], np.array([[5 * scale]], TYPES[dtype]), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("call", "opset", "size"),
    [
        ("LayerNormalization(x, s, b)", 17, 6),
        ("LayerNormalization<axis=1>(x, s)", 18, 6),
        ("RMSNormalization(x, s)", 23, 6),
        ("InstanceNormalization(x, s, b)", 11, 4),
        ("GroupNormalization<num_groups=2>(x, s, b)", 21, 4),
        ("BatchNormalization(x, s, b, b, v)", 15, 4),
    ],
)
def test_normalizations_take_dynamic_shapes_and_large_values(call, opset, size, dtype):
    weights = {name: np.abs(floats(size, seed=ord(name))).astype(TYPES[dtype]) for name in "sbv"}
    model = one_node(call, opset, dtype, "n,4,h,6", **weights)
    x = 300 * floats(2, 4, 3, 6)
    result = rewritten(model, only(NORM), {"x": x.astype(TYPES[dtype])})
    plain = one_node(call, opset, "float", "n,4,h,6", **{name: w.astype(np.float32) for name, w in weights.items()})
    assert result.outputs["y"].dtype == TYPES[dtype]
    tolerance = 1e-2 if dtype == "float16" else 1e-4
    np.testing.assert_allclose(result.outputs["y"], run_whole(plain, {"x": x})["y"], tolerance, tolerance)


@pytest.mark.parametrize(
    ("call", "opset", "shape", "result", "sizes"),
    [
        ("Unsqueeze<axes=[-1, 0]>(x)", 11, "a,b", "1,a,b,1", (0, 3)),
        ("Unsqueeze<axes=[0]>(x)", 11, "a,3", "1,a,3", (0, 3)),
        ("Squeeze<axes=[1]>(x)", 11, "a,1,b", "a,b", (0, 1, 3)),
        ("Squeeze<axes=[-1]>(x)", 11, "a,b,1", "a,b", (2, 3, 1)),
        ("Flatten(x)", 13, "2,b,c", "2,d", (2, 0, 4)),
        ("Flatten(x)", 13, "a,3,4", "a,12", (0, 3, 4)),
        ("Flatten<axis=-1>(x)", 13, "a,b,4", "d,4", (2, 3, 4)),
        ("Gather<axis=-1>(x, last)", 13, "a,b", "a", (2, 3)),
    ],
)
def test_shape_operators_take_dynamic_and_empty_tensors(call, opset, shape, result, sizes):
    model = one_node(call, opset, "float", shape, result, last=np.int64(-1))
    same_after(model, only("Reshape Transpose Slice"), {"x": floats(*sizes)})


def test_a_one_dimensional_convolution():
    call = "Conv<pads=[2, 1], strides=[2], dilations=[2], group=2>(x, w, b)"
    model = one_node(call, 13, "float", "n,8,t", "n,8,u", w=floats(8, 4, 3), b=floats(8))
    device = {"name": "npu", "ops": [{"op": "Conv", "input_ranks": {"1": [4]}, "constant_inputs": [1, 2]}, "Reshape"]}
    assert same_after(model, device, {"x": floats(2, 8, 11)}).ops == ["Reshape", "Conv", "Reshape"]


def padded_conv(outputs="", pads=(0, 0, 1, 2, 0, 0, 1, 0), fill=0.0):
    text = f"""g (float[n,3,8,8] x) => (float[n,4,h,w] y{outputs}) {{
        [pad] p = Pad(x, pads, fill) [conv] c = Conv<pads=[1,0,0,1]>(p, k) [norm] y = BatchNormalization(c, s, b, b, v)
    }}"""
    weights = {"k": floats(4, 3, 3, 3), "s": floats(4), "b": floats(4, seed=1), "v": np.abs(floats(4, seed=2))}
    return model_from(text, 15, pads=np.array(pads), fill=np.float32(fill), **weights), {"x": floats(2, 3, 8, 8)}


def test_pad_and_batch_normalization_fold_into_one_conv():
    model, feed = padded_conv()
    result = same_after(model, only("Conv"), feed)
    assert result.ops == ["Conv"]
    assert result.plan.rewrites[0].nodes == ["pad", "conv", "norm"]


def test_a_pad_of_an_old_opset_folds_if_it_is_zero():
    text = "g (float[n,3,5] x) => (float[n,4,w] y) { p = Pad<pads=[0,0,2,0,0,1], value=%s>(x) y = Conv(p, k) }"
    zero, other = (model_from(text % value, 9, k=floats(4, 3, 3)) for value in (0.0, 2.0))
    assert same_after(zero, only("Conv"), {"x": floats(2, 3, 5)}).ops == ["Conv"]
    with pytest.raises(NoPlanError, match="zero padding"):
        rewritten(other, only("Conv"), {})


@pytest.mark.parametrize("pin", ["Conv=npu", "conv=npu"])
def test_a_conv_that_is_pinned_to_the_device_still_takes_folds(pin):
    model, feed = padded_conv()
    assert same_after(model, only("Conv"), feed, pin=[pin]).ops == ["Conv"]


def test_nothing_is_folded_into_a_tensor_that_others_read():
    model, feed = padded_conv(", float[n,4,h,w] c")
    assert same_after(model, only("Conv Mul Add"), feed).rules == {"fold-pad", "batchnorm-by-mul"}


@pytest.mark.parametrize(
    "form", [{"fill": 1.0}, {"pads": (0, 0, -1, 0, 0, 0, 0, 0)}, {"pads": (1, 0, 0, 0, 0, 0, 0, 0)}]
)
def test_other_padding_is_not_folded(form):
    model, feed = padded_conv(**form)
    with pytest.raises(NoPlanError, match=r'"pad".*can be folded'):
        rewritten(model, only("Conv"), feed)


def test_nested_functions_are_inlined_only_as_far_as_needed():
    text = """g (float[n] x) => (float[n] y) { t = local.Outer<slope=0.5>(x) y = local.Outer<slope=0.1>(t) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer<slope>(a) => (b) { t = LeakyRelu<alpha: float = @slope>(a) b = local.Inner(t) }
    <domain: "local", opset_import: ["" : 18]>
    Inner(a) => (b) {
        zero = Constant<value_float=0.0>() sum = ReduceSum<keepdims=0>(a) yes = Less(sum, zero)
        b = If(yes) <then_branch = p () => (float[n] t) { t = Neg(a) },
                     else_branch = q () => (float[n] t) { t = Exp(a) }>
    }"""
    model, feed = model_from(text, domains=["local"]), {"x": floats(5)}
    assert same_after(model, without("local:Outer"), feed).ops == ["LeakyRelu", "local:Inner"] * 2
    assert "If" in same_after(model, without("local:Outer", "local:Inner", "LeakyRelu"), feed).ops


def test_an_operator_that_the_devices_opset_lacks_is_decomposed():
    model = one_node("LayerNormalization(x, s, s)", 18, "float", "n,6", s=floats(6))
    result = same_after(model, without(opset=11), {"x": floats(2, 6)})
    assert {opset.domain: opset.version for opset in result.piece.opset_import}[""] == 11


def test_the_devices_conditions_apply_to_the_new_nodes():
    device = {"name": "npu", "ops": [{"op": "Max", "max_rank": 1}, "Mul", "Relu", "Neg", "Sub"]}
    for shape, rule in (("n", "leakyrelu-by-max"), ("n,n", "leakyrelu-by-prelu prelu-by-relu")):
        feed = {"x": floats(*[3] * len(shape.split(",")))}
        assert same_after(one_node("LeakyRelu(x)", shape=shape), device, feed).rules == set(rule.split())


def test_nodes_that_share_a_weight_share_what_it_becomes():
    text = """g (float[n,9] x) => (float[n,9] y) {
        t = Gemm<transB=1>(x, w) u = Gemm<transB=1>(t, w) y = Gemm<transB=1>(u, v)
    }"""
    result = same_after(model_from(text, w=floats(9, 9), v=floats(9, 9, seed=1)), only("MatMul"), {"x": floats(2, 9)})
    assert len(result.piece.graph.initializer) == 2


@pytest.mark.parametrize("op", ["Erf", "Gelu"])
def test_an_approximation_must_be_asked_for_and_keeps_to_its_error(op):
    model, feed = one_node(f"{op}(x)", 20), {"x": np.linspace(-12, 12, 20_001, dtype=np.float32)}
    with pytest.raises(NoPlanError, match="--approximate"):
        rewritten(model, only("Mul Add Tanh"), feed)
    result = rewritten(model, only("Mul Add Tanh"), feed, approximate=True)
    error = np.abs(result.outputs["y"] - run_whole(model, feed)["y"]).max()
    assert result.plan.rewrites[0].max_error / 2 < error <= result.plan.rewrites[0].max_error


def test_an_exact_form_comes_before_an_approximation():
    result = same_after(one_node("Gelu(x)", 20), without("Gelu"), {"x": floats(9)}, approximate=True)
    assert result.plan.rewrites[0].max_error is None


def test_rules_name_real_operators():
    names = {op for rule in BUILT_IN_RULES for op in rule.makes}
    assert {op for op in names if not onnx.defs.has(op)} <= {"Swish"}


def test_a_loop_of_no_trips_gives_the_same_empty_rows_after_a_rewrite(tmp_path):
    """onnxruntime gives them the shape that it infers, so the piece must declare what the whole model did."""
    text = """g (float[3, 8] x, int64 trips) => (rows) {
        a = HardSigmoid(x)
        rows = Loop(trips, "") <
            body = b (int64 i, bool c) => (bool d, float[?, ?] row) { d = Identity(c) row = Neg(a) }
        >
    }"""
    feed = {"x": floats(3, 8), "trips": np.array(0)}
    result = cut(tmp_path, model_from(text), npu("Mul", "Add", "Clip"), feed, "--rewrite")
    assert result.plan["rewrites"]


@pytest.mark.parametrize(("operands", "length"), [("past, r", 3), ("r, past, x", 6)])
def test_a_concat_drops_its_empty_inputs(operands, length):
    text = f"""g (float[2, 0] past, float[2, 3] x) => (float[2, {length}] y) {{
        r = Relu(x) y = Concat<axis=1>({operands}) }}"""
    feed = {"past": floats(2, 0), "x": floats(2, 3)}
    device = {"name": "npu", "preset": "qnn-htp", "computes_in": []}
    result = same_after(model_from(text), device, feed)
    assert result.rules == {"drop-empty-concat-inputs"}
