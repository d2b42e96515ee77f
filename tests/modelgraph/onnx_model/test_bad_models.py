"""Files and settings that can't be used get a message that names the cause."""

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import printer

from partita.basics.errors import PartitaError
from partita.basics.progress import no_progress
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from partita.modelgraph.onnx_model.shapes.scope import FunctionBodies
from tests.support.command import partition
from tests.support.onnx_models import floats, model_from, npu, read_options, refusal, saved
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole

GOOD = model_from(
    """g (float[batch,2000] x, float[batch,2000] z, int64 rate) => (float[batch,2000] y) {
    a = Add(x, w)  b = Relu(a)  y = Add(b, z) }""",
    w=floats(2000),
)
DEEP_TEXT = b"<ir_version: 8> g (" + b"seq(" * 5000 + b"float" + b")" * 5000 + b" x) => () {}"


def written(folder, data):
    (folder / "model").write_bytes(data)
    return folder / "model"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (GOOD.SerializeToString()[:5000], "truncated"),
        (GOOD.SerializeToString()[:20], "truncated"),
        (GOOD.SerializeToString()[:-6], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(100), "zip archive"),
        (b"\x1c\0\0\0TFL3" + bytes(100), "TensorFlow Lite"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"hello", "not an ONNX model"),
        (bytes(range(256)) * 40, "not an ONNX model"),
        (b'<ir_version: 8, opset_import: ["" : 18]>\ng (float[2] x) => (float[2] y) {\n y = Relu(x }', "line: 3"),
        (DEEP_TEXT, "levels deep"),
        (GOOD.SerializeToString().replace(b"Relu", b"Re\xff\xfe"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_whole_model(tmp_path, data, cause):
    assert cause in refusal(tmp_path, written(tmp_path, data))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("[one] a = Add(x, y)  [two] y = Relu(a)", 'cycle: "two" -> "one" -> "two"'),
        ("y = Add(x, missing)", '"missing" is read by node'),
        ("a = Relu(x)", '"y" is a model output'),
        ("y = Relu(x)  y = Neg(x)", "two writers"),
        ("x = Constant <value_float = 1.0> ()  y = Neg(x)", "two writers"),
        (
            "y = If <then_branch = t () => (float r) { r = Neg(lost) }, else_branch = e () => (float x) {}> (x)",
            '"lost"',
        ),
    ],
)
def test_a_graph_that_cannot_run(tmp_path, nodes, cause):
    assert cause in refusal(tmp_path, model_from(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_a_function_that_calls_itself(tmp_path):
    model = model_from(
        """g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (p) => (q) { q = local.F(p) }""",
        domains=["local"],
    )
    assert "calls itself" in refusal(tmp_path, model)


def test_graphs_nested_too_deep(tmp_path):
    model = model_from("g (bool x) => (bool y) {}")
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If", input=["x"], output=["y"]).attribute.add(name="then_branch", type=5).g
    graph.name = "innermost"
    assert "deep" in refusal(tmp_path, model)


def test_a_weight_whose_data_is_short(tmp_path):
    model = model_from("g (float[2000] x) => (float[2000] y) { y = Add(x, w) }", w=floats(1999))
    model.graph.initializer[0].dims[0] = 2000
    assert "7,996 bytes" in refusal(tmp_path, model)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shape", "X=1x2000"], 'Did you mean "x"'),
        (["--shape", "x=2000"], "rank 2, not 1"),
        (["--shape", "x=1x7"], "axis 1 is fixed at 2000"),
        (["--shape", "x=3x2000", "--dim", "batch=2"], "axis 0 is fixed at 2"),
        (["--shape", "x=3x2000", "--shape", "z=2x2000"], 'node "Add_2" (Add) gets 3x2000, 2x2000'),
        (["--dim", "bach=1"], 'Did you mean "batch"'),
        (["--value", "rate=0.5"], "int64"),
        (["--value", 'rate="fast"'], "int64"),
        (["--value", "rate=[1,2]"], "rank 0, not 1"),
        (["--tensor-type", "aa=float32"], 'Did you mean "a"'),
        (["--tensor-type", "a=flaot32"], 'Did you mean "float32"'),
        (["--tensor-type", "a=int8"], "is float32"),
    ],
)
def test_a_wrong_setting(tmp_path, flags, cause):
    assert cause in refusal(tmp_path, GOOD, *flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", [printer.to_text, text_format.MessageToString])
def test_text_forms_as_people_save_them(tmp_path, form, encoding):
    model = model_from("g (float[2] x) => (float[2] y) { a = Add(x, w)  y = Relu(a) }", w=floats(2).round() / 2)
    text = "# A comment, with a ( bracket.\n" + form(model)
    partition(written(tmp_path, text.replace("\n", " \r\n").encode(encoding)), npu("Relu"), tmp_path / "bundle")
    feed = {"x": floats(2)}
    assert_same(run_bundle(tmp_path / "bundle", feed), run_whole(model, feed))


def test_a_node_without_its_operand_is_written(tmp_path):
    model = read_onnx(saved(model_from("g (float[2] x) => (int64[1] y) { y = Shape() }"), tmp_path), read_options())
    graph = model.graph
    piece = Piece("piece.onnx", tuple(node.name for node in graph.nodes), (), graph.outputs, Target())
    assert list(write_pieces([(model, [piece])], tmp_path, no_progress).sha256) == ["piece.onnx"]


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_a_crash(tmp_path, changes):
    data = bytearray(VARIED)
    for position, byte in changes:
        data[position % len(data)] = byte
    try:
        model = read_onnx(written(tmp_path, data), read_options(dim={"n": 2}, targets=(Target(13),)))
        graph = model.graph
        piece = Piece("piece.onnx", tuple(node.name for node in graph.nodes), graph.inputs, graph.outputs, Target())
        assert list(write_pieces([(model, [piece])], tmp_path, no_progress).sha256) == ["piece.onnx"]
    except PartitaError as error:
        assert error.exit_status == 2  # noqa: PT017


VARIED = model_from(
    """g (float[n,1,4,4] x, bool c) => (float[] y) {
    q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  p = MaxPool <kernel_shape = [2, 2], ceil_mode = 1> (d)
    pq = QuantizeLinear(p, s)  pd = DequantizeLinear(pq, s)  v = Conv <pads = [1, 1, 1, 1]> (pd, w)
    z = Shape(v)  k = Constant <value_ints = [0]> ()  b = Gather <axis = 0> (z, k)  t = Concat <axis = 0> (b, rest)
    r = Reshape(v, t)  m = ReduceMean(r, k)
    e, f = Scan <num_scan_inputs = 1, scan_input_axes = [0], body = b (float[] i, float[] j) => (float[] o, float[] u) {
        o = Add(i, j)  u = Neg(j) }> (m, r)
    y = If <then_branch = t () => (float[] o) { o = Softmax <axis = 1> (f) }, else_branch = e () => (float[] o) {
        o = Einsum <equation = "ij->ji"> (e) }> (c) }""",
    s=floats(),
    w=floats(1, 1, 1, 1),
    rest=[-1],
).SerializeToString()


_BRANCHES = "<then_branch = t () => (p) {{ p = {0}(x) }}, else_branch = e () => (q) {{ q = {0}(x) }}>"
_USED_TWICE = "t () => (p) { p = If(x) <then_branch: graph = @b, else_branch: graph = @b> }"


@pytest.mark.parametrize(
    "body",
    [
        lambda callee: f"a = {callee}(x)  y = {callee}(a)",
        lambda callee: f"y = If(x) {_BRANCHES.format(callee)}",
        lambda callee: f"y = {callee} <b = {_USED_TWICE}> (x)",
    ],
    ids=["calls", "branches", "graphs as attributes"],
)
def test_functions_that_expand_past_the_node_limit_are_refused_unexpanded(tmp_path, monkeypatch, body):
    header = '<domain: "f", opset_import: ["" : 18, "f" : 1]>'
    functions = [f"{header} F{n} <b> (x) => (y) {{ {body(f'f.F{n + 1}')} }}" for n in range(30)]
    last = f"{header} F30 <b> (x) => (y) {{ y = If(x) <then_branch: graph = @b, else_branch: graph = @b> }}"
    main = "g (bool x) => (bool y) { y = f.F0 <b = t () => (p) { p = Not(x) }> (x) }"
    model = model_from("\n".join([main, *functions, last]), domains=["f"])
    monkeypatch.delattr(FunctionBodies, "bind")
    assert "over 1,000,000 nodes" in refusal(tmp_path, model)
