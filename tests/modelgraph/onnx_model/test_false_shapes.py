"""Shapes that the model declares, or ONNX infers, and that onnxruntime's results don't have."""

import numpy as np
import pytest

import partita
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.bundles import bundle_of
from tests.support.onnx_models import cut, floats, model_from, npu, read_options, saved
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole


@pytest.mark.parametrize(
    "squeeze",
    [
        "s = Squeeze(x)",
        """n = Shape <end = 1> (x)  c = Equal(n, one)
        s = If <then_branch = t () => (float[3] r) { r = Squeeze(x, zero) },
                else_branch = e () => (float[n,3] r) { r = Identity(x) }> (c)""",
    ],
)
def test_a_traced_rank_is_not_believed_where_it_depends_on_the_input(tmp_path, squeeze):
    text = f"""g (float[n,3] x) => (float[?] y) <float[3] s, float[3] a> {{
        {squeeze}  a = Relu(s)  y = Reshape(a, flat) }}"""
    result = cut(tmp_path, model_from(text, flat=[-1], zero=[0], one=[1]), npu("Relu"), {"x": floats(1, 3)})
    assert sorted(result.plan["unknown_ranks"]) == ["a", "s"]
    feed = {"x": floats(2, 3)}
    assert_same(run_bundle(result.bundle, feed), run_whole(result.model, feed))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("MaxPool <kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1> (a)", [1, 2, 3]),
        ('MaxPool <kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER"> (a)', [1, 2, 4]),
        ('ConvTranspose <strides = [3], auto_pad = "SAME_LOWER", output_padding = [1]> (a, w)', [1, 2, 15]),
        ("Squeeze(a, none)", [2, 5]),
    ],
)
def test_the_plan_has_onnxruntimes_shape_and_the_pieces_pass_the_checker(tmp_path, node, shape):
    text = f"g (float[1,2,n] x) => (float[?] y) {{ a = Relu(x)  b = {node}  c = Neg(b)  y = Reshape(c, flat) }}"
    model = model_from(text, w=floats(2, 2, 3), none=np.zeros(0, np.int64), flat=[-1])
    devices = npu("MaxPool", "ConvTranspose", "Squeeze", "Neg", "Reshape")
    result = cut(tmp_path, model, devices, {"x": floats(1, 2, 5)}, "--dim", "n=5")
    assert list(read_onnx(result.model, read_options(dim={"n": 5})).graph.tensors["b"].shape) == shape


@pytest.mark.parametrize("nodes", ["b = Squeeze(x, none)", "a = Reshape(x, sizes) b = PRelu(x, a)"])
def test_a_rank_is_onnxruntimes_where_onnx_claims_the_first_operands(tmp_path, nodes):
    text = f"g (float[1,3] x, int64[0] none, int64[n] sizes) => (y) {{ {nodes} c = Neg(b) y = Abs(c) }}"
    feed = {"x": floats(1, 3), "none": np.zeros(0, np.int64), "sizes": np.array([1, 1, 3])}
    model = model_from(text, 14)
    assert_same(dict(partita.run(bundle_of(tmp_path, model, npu("Neg")), feed)), run_whole(model, feed))


def test_a_static_device_gets_no_node_whose_true_shape_fails_the_checker(tmp_path):
    model = model_from(
        """g (float[1,2,5] x) => (float[1,2,?] y) {
        a = MaxPool <kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1> (x)  y = Neg(a) }"""
    )
    result = cut(tmp_path, model, npu("MaxPool", "Neg", static_shapes_only=True), {"x": floats(1, 2, 5)})
    assert result.layout == [("cpu", ["MaxPool"]), ("npu", ["Neg"])]


def test_a_transposed_convolution_to_less_than_its_input(tmp_path):
    text = "g (float[1,2,9] x) => (y) { y = ConvTranspose <strides = [2], output_shape = [8]> (x, w) }"
    model = model_from(text, w=floats(2, 3, 2))
    want = run_whole(model, {"x": floats(1, 2, 9)})["y"].shape
    assert read_onnx(saved(model, tmp_path), ReadOptions()).graph.tensors["y"].shape == want
