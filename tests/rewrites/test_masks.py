"""Indexing by a boolean mask becomes Where, but only where each row is computed by itself."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from tests.support.onnx_models import CPU, floats, model_from
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole

STATIC = [{"name": "npu", "ops": "*", "static_shapes_only": True}, CPU]
CONSTANTS = {
    **{name: np.array(value) for name, value in {"zero": 0, "one": 1, "first": [0], "last": [-1]}.items()},
    "far": np.array([-(2**40)]),
    "column": np.array([-1, 1]),
    "shift": np.array([1, 0, -1, 0]),
    "sideways": np.array([0, 1, 0, -1]),
    "w": floats(4, 4),
    "bias": floats(4),
    "half": np.float32(0.5),
}
# Each makes `{b}`, of the shape [rows, 4], from `{a}`, of the same.
ROW_WISE = {
    "activation": "{b} = Tanh({a})",
    "dense": "{b}m = MatMul({a}, w) {b} = Add({b}m, bias)",
    "softmax": "{b} = Softmax({a})",
    "running sum": "{b} = CumSum({a}, one)",
    "centre": "{b}m = ReduceMean({a}, last) {b} = Sub({a}, {b}m)",
    "pad": "{b} = Pad({a}, sideways)",
    "pick": "{b}i = ArgMax <axis = 1> ({a}) {b}p = GatherElements <axis = 1> ({a}, {b}i) {b} = Mul({a}, {b}p)",
    "fill": "{b}s = Shape({a}) {b}e = Expand(half, {b}s) {b} = Max({a}, {b}e)",
    "set a column": """{b}s = Shape({a}) {b}n = Gather({b}s, zero) {b}r = Range(zero, {b}n, one)
        {b}c = Reshape({b}r, column) {b}t = Shape({b}c) {b}k = Expand(one, {b}t) {b}i = Concat <axis = -1> ({b}c, {b}k)
        {b}u = Gather <axis = 1> ({a}, zero) {b} = ScatterND({a}, {b}i, {b}u)""",
}
MIXING = {
    "softmax over rows": "b = Softmax <axis = 0> (a)",
    "running sum over rows": "b = CumSum(a, zero)",
    "mean of rows": "m = ReduceMean(a, first) b = Sub(a, m)",
    "reversed": "b = Slice(a, last, far, first, last)",
    "shifted": "b = Pad(a, shift)",
    "count": "s = Shape(a) n = Gather(s, zero) f = Cast <to = 1> (n) b = Div(a, f)",
    "row number": """s = Shape(a) n = Gather(s, zero) r = Range(zero, n, one) c = Reshape(r, column)
        f = Cast <to = 1> (c) b = Add(a, f)""",
    "coordinates": "f = Cast <to = 1> (indices) m = ReduceSum(f, last) b = Add(a, m)",
    "all rows write to one": """s = Shape(indices) i = Expand(zero, s) u = Gather <axis = 1> (a, zero)
        b = ScatterND <reduction = "add"> (a, i, u)""",
    "rows of each other": "t = Transpose(a) m = MatMul(a, t) b = MatMul(m, a)",
}


def masked(body, result="b", batch="2"):
    text = f"""net (bool[{batch},3] mask, float[{batch},3,4] x, float[{batch},3,4] old) => (float[{batch},3,4] y) {{
        found = NonZero(mask) indices = Transpose(found) a = GatherND(x, indices) {body}
        y = ScatterND(old, indices, {result}) }}"""
    return model_from(text, **CONSTANTS)


def planned(model, folder, masks, x=None):
    plan = partita.partition(model, STATIC, rewrite=True, out=folder / "bundle")
    for mask in masks:
        feed = {"mask": np.reshape(mask, (2, 3)).astype(bool), "old": floats(2, 3, 4, seed=1)}
        feed["x"] = floats(2, 3, 4) if x is None else x
        assert_same(run_bundle(folder / "bundle", feed), run_whole(model, feed))
    return plan


@pytest.mark.slow
@pytest.mark.parametrize("name", ROW_WISE)
def test_work_on_each_row_moves_to_the_npu(tmp_path, name):
    plan = planned(masked(ROW_WISE[name].format(a="a", b="b")), tmp_path, [[0, 1, 1, 0, 0, 1], [1] * 6])
    assert [rewrite.rule for rewrite in plan.rewrites] == ["mask-by-where"]
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXING)
def test_work_that_mixes_rows_stays_without_a_trial_run(tmp_path, name):
    plan = planned(masked(MIXING[name]), tmp_path, [[0, 1, 1, 0, 0, 1]])
    assert not [rewrite for rewrite in plan.rewrites if "mask" in rewrite.rule]
    assert "masked rows" in plan.skipped_rewrites[0].reason


def test_the_form_that_pytorch_exports(tmp_path):
    text = """net (bool[2,3] mask, float[2,3,4] x, float[2,3,4] old) => (float[2,3] y) {
        p = ReduceMax <keepdims = 0> (x, last) q = ReduceMin <keepdims = 0> (old, last)
        n0 = NonZero(mask) i0 = Transpose <perm = [1, 0]> (n0) a = GatherND(p, i0)
        n1 = NonZero(mask) i1 = Transpose <perm = [1, 0]> (n1) b = GatherND(q, i1) c = Mul(a, b)
        shape = Constant <value = int64[2] {2, 3}> () wide = Expand(mask, shape)
        n2 = NonZero(wide) i2 = Transpose <perm = [1, 0]> (n2) flat = Reshape(c, last)
        s = Shape(i2) count = Gather(s, zero) end = Unsqueeze(count, first) u = Slice(flat, first, end, first)
        y = ScatterND(q, i2, u) }"""
    plan = planned(model_from(text, **CONSTANTS), tmp_path, [[0, 1, 1, 0, 0, 1], [0] * 6])
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]


def test_rows_that_are_left_out_may_hold_anything(tmp_path):
    x = np.ones((2, 3, 4), np.float32)
    x[0, 0], x[1, 1] = 1000, np.nan
    model = masked("i = Cast <to = 7> (a) g = GatherElements <axis = 1> (a, i) h = Gather(bias, i) b = Add(g, h)")
    assert planned(model, tmp_path, [[0, 1, 1, 1, 0, 1], [0] * 6], x).rewrites


def test_an_open_size_is_given_as_the_reason():
    plan = partita.partition(masked("b = Tanh(a)", batch="n"), STATIC, rewrite=True)
    assert "need fixed shapes" in plan.skipped_rewrites[0].reason


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.sampled_from(list(ROW_WISE.values())), min_size=2, max_size=4), st.integers(1, 63))
def test_chains_of_such_work_keep_their_result(tmp_path_factory, steps, bits):
    names = ["a", *(f"t{index}" for index in range(len(steps)))]
    body = " ".join(step.format(a=names[index], b=names[index + 1]) for index, step in enumerate(steps))
    mask = [bits >> place & 1 for place in range(6)]
    assert planned(masked(body, names[-1]), tmp_path_factory.mktemp("masks"), [mask]).rewrites
