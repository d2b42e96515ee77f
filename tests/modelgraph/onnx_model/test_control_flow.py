"""Bodies that capture tensors, model-local functions, and Ifs that a fixed value decides."""

import numpy as np
import pytest

from tests.support.command import partita
from tests.support.onnx_models import cut, floats, model_from, npu

X = {"x": floats(2, 3)}
NESTED = """g (float[2,3] x, bool c) => (float[2,3] y) {
    a = Relu(x)
    looped = Loop <body = b (int64 i, bool go, float[2,3] carried) => (bool again, float[2,3] next) {
        again = Identity(go)
        next = If <
            then_branch = t () => (float[2,3] r) { m = Mul(a, w)  r = Add(m, carried) },
            else_branch = e () => (float[2,3] r) { r = Sin(carried) }> (c)
    }> (trips, "", x)
    y = Relu(looped) }"""
SCAN = """Scan <num_scan_inputs = 1, body = b (float[] state, float[] row) => (float[] next, float[] seen) {
    next = Add(state, row)  seen = Identity(next) }> (start, a)"""


@pytest.mark.parametrize("condition", [True, False])
def test_captures_at_any_depth_are_edges_and_weights(tmp_path, condition):
    model = model_from(NESTED, w=floats(2, 3), trips=3)
    result = cut(tmp_path, model, npu("Relu"), X | {"c": np.array(condition)})
    assert sorted(result.subgraphs[1]["input_names"]) == ["a", "c", "x"]
    assert [{t.name for t in result.piece(s).graph.initializer} for s in result.subgraphs] == [
        set(),
        {"w", "trips"},
        set(),
    ]


@pytest.mark.parametrize(("extra", "device"), [([], "cpu"), (["Sin"], "npu")])
def test_a_device_gets_a_loop_only_with_its_whole_body(tmp_path, extra, device):
    model = model_from(NESTED, w=floats(2, 3), trips=3)
    result = cut(
        tmp_path, model, npu("Relu", "Loop", "If", "Identity", "Mul", "Add", *extra), X | {"c": np.array(True)}
    )
    assert "Loop" in result.ops_on(device)


@pytest.mark.parametrize(
    "nodes",
    [
        f"last, y = {SCAN}",
        f"""y = If <then_branch = t () => (float[2,3] r) {{ last, r = {SCAN} }},
                    else_branch = e () => (float[2,3] r) {{ r = Neg(a) }}> (c)""",
    ],
)
def test_a_scan_right_after_a_cut(tmp_path, nodes):
    text = f"""g (float[2,3] x, bool c) => (float[2,3] y) {{
        a = Relu(x)  start = ReduceMax <keepdims = 0> (a, axes) {nodes} }}"""
    result = cut(tmp_path, model_from(text, axes=[0]), npu("Relu", "ReduceMax"), X | {"c": np.array(True)})
    assert {name: t["shape"] for name, t in result.tensors("internal").items()} == {"a": [2, 3], "start": [3]}


def test_a_tensor_that_grows_in_a_loop_has_no_fixed_length(tmp_path):
    model = model_from("""g (float[2,3] x, int64 trips) => (float[?,3] y) {
        grown = Loop <body = b (int64 i, bool go, float[?,3] rows) => (bool again, float[?,3] more) {
            again = Identity(go)  more = Concat <axis = 0> (rows, x) }> (trips, "", x)
        y = Relu(grown) }""")
    result = cut(tmp_path, model, npu("Relu"), X | {"trips": np.array(3)})
    assert result.tensors("internal")["grown"]["shape"] == [None, 3]


def test_functions_are_carried_into_the_pieces_that_call_them(tmp_path):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    model = model_from(
        f"""g (float[2,3] x) => (float[3,2] y) {{ a = local.Outer <slope = 0.3> (x)  b = Relu(a)  y = local.Other(b) }}
        {header} Inner <alpha> (p) => (q) {{ q = LeakyRelu <alpha: float = @alpha> (p) }}
        {header} Outer <slope> (p) => (q) {{ r = local.Inner <alpha: float = @slope> (p)  q = Transpose(r) }}
        {header} Other (p) => (q) {{ q = Sin(p) }}""",
        domains=["local"],
    )
    result = cut(tmp_path, model, npu("local:Outer", "local:Other"), X)
    assert [[f.name for f in result.piece(s).functions] for s in result.subgraphs] == [
        ["Inner", "Outer"],
        [],
        ["Other"],
    ]
    assert result.tensors("internal")["a"]["shape"] == [3, 2]


WHOLE_NETWORK_IN_AN_IF = """g (float[n,40] x, int64 sr) => (float[n,40] y, float[n,40] copy, float[1] k) {
    is_wide = Equal(sr, wide)
    [choose] y, copy, k = If <
        then_branch = t () => (float[n,40] out, float[n,40] same, float[1] two) {
            two = Constant <value = float[1] {2}> ()
            [project] h = MatMul(x, w)  e = Erf(h)  same = Identity(e)
            out = If <then_branch = tt () => (float[n,40] r) { r = Mul(e, two) },
                      else_branch = te () => (float[n,40] r) { r = Neg(e) }> (is_wide) },
        else_branch = e () => (float[n,40] out, float[n,40] same, float[1] two) <float[1] two = {3}> {
            [project] h = MatMul(x, v)  out = Sin(h)  same = Relu(h) }> (is_wide) }"""


@pytest.mark.parametrize(("rate", "offloaded"), [(16000, {"MatMul", "Mul"}), (8000, {"MatMul"})])
def test_a_model_inside_one_if_is_offloaded_once_a_value_decides_it(tmp_path, rate, offloaded):
    model = model_from(WHOLE_NETWORK_IN_AN_IF, wide=16000, w=floats(40, 40), v=floats(40, 40, seed=1))
    feed, devices = {"x": floats(2, 40), "sr": np.array(rate)}, npu("MatMul", "Mul")
    assert not cut(tmp_path, model, devices, feed).on("npu")
    result = cut(tmp_path, model, devices, feed, "--value", f"sr={rate}")
    assert set(result.ops_on("npu")) == offloaded
    assert "If" not in result.ops_on("cpu")
    assert result.on("npu")[0]["nodes"] == ["project"]
    assert (result.plan["inputs"], result.plan["fixed_values"]) == (["x", "sr"], {"sr": rate})
    assert partita("verify", result.bundle, "--model", result.model).status == 0


def test_inlining_keeps_apart_the_names_that_two_ifs_share(tmp_path):
    branch = "b () => (float[2,3] r) {{ [inner] t = {}  r = Neg(t) }}".format
    model = model_from(f"""g (float[2,3] x, bool c) => (float[2,3] y) {{
        a = If <then_branch = {branch("Sin(x)")}, else_branch = {branch("Abs(x)")}> (c)
        y = If <then_branch = {branch("Exp(a)")}, else_branch = {branch("Abs(a)")}> (c) }}""")
    result = cut(tmp_path, model, npu("Neg"), X | {"c": np.array(True)}, "--value", "c=true")
    assert [subgraph["nodes"] for subgraph in result.on("cpu")] == [["inner"], ["inner_1"]]


def test_a_branch_that_cannot_take_the_fixed_shape_does_not_keep_its_piece_from_loading(tmp_path):
    model = model_from(
        """g (float[2,n] x, bool c) => (float[2,?] y) {
        a = Relu(x)
        y = If <then_branch = t () => (float[2,?] r) { r = MatMul(a, narrow) },
                else_branch = e () => (float[2,?] r) { r = MatMul(x, wide) }> (c) }""",
        narrow=floats(3, 4),
        wide=floats(5, 4),
    )
    result = cut(tmp_path, model, npu("Relu"), X | {"c": np.array(True)}, "--shape", "x=2x3")
    assert result.tensors("input")["x"]["shape"] == [2, 3]


def test_a_static_device_gets_the_shapes_inside_bodies_declared_too(tmp_path):
    model = model_from(NESTED, w=floats(2, 3), trips=3)
    result = cut(tmp_path, model, [{"name": "npu", "ops": "*", "static_shapes_only": True}], X | {"c": np.array(True)})
    loop = result.piece(result.on("npu")[0]).graph.node[1].attribute[0].g
    (product,) = loop.node[1].attribute[0].g.value_info
    assert (product.name, [dim.dim_value for dim in product.type.tensor_type.shape.dim]) == ("m", [2, 3])


def test_nested_functions_with_dynamic_sizes(tmp_path):
    model = model_from(
        """g (float[n,3] x) => (float[n,3] y) { a = Relu(x)  y = local.Outer(a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]> Outer (p) => (q) { q = local.Inner(p) }
        <domain: "local", opset_import: ["" : 18]> Inner (p) => (q) { q = Sin(p) }""",
        domains=["local"],
    )
    assert cut(tmp_path, model, npu("Relu"), X).ops_on("cpu") == ["local:Outer"]


@pytest.mark.parametrize(
    "inner",
    [
        """If <then_branch = t () => (float[2,3] u) { y = Cos(x)  u = Sub(y, r) },
               else_branch = e () => (float[2,3] u) { u = Abs(x) }> (d)""",
        """Loop <body = b (int64 i, bool go, float[2,3] y) => (bool again, float[2,3] u) {
            again = Identity(go)  u = Sub(y, r) }> (trips, "", x)""",
    ],
)
def test_inlining_gives_no_result_the_name_of_a_tensor_in_a_deeper_body(tmp_path, inner):
    model = model_from(
        f"""g (float[2,3] x, bool c, bool d) => (float[2,3] y, float[2,3] z) {{
        y, z = If <then_branch = t () => (float[2,3] r, float[2,3] s) {{ r = Sin(x)  s = {inner} }},
                   else_branch = e () => (float[2,3] r, float[2,3] s) {{ r = Abs(x)  s = Neg(x) }}> (c) }}""",
        trips=2,
    )
    cut(tmp_path, model, npu("Sin"), X | {"c": np.array(True), "d": np.array(True)}, "--value", "c=true")


def test_a_cut_may_put_a_tensor_before_a_body_that_has_its_name_too(tmp_path):
    model = model_from(
        """g (float[2,3] x, bool c) => (float[2,3] z) {
        y = If <then_branch = t () => (float[2,3] r) { a = Relu(x)  r = Neg(a) },
                else_branch = e () => (float[2,3] r) { r = Abs(x) }> (c)
        a = Sin(x)  z = Add(a, y) }"""
    )
    assert cut(tmp_path, model, npu("Sin"), X | {"c": np.array(True)}).on("cpu")[0]["input_names"].count("a") == 1


def test_a_branch_that_only_passes_a_tensor_on_forces_no_cut(tmp_path):
    model = model_from(
        """g (float[2,3] x, bool c) => (float[2,3] y) {
        a = Relu(x)
        b = If <then_branch = t () => (float[2,3] r) { r = Identity(a) },
                else_branch = e () => (float[2,3] r) { r = Neg(a) }> (c)
        y = Sin(b) }"""
    )
    result = cut(tmp_path, model, npu("Relu", "Sin"), X | {"c": np.array(True)}, "--value", "c=true")
    assert result.layout == [("npu", ["Relu", "Sin"])]
