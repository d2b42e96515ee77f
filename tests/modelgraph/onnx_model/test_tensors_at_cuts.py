"""Every kind of tensor crosses a cut, with all that is known of it and nothing that isn't."""

import numpy as np
import pytest

from tests.support.command import partita
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, refusal
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole

X = {"x": floats(2, 3)}


def verify(result, *flags):
    return partita("verify", result.bundle, "--model", result.model, *flags)


def test_a_cut_after_a_reshape_of_unknown_rank(tmp_path):
    model = model_from("g (float[2,3] x, int64[n] s) => (float[] y) { r = Reshape(x, s)  y = Relu(r) }")
    result = cut(tmp_path, model, npu("Relu"), X | {"s": np.array([3, 1, 2])})
    assert result.plan["unknown_ranks"] == ["r"]
    assert run_bundle(result.bundle, X | {"s": np.array([6])})["y"].shape == (6,)


def test_a_cut_after_an_operator_of_onnxruntime(tmp_path):
    model = model_from(
        """g (float[n,3] x) => (float[n,4] y) {
        a = com.microsoft.Gelu(x)  b = Relu(a)  c = com.microsoft.FusedMatMul(b, w)  y = Relu(c) }""",
        domains=["com.microsoft"],
        w=floats(3, 4),
    )
    result = cut(tmp_path, model, npu("Relu"), X)
    assert [(t["dtype"], t["shape"]) for t in result.tensors("internal").values()] == [
        *(("float32", ["n", 3]), ("float32", ["n", 3]), ("float32", ["n", 4]))
    ]
    imports = [[opset.domain for opset in result.piece(subgraph).opset_import] for subgraph in result.subgraphs[:2]]
    assert imports == [["com.microsoft"], [""]]


@pytest.mark.parametrize(
    ("nodes", "output", "first", "kind", "dtype"),
    [
        ("t = SplitToSequence(x)  y = SequenceLength(t)", "int64", "SplitToSequence", "sequence", "float32"),
        ("t = Optional(x)  y = OptionalGetElement(t)", "float[2,3]", "Optional", "optional", "float32"),
        ("t = Cast <to = 8> (x)  y = Identity(t)", "string[2,3]", "Cast", "tensor", "string"),
        ("t = IsNaN(x)  y = Not(t)", "bool[2,3]", "IsNaN", "tensor", "bool"),
        ("t = Cast <to = 10> (x)  y = Transpose(t)", "float16[3,2]", "Cast", "tensor", "float16"),
        ("t = ReduceSum <keepdims = 0> (x)  y = Neg(t)", "float", "ReduceSum", "tensor", "float32"),
    ],
)
def test_each_kind_crosses_and_is_an_output(tmp_path, nodes, output, first, kind, dtype):
    model = model_from(f"g (float[2,3] x) => ({output} y) {{ {nodes} }}")
    model.graph.output.add(name="t")
    result = cut(tmp_path, model, npu(first), X)
    assert (result.tensors("internal")["t"]["kind"], result.tensors("internal")["t"]["dtype"]) == (kind, dtype)
    assert verify(result).status == 0


@pytest.mark.parametrize(
    ("nodes", "dtype", "size"),
    [
        ("[make] t = Cast <to = 16> (x)  y = Cast <to = 1> (t)", "bfloat16", 12),
        ("[make] t = Cast <to = 17> (x)  y = Cast <to = 1> (t)", "float8_e4m3fn", 6),
        ("[make] t = QuantizeLinear <output_dtype = 22> (x, s)  y = DequantizeLinear(t, s)", "int4", 3),
    ],
)
def test_types_that_numpy_lacks_cross(tmp_path, nodes, dtype, size):
    model = model_from(f"g (float[2,3] x) => (float[2,3] y) {{ {nodes} }}", opset=21, s=np.float32(0.25))
    result = cut(tmp_path, model, npu(nodes=["make"]), None)
    assert (result.tensors("internal")["t"]["dtype"], result.tensors("internal")["t"]["bytes"]) == (dtype, size)
    np.savez(tmp_path / "in.npz", **X)
    assert partita("run", result.bundle, "--inputs", tmp_path / "in.npz", "--out", tmp_path / "out.npz").status == 0
    assert_same(dict(np.load(tmp_path / "out.npz")), run_whole(result.model, X))


def test_verify_says_that_a_float16_cut_rounds_and_can_overflow(tmp_path):
    model = model_from("g (float16[2] x) => (float16[2] y) { square = Mul(x, x)  y = Sqrt(square) }")
    result = cut(tmp_path, model, npu("Mul"), None)
    np.savez(tmp_path / "small.npz", x=np.array([1.7, 3.3], np.float16))
    np.savez(tmp_path / "large.npz", x=np.array([1.7, 300], np.float16))
    small, large = (verify(result, "--inputs", tmp_path / f"{name}.npz") for name in ("small", "large"))
    assert (small.status, large.status) == (0, 1)
    assert all(word in (large.out + large.err) for word in ("float16", "overflow", "rtol", "Optimization level"))


@pytest.mark.parametrize("written", [{"dim_value": -1}, {"dim_param": "?"}, {"dim_param": "-1"}, {"dim_param": ""}, {}])
def test_anonymous_dimensions_are_dynamic_and_not_equal(tmp_path, written):
    model = model_from("""g (float[1,1] a, float[1,1] b) => (float[?,?] y) {
        p = Relu(a)  q = Relu(b)  r = Sin(p)  s = Sin(q)  t = Neg(r)  y = MatMul(t, s) }""")
    feed = {"a": floats(2, 3), "b": floats(3, 5)}
    want = {"y": -np.sin(feed["a"].clip(0)) @ np.sin(feed["b"].clip(0))}
    for value in model.graph.input:
        value.type.tensor_type.shape.ClearField("dim")
        value.type.tensor_type.shape.dim.add(**written)
        value.type.tensor_type.shape.dim.add(**written)
    result = cut(tmp_path, model, npu("Sin"), feed, want=want)
    assert all(tensor["shape"] == [None, None] for tensor in result.plan["tensors"])
    assert set(result.plan["assumptions"]["dimensions"]) == {"a[0]", "a[1]", "b[0]", "b[1]"}


def test_stale_declared_shapes_are_not_believed(tmp_path):
    model = model_from("""g (float[n,3] x) => (int64[2,?] y) <int64[2,4] found> {
        found = NonZero(x)  y = Neg(found) }""")
    assert cut(tmp_path, model, npu("Neg"), X).tensors("internal")["found"]["shape"] == [2, None]


def test_a_node_that_only_onnxruntime_takes_still_loads_after_a_cut(tmp_path):
    # ONNX's inference refuses a Range whose limit it knows to have rank 1.
    model = model_from(
        """g (float[n,3] x) => (int64[?] y) {
        s = Shape <end = 1> (x)  first = Abs(start)  last = Abs(end)  one = Slice(sizes, first, last)
        limit = Reshape(s, one)  same = Identity(limit)  y = Range(zero, same, step) }""",
        zero=0,
        step=1,
        start=[0],
        end=[1],
        sizes=[1, 1],
    )
    assert not cut(tmp_path, model, npu("Identity", "Range"), X).plan["warnings"]


CUSTOM = "g (float[2,3] x) => (float[2,3] y) %s { t = acme.Frob <level = 3> (x)  u = Neg(t)  y = Relu(u) }"


@pytest.mark.parametrize(("declared", "flags"), [("<float[2,3] t>", []), ("", ["--tensor-type", "t= Float32[2x3]"])])
def test_a_custom_operators_type_comes_from_value_info_or_a_flag(tmp_path, declared, flags):
    result = cut(tmp_path, model_from(CUSTOM % declared, domains=["acme"]), npu("acme:Frob", "Relu"), None, *flags)
    assert [(t["dtype"], t["shape"]) for t in result.tensors("internal").values()] == [("float32", [2, 3])] * 2
    assert result.piece(result.subgraphs[0]).graph.node[0].attribute[0].i == 3


def test_a_custom_operators_type_is_needed_only_at_a_cut(tmp_path):
    model = model_from(CUSTOM % "", domains=["acme"])
    assert '--tensor-type "t=float32' in refusal(tmp_path, model, devices=npu("acme:Frob"))
    assert len(cut(tmp_path, model, [CPU], None).subgraphs) == 1


def test_metadata_reaches_the_plan_and_the_pieces(tmp_path):
    model = model_from("g (float[2,3] x) => (float[2,3] y) { y = Relu(x) }")
    model.metadata_props.add(key="character", value="a\nb\n層")
    result = cut(tmp_path, model, npu("Relu"), X)
    assert result.plan["metadata"] == {"character": "a\nb\n層"}
    assert result.piece(result.subgraphs[0]).metadata_props == model.metadata_props
