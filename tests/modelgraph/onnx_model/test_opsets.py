"""A device's `opset` and `max_ir_version`."""

import numpy as np
import pytest

from tests.support.command import partita
from tests.support.onnx_models import CPU, cut, floats, model_from, refusal

X = {"x": floats(1, 5, 4, 4)}


def device(**fields):
    return {"name": "npu", "ops": "*", **fields}


def versions(result, name):
    return {(piece.opset_import[0].version, piece.ir_version) for piece in map(result.piece, result.on(name))}


def test_an_opset_18_model_on_an_opset_13_device(tmp_path):
    model = model_from(
        """g (float[n,5,4,4] x) => (float[n,2,32] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w)  m = ReduceMean(c, axes)  d = Sub(c, m)
        a, b = Split <axis = 1, num_outputs = 2> (d)  p = Pad(b, pads, "", axes)
        r = Resize <axes = [2, 3]> (p, "", scales)  t = AveragePool <kernel_shape = [1, 1]> (r)  h = Mish(t)
        u = Reshape <allowzero = 1> (h, shape)  v = ReduceMax <keepdims = 0> (a)  k = Add(u, v)  y = Softmax(k) }""",
        w=floats(5, 5, 3, 3),
        axes=[2, 3],
        pads=[0, 0, 0, 4],
        scales=np.array([2, 0.5], np.float32),
        shape=[-1, 2, 32],
    )
    result = cut(tmp_path, model, [device(opset=13, max_ir_version=7), CPU], X)
    assert result.ops_on("cpu") == ["Mish"]
    assert (versions(result, "npu"), versions(result, "cpu")) == ({(13, 7)}, {(18, 10)})
    assert partita("verify", result.bundle, "--model", result.model).status == 0


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (
            9,
            "c = Clip <min = 0.0> (x)  s = Slice <starts = [0, 1], ends = [1, 3]> (c)  y = Squeeze <axes = [0]> (s)",
        ),
        (10, 'y = Resize <mode = "linear"> (x, scales)'),
        (10, "y = Resize(x, scales)"),
        (11, "s = Softmax <axis = 3> (x)  a, b = Split <axis = 2> (s)  y = ReduceMean <axes = [1]> (b)"),
    ],
)
def test_an_older_model_is_converted_up(tmp_path, opset, nodes):
    text = f"g (float[1,5,4,4] x) => (float[] y) {{ {nodes} }}"
    model = model_from(text, opset=opset, ir_version=6, scales=np.array([1, 1, 1.5, 3], np.float32))
    result = cut(tmp_path, model, [device(opset=19), CPU], X)
    assert (versions(result, "npu"), result.on("cpu")) == ({(19, 9)}, [])


@pytest.mark.parametrize(
    ("fields", "nodes", "reason"),
    [
        ({"opset": 13}, "y = LayerNormalization(x, x)", "it needs opset 17"),
        ({"opset": 12}, "y = Softmax <axis = 1> (x)", "along several"),
        ({"opset": 13}, "y = ReduceMean(x, axes)", "input 1 would have to be constant"),
        ({"opset": 13}, "y = Shape <start = 1> (x)", "no attribute start"),
        ({"opset": 13}, "y = Reshape <allowzero = 1> (x, axes)", "allowzero"),
        ({"opset": 13}, "y = Relu(axes)", "doesn't take int64"),
        ({"opset": 18}, 'y = Pad <mode = "wrap"> (x, axes)', "no mode wrap"),
        (
            {"opset": 18},
            'y = AveragePool <kernel_shape = [1, 1], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)',
            "how it pads",
        ),
        (
            {"opset": 18},
            "y = AveragePool <kernel_shape = [6, 6], strides = [2, 2], pads = [0, 0, 1, 1], count_include_pad = 1> (x)",
            "result would differ",
        ),
        ({"opset": 999}, "y = Relu(x)", "doesn't know that opset"),
        ({"max_ir_version": 8}, "y = Cast <to = 17> (x)", "float8_e4m3fn needs IR version 9"),
    ],
)
def test_a_node_that_cannot_be_converted_is_unsupported_with_the_reason(tmp_path, fields, nodes, reason):
    model = model_from(f"g (float[1,5,4,4] x, int64[n] axes) => (y) {{ {nodes} }}", opset=19)
    assert reason in refusal(tmp_path, model, devices=[device(**fields)], status=3)


def test_no_node_is_converted_to_a_version_that_onnxruntime_cannot_run(tmp_path):
    text = "g (float[1,5,4,4] x) => (float[1,5,1,1] y) { a = Relu(x)  y = RoiAlign(a, boxes, batch) }"
    model = model_from(text, boxes=np.array([[0, 0, 2, 2]], np.float32), batch=[0])
    assert "Relu" in cut(tmp_path, model, [device(opset=22), CPU], X).ops_on("npu")


def test_a_node_is_not_tried_on_a_rank_that_would_end_the_process(tmp_path):
    text = "g (float[1,1,5,4,4] x, int64[n] axes) => (y) { a = Squeeze(x, axes)  y = RoiAlign(a, boxes, batch) }"
    model = model_from(text, opset=13, boxes=np.array([[0, 0, 2, 2]], np.float32), batch=[0])
    feed = {"x": floats(1, 1, 5, 4, 4), "axes": np.array([0])}
    assert "RoiAlign" in cut(tmp_path, model, [device(opset=17), CPU], feed).ops_on("npu")


def test_an_unpadded_average_pool_is_converted_down_for_any_size(tmp_path):
    pool = "AveragePool <kernel_shape = [2, 2], strides = [2, 2], count_include_pad = 1>"
    model = model_from(f"g (float[1,5,h,w] x) => (float[1,5,?,?] y) {{ y = {pool} (x) }}", opset=19)
    assert not cut(tmp_path, model, [device(opset=13), CPU], {"x": floats(1, 5, 1, 4)}).on("cpu")


def test_bodies_are_converted_too(tmp_path):
    model = model_from(
        """g (float[1,5,4,4] x, bool c) => (float[1,1,4,4] y) {
        y = If <then_branch = t () => (float[1,1,4,4] r) { k = Constant <value_ints = [1]> ()  r = ReduceSum(x, k) },
                else_branch = e () => (float[1,1,4,4] r) { r = ReduceMean(x, axes) }> (c) }""",
        axes=[1],
    )
    for condition in (True, False):
        result = cut(tmp_path, model, [device(opset=11), CPU], X | {"c": np.array(condition)})
        assert versions(result, "npu") == {(11, 10)}


def test_ir_version_3_lists_weights_as_inputs(tmp_path):
    model = model_from("g (float[1,5,4,4] x) => (float[1,5,4,4] y) { y = Add(x, w) }", w=floats(4))
    result = cut(tmp_path, model, [device(opset=8, max_ir_version=3), CPU], X)
    assert [value.name for value in result.piece(result.on("npu")[0]).graph.input] == ["x", "w"]
