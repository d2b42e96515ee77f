"""What is computed from weights alone is a weight."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model.files.weight_store import WeightStore
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.bundles import contents
from tests.support.command import partita, write_json
from tests.support.cut_weights import weights_at_cuts
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, refusal, saved

X = {"x": floats(2, 64)}
LITERAL = {"op": "MatMul", "constant_inputs": [1]}
INT8 = {"op": "MatMul", "dtypes": ["int8"], "constant_inputs": [1]}
SCALES = {"s": np.float32(0.05), "z": np.int8(3)}


def integers(*shape):
    return np.random.default_rng(0).integers(-100, 100, shape, np.int8)


def split(*arguments, **keywords):
    result = cut(*arguments, **keywords)
    assert not weights_at_cuts(result.bundle)
    return result


def stored(result, device):
    """The type and shape of each matrix in the device's pieces."""
    tensors = [tensor for subgraph in result.on(device) for tensor in result.piece(subgraph).graph.initializer]
    return sorted((onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name, *t.dims) for t in tensors if len(t.dims) > 1)


def product(nodes, **weights):
    return model_from(f"g (float[2,64] x) => (float[2,?] y) {{ {nodes}  m = MatMul(x, w)  y = Tanh(m) }}", **weights)


def dequantized():
    return product("[dq] w = DequantizeLinear(q, s)", q=integers(64, 64), s=SCALES["s"])


@pytest.mark.parametrize("flags", [[], ["--shape", "x=1x8x9x9"]])
@pytest.mark.parametrize("others", [[], ["Mul", "Div", "ReduceL2"]])
def test_weight_normalization_gives_a_constant_input(tmp_path, flags, others):
    model = model_from(
        """g (float[N,8,9,9] x) => (float[N,96,7,7] y) {
        n = ReduceL2(v, axes)  u = Div(v, n)  w = Mul(u, gain)  y = Conv(x, w) }""",
        v=floats(96, 8, 3, 3),
        axes=[1, 2, 3],
        gain=floats(96, 1, 1, 1),
    )
    result = split(
        tmp_path, model, npu({"op": "Conv", "constant_inputs": [1]}, *others), {"x": floats(1, 8, 9, 9)}, *flags
    )
    assert result.layout == [("npu", ["Conv"])]
    assert stored(result, "npu") == [("float32", 96, 8, 3, 3)]
    assert not [warning for warning in result.plan["warnings"] if "computed" in warning]


@pytest.mark.parametrize(
    ("ops", "want", "shape"),
    [(["MatMul"], ["MatMul"], (16, 500)), (["MatMul", "Transpose"], ["Transpose", "MatMul"], (500, 16))],
)
def test_a_tied_table_is_a_weight_of_its_readers_piece(tmp_path, ops, want, shape):
    model = model_from(
        "g (int64[3] ids) => (float[3,500] y) { e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }",
        table=floats(500, 16),
    )
    result = split(tmp_path, model, npu(*ops), {"ids": np.array([1, 499, 7])})
    assert result.layout == [("cpu", ["Gather"]), ("npu", want)]
    assert stored(result, "npu") == [("float32", *shape)]


@pytest.mark.parametrize(
    ("nodes", "q", "scales"),
    [
        ("d = DequantizeLinear(q, k)  w = Transpose(d)", (32, 64), ()),
        ("d = DequantizeLinear <axis = 0> (q, k)  w = Transpose(d)", (32, 64), (32,)),
        (
            "d = DequantizeLinear <axis = 0> (q, k)  f = Flatten(d)  w = Transpose <perm = [1, 0]> (f)",
            (32, 8, 8),
            (32,),
        ),
        ("d = DequantizeLinear(q, k)  w, rest = Split <axis = 1, num_outputs = 2> (d)", (64, 64), ()),
        ("p = QuantizeLinear(v, k, z)  d = DequantizeLinear(p, k, z)  w = Transpose(d)", (), ()),
        ("d = DequantizeLinear(q, k)  w = Identity(d)", (64, 32), ()),
        ("d = DequantizeLinear(q, k)  c = Cast <to = 1> (d)  w = Transpose(c)", (32, 64), ()),
        ("deep = DequantizeLinear(z, k)  w = DequantizeLinear(q, deep)", (64, 32), ()),
        ("deep = DequantizeLinear(many, k)  w = DequantizeLinear(q, deep)", (64, 32), ()),
    ],
)
def test_a_rearranged_or_rescaled_weight_is_part_of_a_quantized_unit(tmp_path, nodes, q, scales):
    model = model_from(
        f"""g (int8[2,64] x) => (int8[2,32] y) {{
        {nodes}  a = DequantizeLinear(x, s, z)  m = MatMul(a, w)  y = QuantizeLinear(m, s, z) }}""",
        q=integers(*q),
        k=np.array(abs(floats(*scales)) / 1000),
        v=floats(32, 64) / 30,
        many=abs(integers(32)) // 20,
        **SCALES,
    )
    result = split(tmp_path, model, npu(INT8), {"x": integers(2, 64)})
    assert result.layout == [("npu", ["DequantizeLinear", "DequantizeLinear", "MatMul", "QuantizeLinear"])]
    assert stored(result, "npu") == [("int8", 64, 32)]


def test_scales_that_a_reshape_mixes_stay_before_it(tmp_path):
    model = product(
        "d = DequantizeLinear(q, k)  w = Reshape(d, to)", q=integers(8, 32, 8), k=abs(floats(32)), to=[64, 32]
    )
    assert split(tmp_path, model, [CPU], X).ops_on("cpu")[:2] == ["DequantizeLinear", "Reshape"]


def test_a_dequantize_stays_with_its_reader_in_a_pipeline(tmp_path):
    layers = " ".join(f"w{n} = DequantizeLinear(q{n}, s)  x{n + 1} = MatMul(x{n}, w{n})" for n in range(4))
    weights = {f"q{n}": integers(64, 64) + n for n in range(4)}
    model = model_from(f"g (float[2,64] x0) => (float[2,64] x4) {{ {layers} }}", s=np.float32(0.002), **weights)
    devices = npu("MatMul", "DequantizeLinear", count=2)
    result = split(tmp_path, model, devices, {"x0": X["x"]}, "--partitioner", "cost-based", "--objective", "throughput")
    assert {"npu:0", "npu:1"} <= {subgraph["device"] for subgraph in result.subgraphs}
    assert all(each["ops"].count("MatMul") == each["ops"].count("DequantizeLinear") for each in result.subgraphs)


@pytest.mark.parametrize(
    ("ops", "limit", "kept"),
    [
        (["MatMul", "DequantizeLinear"], 5000, "int8"),
        (["MatMul"], 5000, None),
        (["MatMul"], 20000, "float32"),
        ([LITERAL, "DequantizeLinear"], 5000, None),
        ([LITERAL, "DequantizeLinear"], None, "float32"),
        (["MatMul", "DequantizeLinear"], None, "int8"),
    ],
)
def test_memory_counts_a_weight_as_it_is_stored(tmp_path, ops, limit, kept):
    result = split(tmp_path, dequantized(), npu(*ops, max_weight_bytes=limit), X)
    assert stored(result, "npu") == ([(kept, 64, 64)] if kept else [])
    sizes = {"int8": [4100, 0], "float32": [16384, 0], None: [0, 4100]}[kept]
    assert [instance["weight_bytes"] for instance in result.plan["instances"]] == sizes
    assert any("npu stores 1 computed weight" in warning for warning in result.plan["warnings"]) == (kept == "float32")


@pytest.mark.parametrize(
    ("nodes", "columns"),
    [
        ("i = NonZero(row)  j = Squeeze(i)  w = Gather <axis = 1> (v, j)", 50),
        ("i = NonZero(row)  k = Size(i)  n = Mod(k, twenty)  r = Range(two, n, two)  w = Gather <axis = 1> (v, r)", 4),
        ("parts = SplitToSequence <axis = 1> (v)  w = ConcatFromSequence <axis = 1> (parts)", 100),
        (
            """w = Loop(two, , v) <body = b (int64 i, bool c, float[?,?] a) => (bool d, float[?,?] e) {
            d = Identity(c)  e = Concat <axis = 1> (a, v) }>""",
            300,
        ),
    ],
)
@pytest.mark.parametrize("spare", [0, -1])
def test_a_weight_whose_size_depends_on_values_counts_at_its_real_size(tmp_path, nodes, columns, spare):
    model = product(nodes, v=floats(64, 100), row=np.arange(100, dtype=np.float32) % 2, two=2, twenty=20)
    result = split(tmp_path, model, npu(LITERAL, static_shapes_only=True, max_weight_bytes=256 * columns + spare), X)
    assert stored(result, "npu") == ([] if spare else [("float32", 64, columns)])


def test_what_a_copy_makes_counts_against_all_memory(tmp_path):
    assert not split(tmp_path, dequantized(), npu("MatMul", "DequantizeLinear", max_memory_bytes=15000), X).on("npu")


def test_a_pin_keeps_copies_off_a_device(tmp_path):
    result = split(tmp_path, dequantized(), npu("MatMul", "DequantizeLinear"), X, "--pin", "DequantizeLinear=cpu")
    assert result.ops_on("npu") == ["MatMul"]
    assert not [warning for warning in result.plan["warnings"] if "matches no node" in warning]


def test_one_piece_has_a_weight_both_in_a_unit_and_as_floats(tmp_path):
    model = model_from(
        """g (int8[2,64] x, float[2,64] f) => (int8[2,64] y, float[2,64] g) { w = DequantizeLinear(q, s)
        a = DequantizeLinear(x, s, z)  m = MatMul(a, w)  y = QuantizeLinear(m, s, z)  g = MatMul(f, w) }""",
        q=integers(64, 64),
        **SCALES,
    )
    result = split(tmp_path, model, npu(LITERAL), {"x": integers(2, 64), "f": X["x"]})
    assert stored(result, "npu") == [("float32", 64, 64), ("int8", 64, 64)]


@pytest.mark.parametrize(
    "nodes",
    [
        "w = RandomNormal <shape = [64, 4]> ()",
        "w = RandomUniformLike(v)",
        "w = Dropout(v, half, yes)",
        """w = If(yes) <then_branch = a () => (float[64,4] r) { r = RandomNormalLike(v) },
                        else_branch = b () => (float[64,4] e) { e = Neg(v) }>""",
    ],
)
def test_a_random_tensor_is_made_once_on_each_run(tmp_path, nodes):
    model = product(nodes, v=floats(64, 4), half=np.float32(0.5), yes=True)
    result = cut(tmp_path, model, npu("MatMul"), None)
    assert "w" in result.tensors("internal")


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes",
    [
        "parts = SplitToSequence <axis = 1> (v, four)  w = SequenceAt(parts, one)",
        "h = Cast <to = 16> (v)  t = Identity(h)  w = Cast <to = 1> (t)",
        "w = com.microsoft.Gelu(v)",
        "w = CastLike(v, x)",
        "d = Cast <to = 11> (v)  w = CastLike(d, x)",
        "i = NonZero(row)  j = Squeeze(i)  w = Gather <axis = 1> (v, j)",
        'w = Resize <mode = "cubic"> (v, , scales)',
        """w = Loop(four, , v) <body = b (int64 i, bool c, float[64,32] a) => (bool d, float[64,32] e) {
            d = Identity(c)  e = Add(a, v) }>""",
    ],
)
def test_any_operator_can_compute_a_weight(tmp_path, nodes):
    model = product(nodes, v=floats(64, 32), four=4, one=1, row=np.arange(8) % 2, scales=np.array([1, 3], np.float32))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert split(tmp_path, model, npu(LITERAL), X).layout == [("npu", ["MatMul"]), ("cpu", ["Tanh"])]


@pytest.mark.parametrize("to", [onnx.TensorProto.BFLOAT16, onnx.TensorProto.INT4, onnx.TensorProto.STRING])
def test_a_computed_weight_may_have_a_type_that_numpy_lacks(tmp_path, to):
    model = model_from(
        f"g (float[5001] x) => (float[5001] y) {{ n = Cast <to = {to}> (v)  w = Cast <to = 1> (n)  y = Add(x, w) }}",
        opset=21,
        v=np.arange(5001, dtype=np.float32) % 7,
    )
    devices = npu("Add", {"op": "Cast", "attributes": {"to": [1]}})
    assert split(tmp_path, model, devices, {"x": floats(5001)}).layout == [("npu", ["Cast", "Add"])]


def test_a_sequence_that_an_input_changes_is_no_weight(tmp_path):
    model = model_from(
        """g (float[2] x) => (float[4] y, float[2] first) { s = SequenceConstruct(v)  first = SequenceAt(s, zero)
        t = SequenceInsert(s, x)  y = ConcatFromSequence <axis = 0> (t) }""",
        v=floats(2),
        zero=0,
    )
    assert cut(tmp_path, model, npu("SequenceInsert"), {"x": floats(2, seed=1)}).on("npu")


def test_a_computed_weight_can_be_an_output(tmp_path):
    model = model_from(
        "g (float[64,32] x) => (float[64,32] y, float[64,32] w) { w = Neg(v)  y = Add(x, w) }", v=floats(64, 32)
    )
    assert split(tmp_path, model, npu("Add"), {"x": floats(64, 32)}).layout == [("npu", ["Add"]), ("cpu", ["Neg"])]


def test_pieces_share_a_computed_weight_and_are_the_same_each_time(tmp_path):
    model = model_from(
        "g (float[2,64] x) => (float[2,64] y) { w = Neg(v)  m = MatMul(x, w)  t = Tanh(m)  y = MatMul(t, w) }",
        v=floats(64, 64),
    )
    first = contents(split(tmp_path, model, npu("MatMul"), X).bundle)
    assert [name for name in first if "subgraph" not in name and "json" not in name] == ["shared_000.data"]
    assert contents(split(tmp_path, model, npu("MatMul"), X).bundle) == first


def test_planning_computes_and_reads_none(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(WeightStore, "array", lambda self, tensor: read.append(tensor))
    monkeypatch.setattr("partita.modelgraph.onnx_model.weights.weight_values.loaded", read.append)
    graph = read_onnx(saved(product("w = Neg(v)", v=floats(64, 64)), tmp_path), ReadOptions()).graph
    assert graph.tensors["w"].constant
    assert not read


def test_a_weight_that_cant_be_computed_is_an_error_that_names_its_node(tmp_path):
    model = product("[pick] w = Gather <axis = 1> (v, at)", v=floats(64, 64), at=[64])
    assert 'Node "pick" (Gather) makes the weight "w"' in refusal(tmp_path, model, devices=npu("MatMul"))


def test_a_weight_that_the_disk_cant_hold_is_not_computed(tmp_path):
    model = model_from(
        "g (float x) => (float[?,?] y) { w = Expand(v, to)  y = Add(x, w) }", v=floats(1), to=[2**21] * 2
    )
    assert "Free some space" in refusal(tmp_path, model, devices=npu("Add"))


@pytest.mark.slow
def test_explain_diff_report_and_gates_know_copies(tmp_path):
    (tmp_path / "other").mkdir()
    copied = split(tmp_path, dequantized(), npu("MatMul", "DequantizeLinear"), X)
    other = split(
        tmp_path / "other", dequantized(), npu("Tanh"), X, "--require-device", "npu", "--allow-fallback", "MatMul"
    )
    assert copied.subgraphs[0]["weight_nodes"] == ["dq"]
    [node] = partita("explain", copied.bundle, "dq", "--json").json()["nodes"]
    assert node["removed"] == "computed from weights"
    assert partita("diff", copied.bundle, other.bundle, "--json").json()["moved"]
    assert partita("report", copied.bundle, "--out", tmp_path / "report.html").status == 0


def test_a_cost_table_from_when_it_was_no_weight_still_prices_its_reader(tmp_path):
    entry = {"op": "MatMul", "inputs": ["float32[2x64]", "float32[64x64]"], "outputs": ["float32[2x64]"], "ms": 7}
    table = write_json(tmp_path / "costs.json", {"format_version": 1, "kinds": [{"kind": "npu", "nodes": [entry]}]})
    assert split(tmp_path, dequantized(), npu("MatMul"), X, "--costs", table).plan["priced_by"]["npu"]["costs"] == 1


OPS = ["Add", "Mul", "MatMul", "Transpose", "Neg", "Tanh", "DequantizeLinear"]


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data())
def test_no_weight_crosses_a_cut_of_a_random_graph(tmp_path_factory, data):
    names, nodes = ["x", "v", "d"], ["d = DequantizeLinear <axis = 0> (q, k)"]
    for number in range(data.draw(st.integers(2, 10))):
        op = data.draw(st.sampled_from(OPS[:-1]))
        operands = [data.draw(st.sampled_from(names)) for _ in range(2 if op in OPS[:3] else 1)]
        nodes.append(f"t{number} = {op}({', '.join(operands)})")
        names.append(f"t{number}")
    text = f"g (float[32,32] x) => (float[32,32] y) {{ {' '.join(nodes)}  y = Sum({', '.join(names)}) }}"
    model = model_from(text, v=floats(32, 32) / 9, q=integers(32, 32), k=abs(floats(32)) / 900)
    rules = [{"op": op, "constant_inputs": [1]} if data.draw(st.booleans()) else op for op in OPS]
    own = [rule for rule in rules if data.draw(st.booleans())]
    limit = data.draw(st.sampled_from([None, 2000, 9000]))
    devices = npu(*own, "Abs", max_weight_bytes=limit, opset=data.draw(st.sampled_from([None, 13])))
    result = split(tmp_path_factory.mktemp("cut"), model, devices, {"x": floats(32, 32, seed=1) / 9})
    assert set(result.ops_on("npu")) <= {rule if isinstance(rule, str) else rule["op"] for rule in own}
    for graph in (result.piece(subgraph).graph for subgraph in result.on("npu")):
        literal = [node.input[1] for node in graph.node if node.input[1:] and node.op_type not in own]
        assert {tensor.name for tensor in graph.initializer}.issuperset(literal)
