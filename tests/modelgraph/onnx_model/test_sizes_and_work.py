"""Sizes, assumptions, FLOPs and folding."""

import numpy as np
import pytest

from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.onnx_models import cut, floats, model_from, npu, read_options, saved

HEADS = """g (float[batch,length,8] x) => (float[batch,length,2,4] y) {
    a = Relu(x)  s = Shape(a)  lead = Slice(s, zero, two)  t = Concat <axis = 0> (lead, two, minus)  r = Reshape(a, t)
    width = Gather(s, last)  f = Cast <to = 1> (width)  root = Sqrt(f)  y = Div(r, root) }"""
HEADS_WEIGHTS = {"zero": [0], "two": [2], "minus": [-1], "last": 2}


def graph_of(folder, model, **options):
    return read_onnx(saved(model, folder), read_options(**options)).graph


def test_sizes_are_followed_through_a_computed_reshape(tmp_path):
    graph = graph_of(tmp_path, model_from(HEADS, **HEADS_WEIGHTS))
    assert graph.assumed_dimensions == {"batch": 1, "length": 128}
    tensor = graph.tensors["r"]
    assert (tensor.shape, tensor.assumed_shape, tensor.bytes) == (("batch", "length", 2, 4), (1, 128, 2, 4), 4096)


def test_an_assumed_size_never_reaches_a_piece(tmp_path):
    result = cut(tmp_path, model_from(HEADS, **HEADS_WEIGHTS), npu("Relu", "Reshape", "Div"), {"x": floats(3, 5, 8)})
    assert len(result.on("npu")) == 2


@pytest.mark.parametrize("flags", [["--shape", "x=3x5x8"], ["--dim", "batch=3", "--dim", "length=5"]])
def test_shape_arithmetic_that_became_constant_forces_no_cut(tmp_path, flags):
    model = model_from(HEADS, **HEADS_WEIGHTS)
    result = cut(tmp_path, model, npu("Relu", "Reshape", "Div"), {"x": floats(3, 5, 8)}, *flags)
    assert result.layout == [("npu", ["Relu", "Reshape", "Div"])]
    assert result.tensors("output")["y"]["shape"] == [3, 5, 2, 4]


def test_a_length_that_the_data_decides_is_not_static_under_fixed_inputs(tmp_path):
    model = model_from("g (float[n] x) => (int64[1,?] y) { a = Relu(x)  found = NonZero(a)  y = Neg(found) }")
    devices = npu("Relu", "NonZero", "Neg", static_shapes_only=True)
    result = cut(tmp_path, model, devices, {"x": floats(9)}, "--shape", "x=9")
    assert result.layout == [("npu", ["Relu"]), ("cpu", ["NonZero", "Neg"])]
    assert result.plan["assumptions"]["dimensions"] == {"found[1]": 9}


def test_assumed_sizes_suit_images_and_decoders(tmp_path):
    model = model_from(
        "g (float[?,3,?,?] image, float[1,1] mask, float[1,sequence_length] new, float[1,past] old) => (image) {}"
    )
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past + sequence_length"
    graph = graph_of(tmp_path, model)
    assert (graph.tensors["image"].assumed_shape, graph.tensors["mask"].assumed_shape) == ((1, 3, 224, 224), (1, 256))


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)


ONE = np.float32(1)


@pytest.mark.parametrize(
    ("source", "node", "weights", "multiply_adds"),
    [
        ("float[2,6,8,8]", "Conv <group = 2, strides = [2, 2]> (x, w)", {"w": floats(4, 3, 2, 2)}, 2 * 4 * 4 * 4 * 12),
        ("float[1,6,8]", "ConvTranspose <strides = [2]> (x, w)", {"w": floats(6, 5, 4)}, 6 * 8 * 5 * 4),
        ("float[7,2,3]", "MatMul(x, w)", {"w": floats(3, 5)}, 7 * 2 * 3 * 5),
        ("float[3,2]", "Gemm <transA = 1, transB = 1> (x, w)", {"w": floats(5, 3)}, 2 * 3 * 5),
        ("float[7,2,3]", 'Einsum <equation = "...ij,jk->...ik"> (x, w)', {"w": floats(3, 5)}, 7 * 2 * 3 * 5),
        ("uint8[2,3]", "MatMulInteger(x, w)", {"w": zeros("int8", 3, 5)}, 2 * 3 * 5),
        (
            "int8[1,2,4]",
            "QLinearConv(x, s, z, w, s, z, s, z)",
            {"w": zeros("int8", 5, 2, 3), "s": ONE, "z": np.int8(0)},
            60,
        ),
        (
            "float[2,4,6,8]",
            "Attention(x, k, v)",
            {"k": floats(2, 2, 10, 8), "v": floats(2, 2, 10, 3)},
            2 * 4 * 6 * 10 * 11,
        ),
        (
            "float[9,2,3]",
            'LSTM <hidden_size = 5, direction = "bidirectional"> (x, w, r)',
            {"w": floats(2, 20, 3), "r": floats(2, 20, 5)},
            2 * 9 * 2 * 20 * (3 + 5),
        ),
        (
            "float[2,32]",
            "com.microsoft.MatMulNBits <K = 32, N = 5, bits = 4, block_size = 32> (x, w, s)",
            {"w": zeros("uint8", 5, 1, 16), "s": floats(5)},
            2 * 32 * 5,
        ),
        (
            "float[4,2,3]",
            "Scan <num_scan_inputs = 1, body = b (float[] row) => (float[] r) { r = MatMul(row, w) }> (x)",
            {"w": floats(3, 5)},
            4 * 2 * 3 * 5,
        ),
    ],
)
def test_flops(tmp_path, source, node, weights, multiply_adds):
    model = model_from(f"g ({source} x) => (y) {{ y = {node} }}", opset=23, domains=["com.microsoft"], **weights)
    assert graph_of(tmp_path, model).nodes[0].flops == 2 * multiply_adds


def test_what_support_rules_see_of_a_node(tmp_path):
    model = model_from(
        'g (float[1,4] x, bool[1,4] c) => (y) { r = Resize(x, "", scales)  y = Where(c, r, x) }', scales=np.ones(2, "f")
    )
    resize, where = graph_of(tmp_path, model).nodes
    assert (resize.data_operands, where.data_operands) == ((0,), (1, 2))
    assert resize.attributes["mode"] == "nearest"
    assert [tensor and tensor.constant for tensor in resize.operands] == [False, None, True]


def test_absurd_sizes_can_still_be_planned(tmp_path):
    model = model_from("g (float[1] x) => (y) { a = Expand(x, sizes)  y = Relu(a) }", sizes=[2**60] * 30)
    assert cut(tmp_path, model, npu("Relu"), None).tensors("internal")["a"]["shape"] == [2**60] * 30


def test_a_recurrent_layer_reads_its_recurrent_weights_at_each_step(tmp_path):
    text = "g (float[9,1,3] x) => (y) { y = RNN <hidden_size = 5> (x, w, r) }"
    (node,) = graph_of(tmp_path, model_from(text, w=floats(1, 5, 3), r=floats(1, 5, 5))).nodes
    assert node.accessed_bytes == 4 * (9 * 3 + 5 * 3 + 9 * 5 * 5 + 9 * 5)


@pytest.mark.parametrize(("declared", "assumed"), [("4", (4,)), ("n, 7", (128, 7))])
def test_what_follows_a_custom_operator_is_assumed_to_have_its_declared_size(tmp_path, declared, assumed):
    text = f"g (float[n] x) => (float[{declared}] y) {{ a = acme.Frob(x)  y = Relu(a) }}"
    assert graph_of(tmp_path, model_from(text, domains=["acme"])).tensors["y"].assumed_shape == assumed


@pytest.mark.parametrize(
    ("name", "settings", "is_fixed", "length"),
    [
        ("past + sequence_length", {"dim": {"past": 8, "sequence_length": 4}}, True, 12),
        ("past + sequence_length", {"shape": {"old": (8,), "new": (4,)}}, True, 12),
        ("past + sequence_length", {"dim": {"past": 8}}, False, 136),
        ("past + 1", {"dim": {"past": 8, "sequence_length": 4}}, False, 12),
    ],
)
def test_a_size_named_as_a_sum_follows_its_terms(tmp_path, name, settings, is_fixed, length):
    model = model_from("g (float[1] mask, float[sequence_length] new, float[past] old) => (mask) {}")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    mask = graph_of(tmp_path, model, **settings).tensors["mask"]
    assert (mask.is_static, mask.assumed_shape) == (is_fixed, (length,))


@pytest.mark.parametrize(
    "nodes",
    [
        "k = ReduceMax(s)",
        "k = ReduceMin(s, zero)",
        "k = ReduceSum <keepdims = 0> (s)",
        "k = Clip(s, low, high)",
        "d = Sub(s, low)  k = Sign(d)",
        "m = ConstantOfShape <value = int64[1] {2}> (s)  k = Trilu <upper = 0> (m, low)",
    ],
)
def test_other_arithmetic_on_fixed_sizes_is_folded(tmp_path, nodes):
    text = f"g (float[m,n] x, int64 one) => (y) {{ s = Shape(x)  {nodes}  y = Mul(k, one) }}"
    model = model_from(text, zero=[0], low=3, high=4)
    result = cut(tmp_path, model, npu("Mul"), {"x": floats(2, 6), "one": np.array(1)}, "--shape", "x=2x6")
    assert result.layout == [("npu", ["Mul"])]


def test_a_power_that_a_double_cannot_hold_is_not_folded(tmp_path):
    model = model_from("g (int64 x) => (int64 y) { y = Pow(x, two) }", two=2)
    cut(tmp_path, model, npu("Pow"), {"x": np.array(2**31 - 1)}, "--value", f"x={2**31 - 1}")


def test_a_copy_of_a_weight_is_that_weight(tmp_path):
    model = model_from(
        "g (float[2,2] x) => (float[2,2] y) { v = Identity(w)  a = MatMul(x, v)  y = MatMul(a, w) }", w=floats(2, 2)
    )
    result = cut(tmp_path, model, npu({"op": "MatMul", "constant_inputs": [1]}), {"x": floats(2, 2, seed=1)})
    assert result.layout == [("npu", ["MatMul", "MatMul"])]
    assert [weight.name for weight in result.piece(result.subgraphs[0]).graph.initializer] == ["w"]
