"""DequantizeLinear -> operator -> QuantizeLinear is placed as one integer operator."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_static

from tests.support.command import partita
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, saved

IMAGE = {"x": floats(1, 3, 8, 8)}
CNN = model_from(
    """g (float[1,3,8,8] x) => (float[1,5] y) {
    c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  r1 = Relu(c1)
    c2 = Conv <pads = [1, 1, 1, 1]> (r1, w2, b2)  s = Add(c2, r1)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (s)
    c3 = Conv (p, w3)  r3 = Relu(c3)  f = Flatten(r3)  y = Gemm(f, w4, b4) }""",
    opset=21,
    w1=floats(4, 3, 3, 3),
    b1=floats(4),
    w2=floats(4, 4, 3, 3),
    b2=floats(4, seed=1),
    w3=floats(2, 4, 3, 3),
    w4=floats(8, 5),
    b4=floats(5),
)
SCALES = {"s": np.float32(0.05), "z": np.int8(3)}


def quantized(folder, activations=QuantType.QInt8, **options):
    feeds = iter([IMAGE, {"x": floats(1, 3, 8, 8, seed=1)}])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    logging.disable(logging.WARNING)
    try:
        quantize_static(
            saved(CNN, folder, "float.onnx"), folder / "q.onnx", reader, activation_type=activations, **options
        )
    finally:
        logging.disable(logging.NOTSET)
    return folder / "q.onnx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activations", "dtype", "options"),
    [
        (QuantType.QInt8, "int8", {}),
        (QuantType.QInt8, "int8", {"per_channel": True}),
        (QuantType.QInt8, "int8", {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}}),
        (QuantType.QUInt8, "uint8", {"per_channel": True}),
        (QuantType.QInt16, "int16", {}),
    ],
)
def test_a_quantized_cnn_on_a_device_with_only_integer_conv(tmp_path, activations, dtype, options):
    rule = {"op": "Conv", "dtypes": sorted({dtype, "int8"}), "constant_inputs": [1, 2]}
    result = cut(tmp_path, quantized(tmp_path, activations, **options), npu(rule), IMAGE)
    assert result.ops_on("npu").count("Conv") == 3
    assert set(result.ops_on("npu")) == {"Conv", "QuantizeLinear", "DequantizeLinear"}
    passed = result.tensors("internal").values()
    assert {tensor["dtype"] for tensor in passed} == {dtype}
    assert all(tensor["scale"] > 0 and isinstance(tensor["zero_point"], int) for tensor in passed)
    assert partita("verify", result.bundle, "--model", result.model).status == 0


def test_the_float_cnn_gets_nothing_there(tmp_path):
    assert not cut(tmp_path, CNN, npu({"op": "Conv", "dtypes": ["int8"]}), IMAGE).on("npu")


def test_weights_stay_quantized(tmp_path):
    result = cut(tmp_path, quantized(tmp_path), npu("Conv"), IMAGE)
    kernels = [t for s in result.on("npu") for t in result.piece(s).graph.initializer if len(t.dims) == 4]
    assert [tensor.data_type for tensor in kernels] == [onnx.TensorProto.INT8] * 3


def test_a_device_with_only_float_operators_and_the_converters(tmp_path):
    devices = npu("QuantizeLinear", "DequantizeLinear", {"op": "Conv", "dtypes": ["float32"]})
    assert "Conv" not in cut(tmp_path, quantized(tmp_path), devices, IMAGE).ops_on("npu")


def test_a_dequantize_with_readers_on_two_devices_is_repeated(tmp_path):
    model = model_from(
        """g (int8[4] x) => (int8[4] a, float[4] b) {
        [dq] d = DequantizeLinear(x, s, z)  r = Relu(d)  a = QuantizeLinear(r, s, z)  b = Sin(d) }""",
        **SCALES,
    )
    result = cut(tmp_path, model, npu("Relu"), {"x": np.arange(4, dtype=np.int8)})
    assert [subgraph["nodes"][0] for subgraph in result.subgraphs] == ["dq", "dq"]
    assert not result.tensors("internal")
    assert result.tensors("input")["x"]["zero_point"] == 3


def test_a_piece_that_both_gets_and_makes_a_dequantized_tensor(tmp_path):
    model = model_from(
        """g (int8[4] x) => (int8[4] a, float[4] b) {
        d = DequantizeLinear(x, s, z)  r = Relu(d)  a = QuantizeLinear(r, s, z)  c = Cos(d)  b = Add(d, c) }""",
        **SCALES,
    )
    devices = [{"name": "dsp", "ops": ["DequantizeLinear", "Cos"]}, CPU]
    result = cut(tmp_path, model, devices, {"x": np.arange(4, dtype=np.int8)})
    assert "d" in result.on("cpu")[-1]["input_names"]
    assert "DequantizeLinear" in result.on("cpu")[-1]["ops"]


def test_an_operator_whose_float_result_is_read_is_no_unit(tmp_path):
    model = model_from(
        """g (int8[4] x) => (int8[4] a, float[4] r) {
        d = DequantizeLinear(x, s, z)  r = Relu(d)  a = QuantizeLinear(r, s, z) }""",
        **SCALES,
    )
    assert not cut(tmp_path, model, npu({"op": "Relu", "dtypes": ["int8"]}), {"x": np.arange(4, dtype=np.int8)}).on(
        "npu"
    )


def test_per_channel_scales_reach_the_plan(tmp_path):
    model = model_from(
        "g (float[3,2] x) => (float[3,2] y) { q = QuantizeLinear <axis = -1> (x, s)  y = DequantizeLinear(q, s) }",
        s=np.array([0.5, 0.25], np.float32),
    )
    tensor = cut(tmp_path, model, npu("QuantizeLinear"), {"x": floats(3, 2)}).tensors("internal")["q"]
    assert (tensor["scale"], tensor["zero_point"], tensor["quantized_axis"]) == ([0.5, 0.25], 0, 1)


def test_symmetric_activations_leave_no_convolution_behind(tmp_path):
    model = quantized(tmp_path, extra_options={"ActivationSymmetric": True})
    result = cut(tmp_path, model, npu({"op": "Conv", "dtypes": ["int8"]}), IMAGE)
    assert result.ops_on("npu").count("Conv") == 3
    assert {tensor["dtype"] for tensor in result.tensors("internal").values()} == {"int8"}


def between_converters(nodes, outputs="int8[1,2,4] y"):
    return model_from(
        f"""g (int8[1,2,4] x, float top) => ({outputs}) {{
        d = DequantizeLinear(x, s, z)  k = DequantizeLinear(w, s)  c = Conv(d, k)  {nodes}
        y = QuantizeLinear(r, s, z) }}""",
        w=np.array([[[9], [-20]], [[30], [4]]], np.int8),
        low=np.float32(0),
        high=np.float32(1),
        **SCALES,
    )


INTEGERS = {"x": np.arange(-40, 40, 10, dtype=np.int8).reshape(1, 2, 4), "top": np.array(1, np.float32)}


@pytest.mark.parametrize("activation", ["Relu(c)", "Clip(c, low, high)"])
def test_a_clamp_before_the_quantize_is_part_of_the_unit(tmp_path, activation):
    result = cut(tmp_path, between_converters(f"r = {activation}"), npu({"op": "Conv", "dtypes": ["int8"]}), INTEGERS)
    assert [subgraph["device"] for subgraph in result.subgraphs] == ["npu"]


@pytest.mark.parametrize(("fields", "flags"), [({"except_ops": ["Relu"]}, []), ({}, ["--pin", "Relu=cpu"])])
def test_a_no_to_that_clamp_holds_for_its_unit(tmp_path, fields, flags):
    assert not cut(tmp_path, between_converters("r = Relu(c)"), npu("Conv", **fields), INTEGERS, *flags).on("npu")


@pytest.mark.parametrize(
    ("activation", "output"),
    [("Clip(c, low, top)", ""), ("Tanh(c)", ""), ("Relu(c)", ", float[1,2,4] c"), ("Relu(c)", ", float[1,2,4] r")],
)
def test_no_other_activation_is(tmp_path, activation, output):
    model = between_converters(f"r = {activation}", f"int8[1,2,4] y{output}")
    assert not cut(tmp_path, model, npu({"op": "Conv", "dtypes": ["int8"]}), INTEGERS).on("npu")


def test_units_are_found_as_pytorch_writes_them(tmp_path):
    model = model_from(
        """g (int8[1,2,4] x) => (int8[1,2,4] y) {
        zeros = ConstantOfShape <value = int32[1] {0}> (two)  bias_zero = Cast <to = 6> (zeros)  same = Identity(z)
        d = DequantizeLinear(x, s, same)  k = DequantizeLinear(w, s)
        b = DequantizeLinear <axis = 0> (bias, scales, bias_zero)
        c = Conv(d, k, b)  r = Relu(c)  q = QuantizeLinear(r, s, same)  copy = Cast <to = 3> (q)
        e = DequantizeLinear(copy, s, z)  f = Conv(e, k)  y = QuantizeLinear(f, s, z) }""",
        w=np.array([[[9], [-20]], [[30], [4]]], np.int8),
        bias=np.array([100, -7], np.int32),
        scales=np.full(2, 0.0025, np.float32),
        two=[2],
        **SCALES,
    )
    devices = npu({"op": "Conv", "dtypes": ["int8"], "constant_inputs": [1, 2]})
    result = cut(tmp_path, model, devices, {"x": INTEGERS["x"]})
    assert [subgraph["device"] for subgraph in result.subgraphs] == ["npu"]
