"""onnxruntime runs these nodes only while ONNX's inference can't see an operand's value, so it must stay unseen."""

import numpy as np
import pytest

import partita
from tests.support.onnx_models import cut, floats, model_from, npu


@pytest.mark.parametrize("flags", [(), ("--shape", "x=2")])
def test_negative_indices_of_an_old_one_hot_are_not_made_a_weight(tmp_path, flags):
    text = "g (float[2] x, int64 depth) => (float[?, ?] y) { i = Neg(w)  y = OneHot(i, depth, x) }"
    model = model_from(text, opset=10, w=np.arange(5000, dtype=np.int64) % 3)
    cut(tmp_path, model, npu("OneHot"), {"x": floats(2), "depth": np.array(3)}, *flags)


def test_a_node_that_fails_inside_a_branch_is_not_blamed_on_the_shape(tmp_path):
    text = """g (float[n] x) => (float[?] y) {
        y = If(yes) <then_branch = t () => (float[?] top) { top, at = TopK(x, k) },
                     else_branch = e () => (float[?] same) { same = Identity(x) }> }"""
    model = model_from(text, yes=np.array(True), k=np.array([0]))
    partita.partition(model, npu("TopK"), shape={"x": [4]}, out=tmp_path / "bundle")
    assert partita.verify(tmp_path / "bundle", model).outputs["y"].passed
