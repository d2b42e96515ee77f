"""Small models on which a bundle once gave another result than the whole model, with no error."""

import numpy as np
import pytest

from tests.support.onnx_models import CPU, cut, floats, model_from, npu, refusal
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole


def old_npu(opset):
    return {"name": "npu", "ops": "*", "opset": opset}


@pytest.mark.parametrize(
    ("node", "size"),
    [
        ('Einsum <equation = "bj,bj->b"> (a, b)', 3),
        ('Einsum <equation = "...j,...j"> (a, b)', 3),
        ("PRelu(a, b)", 12),
    ],
)
@pytest.mark.parametrize("flags", [("--shape", "b=3x4"), ("--dim", "n=1")])
def test_a_size_that_onnx_infers_wrongly_is_not_folded(tmp_path, node, size, flags):
    model = model_from(f"g (float[n,4] a, float[m,4] b) => (int64 y) {{ t = {node}  s = Size(t)  y = Abs(s) }}")
    feed = {"a": floats(1, 4), "b": floats(3, 4)}
    cut(tmp_path, model, npu("Einsum", "PRelu"), feed, "--dim", "n=1", *flags, want={"y": np.array(size)})


def test_an_operator_without_a_tested_rule_is_run_for_its_sizes(tmp_path):
    text = "g (float[n,1,2,2] x) => (int64[4] y) { t = MaxUnpool <kernel_shape = [2, 2]> (x, i)  y = Shape(t) }"
    model, feed = model_from(text, i=np.zeros((1, 1, 2, 2), np.int64)), {"x": floats(1, 1, 2, 2)}
    assert cut(tmp_path, model, [CPU], feed, "--dim", "n=1").ops_on("cpu") == []


def test_a_traced_size_after_an_operator_of_onnxruntimes_is_not_folded(tmp_path):
    text = """g (float[n] x, int32 axis) => (int64[2] y) <float[1,3] t> {
        t = com.microsoft.ExpandDims(x, axis)  y = Shape(t) }"""
    feed = {"x": floats(5), "axis": np.array(0, np.int32)}
    cut(
        tmp_path, model_from(text, domains=["com.microsoft"]), [CPU], feed, "--dim", "n=5", want={"y": np.array([1, 5])}
    )


@pytest.mark.parametrize(
    ("inputs", "node", "feed"),
    [
        ("float[n,3,8] a", "o, t = SimplifiedLayerNormalization <axis = 1> (a, gain)", {"a": floats(2, 3, 8)}),
        (
            "uint8[2,p] a, uint8[n,m] b",
            "t = com.microsoft.QLinearConcat <axis = 1> (s, z, a, s, z, b, s, z)",
            {"a": np.ones((2, 0), np.uint8), "b": np.ones((3, 4), np.uint8)},
        ),
    ],
)
def test_a_size_that_onnxruntime_infers_wrongly_is_not_folded(tmp_path, inputs, node, feed):
    axis = "start = 2" if len(feed) == 1 else "end = 1"
    text = f"g ({inputs}, float[k] unused) => (int64[1] y) {{ {node}  y = Shape <{axis}> (t) }}"
    model = model_from(text, domains=["com.microsoft"], gain=floats(3, 8), s=np.float32(1), z=np.uint8(0))
    cut(tmp_path, model, [CPU], feed | {"unused": floats(1)}, "--dim", "k=1")


@pytest.mark.parametrize("op", ["Squeeze", "Unsqueeze"])
def test_a_negative_axis_that_onnx_skips_in_an_old_opset(tmp_path, op):
    model = model_from(f"g (float[n,1] x) => (y) {{ t = {op} <axes = [-1]> (x)  y = Shape(t) }}", opset=10)
    cut(tmp_path, model, npu(op), {"x": floats(3, 1)}, "--dim", "n=3")


def test_a_computed_zero_in_a_reshape_copies_the_operands_size(tmp_path):
    text = """g (float[2,3] x, float[n,3] like, float[k] unused) => (int64[2] y) {
        s = Shape(like)  r = Reshape(x, s)  t = Shape(r)  y = Sub(t, s) }"""
    feed = {"x": floats(2, 3), "like": floats(0, 3), "unused": floats(1)}
    cut(tmp_path, model_from(text), npu("Reshape"), feed, "--dim", "k=1", want={"y": np.array([2, 0])})


def test_an_empty_operand_does_not_size_a_concat(tmp_path):
    text = """g (float[2,p] past, float[b,s] new, float[k] unused) => (int64 y) {
        t = Concat <axis = 1> (past, new)  shape = Shape(t)  y = Gather(shape, zero) }"""
    feed = {"past": floats(2, 0), "new": floats(3, 4), "unused": floats(1)}
    cut(tmp_path, model_from(text, zero=0), npu("Concat"), feed, "--dim", "k=1", want={"y": np.array(3)})


def test_folding_does_not_show_onnx_a_node_that_it_would_refuse(tmp_path):
    text = """g (float[n,2,1] x, float k) => (y) {
        either = If <then_branch = t () => (float[?,?] r) { r = Neg(w) },
                     else_branch = e () => (float[?,?,?] r) { r = Neg(x) }> (yes)
        y = Einsum <equation = "...,...->..."> (either, k) }"""
    feed = {"x": floats(3, 2, 1), "k": np.array(2, np.float32)}
    cut(tmp_path, model_from(text, w=floats(3, 2), yes=True), npu("Einsum"), feed, "--dim", "n=3")


IDS_AND_MASK = "g (int64[batch,seq] ids, int64[batch,seq] mask)"
TWO_AND_SEVEN = {"ids": np.ones((1, 2), np.int64), "mask": np.ones((1, 7), np.int64)}


def test_two_inputs_that_share_a_name_need_not_share_its_size(tmp_path):
    text = f"""{IDS_AND_MASK} => (int64[1] y) {{
        a = Shape <start = 1> (mask)  b = Shape <start = 1> (ids)  past = Sub(a, b)  y = Abs(past) }}"""
    cut(tmp_path, model_from(text), npu("Abs"), TWO_AND_SEVEN, "--dim", "batch=1", want={"y": np.array([5])})


def test_a_piece_gives_one_name_to_one_size(tmp_path):
    text = f"""{IDS_AND_MASK} => (y, z) {{
        a = Neg(ids)  b = Neg(mask)  c = Abs(a)  d = Abs(b)  y = ReduceSum(c)  z = ReduceSum(d) }}"""
    result = cut(tmp_path, model_from(text), npu("Abs"), TWO_AND_SEVEN)
    inputs = result.piece(result.on("npu")[0]).graph.input
    assert [[dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in inputs] == [
        ["batch", "seq"],
        ["", ""],
    ]


def test_sizes_of_one_name_broadcast_to_a_size_of_that_name(tmp_path):
    model = model_from(f"{IDS_AND_MASK} => (y) {{ a = Add(ids, mask)  y = Abs(a) }}")
    result = cut(tmp_path, model, npu("Abs"), TWO_AND_SEVEN | {"ids": np.ones((1, 1), np.int64)})
    assert result.tensors("output")["y"]["shape"] == ["batch", "seq"]


@pytest.mark.parametrize(
    ("node", "sizes", "given", "wanted"),
    [
        ("Expand(r, s)", "batch,seq", (1, 1), (1, 7)),
        ("Reshape(r, s)", "n,n", (2, 3), (3, 2)),
        ("Slice(r, last, far, last, last)", "2,3", (2, 3), (2, 3)),
    ],
)
def test_a_node_whose_result_is_declared_like_its_operand_may_not_be_idle(tmp_path, node, sizes, given, wanted):
    text = f"g (float[{sizes}] a, float[{sizes}] m) => (y) {{ r = Neg(a)  s = Shape(m)  e = {node}  y = Neg(e) }}"
    model = model_from(text, last=[-1], far=[-9])
    cut(tmp_path, model, npu("Neg"), {"a": floats(*given), "m": floats(*wanted)}, "--rewrite")


def test_a_constant_is_computed_as_onnxruntime_computes_it(tmp_path):
    model = model_from("g (int32[n] x) => (int32[n] y) { s = ReduceSum(w)  y = Add(x, s) }", w=np.full(3, 2**30, "i4"))
    result = cut(tmp_path, model, npu("Add"), {"x": np.zeros(1, np.int32)}, "--shape", "x=1")
    assert result.layout == [("npu", ["Add"])]


def test_a_constant_division_that_would_end_the_process_is_left_alone(tmp_path):
    model = model_from("g (int64[n] x) => (y) { q = Div(a, b)  y = Add(x, q) }", a=[-(2**63)], b=[-1])
    assert "Div" in cut(tmp_path, model, [CPU], None, "--shape", "x=1").ops_on("cpu")


@pytest.mark.parametrize(
    ("text", "opsets", "feed", "reason"),
    [
        ("g (float[n] x) => (y, mask) { y, mask = Dropout(x) }", (13, 11), floats(4), "result would differ"),
        ("g (double[n] x) => (y) { y = Clip(x) }", (13, 11), floats(4).astype(float), "no kernel"),
        ("g (int64[n] x) => (y) { y = OneHot(x, depth, values) }", (11, 9), np.array([1, -1]), "negative index"),
        ("g (int64[n] x) => (y) { y = OneHot(x, depth, values) }", (9, 11), np.array([1, -1]), "negative index"),
    ],
)
def test_a_conversion_that_changes_a_node_falls_back(tmp_path, text, opsets, feed, reason):
    model = model_from(text, opset=opsets[0], depth=3, values=np.array([0, 1], np.float32))
    cut(tmp_path, model, [old_npu(opsets[1]), CPU], {"x": feed})
    (tmp_path / "alone").mkdir()
    assert reason in refusal(tmp_path / "alone", model, devices=[old_npu(opsets[1])], status=3)


@pytest.mark.parametrize("row", ["float[?,?]", "float[]"])
@pytest.mark.parametrize(("trips", "going"), [(0, True), (2, False)])
def test_a_loop_of_no_trips(tmp_path, row, trips, going):
    text = f"""g (float[n,3] x) => (int64[?] y) {{
        a = Neg(x)
        rows = Loop <body = b (int64 i, bool c) => (bool d, {row} r) {{ d = Identity(c)  r = Abs(a) }}> (trips, going)
        y = Shape(rows) }}"""
    model = model_from(text, trips=trips, going=going)
    cut(tmp_path, model, npu("Neg"), {"x": floats(2, 3)}, "--shape", "x=2x3")


@pytest.mark.parametrize(("opset", "devices"), [(10, npu("If", "Neg")), (13, [old_npu(10), CPU])])
def test_branches_of_two_shapes_before_opset_11(tmp_path, opset, devices):
    text = """g (float[n] a, float[m] b, bool c) => (float[?] y) {
        y = If <then_branch = t () => (float[?] r) { r = Neg(a) },
                else_branch = e () => (float[?] r) { r = Neg(b) }> (c) }"""
    feed = {"a": floats(2), "b": floats(3), "c": np.array(True)}
    cut(tmp_path, model_from(text, opset=opset), devices, feed, "--dim", "n=2", "--dim", "m=3")


@pytest.mark.parametrize("declared", ["n,2,3", "n,m,3", "n,m,k"])
@pytest.mark.parametrize("axis", [1, 2])
def test_the_flatten_rewrite_with_no_rows(tmp_path, declared, axis):
    text = f"g (float[{declared}] x) => (float[?,?] y) {{ a = Relu(x)  f = Flatten <axis = {axis}> (a)  y = Relu(f) }}"
    result = cut(tmp_path, model_from(text), npu("Relu", "Reshape"), {"x": floats(2, 2, 3)}, "--rewrite")
    feed = {"x": floats(0, 2, 3)}
    assert_same(run_bundle(result.bundle, feed), run_whole(result.model, feed))
    assert declared != "n,2,3" or not result.on("cpu")


@pytest.mark.parametrize(
    ("before", "inside"),
    [
        ("", "s = Shape(x)  r = ConstantOfShape(s)"),
        ("s = Shape(x)", "r = ConstantOfShape(s)"),
        ("s = Shape(x)  a = Reshape(x, s)", "r = Abs(a)"),
        ("a = Neg(x)  s = Shape(a)", "r = Expand(half, s)"),
    ],
)
@pytest.mark.parametrize("devices", [npu("Neg"), npu("Loop", "Identity", "Abs", "Expand", "ConstantOfShape")])
def test_a_loop_of_no_trips_gives_the_sizes_that_it_has_in_the_whole_model(tmp_path, before, inside, devices):
    text = f"""g (float[N,3] x, int64 trips) => (float[?,?,?] y) {{ {before}
        y = Loop <body = b (int64 i, bool c) => (bool d, float[?,?] r) {{
            d = Identity(c)  {inside} }}> (trips, "") }}"""
    model = model_from(text, half=np.float32(0.5))
    cut(tmp_path, model, devices, {"x": floats(2, 3), "trips": np.array(0)}, "--dim", "N=2")


def test_pieces_have_no_device_configuration_that_they_lack(tmp_path):
    text = """g (float[2] x, bool c) => (float[2] y) { a = Neg(x)
        y = If(c) <then_branch = t () => (float[2] p) { p = Abs(a) },
                   else_branch = e () => (float[2] q) { q = Sin(a) }> }"""
    model = model_from(text, ir_version=11)
    model.configuration.add(name="two", num_devices=2)
    for node in (*model.graph.node, model.graph.node[1].attribute[0].g.node[0]):
        node.device_configurations.add(configuration_id="two", pipeline_stage=1)
    result = cut(tmp_path, model, npu("Neg"), {"x": floats(2), "c": np.array(True)})
    assert ["configuration" in str(result.piece(each)) for each in result.subgraphs] == [False, False]
