"""Graphs whose connections have broken other partitioners."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support.command import partita, partition
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, saved
from tests.support.onnx_oracle import run_bundle

X = {"x": floats(2, 3)}


def test_crossed_chains_and_a_constant_on_both_sides_make_no_cycle(tmp_path):
    model = model_from("""g (float[2,3] x) => (float[2,3] a2, float[2,3] b2, float[2,3] c3) {
        k = Constant <value = float[1] {2}> ()
        a1 = Relu(x)  a2 = Sin(a1)
        b1 = Sin(x)  b2 = Relu(b1)
        c1 = Add(x, k)  c2 = Sin(c1)  c3 = Add(c2, k) }""")
    result = cut(tmp_path, model, npu("Relu", "Add"), X)
    assert [device for device, _ in result.layout] == ["npu", "cpu", "npu"]
    assert "k" not in result.tensors("internal")


@pytest.mark.parametrize("by_pin", [False, True])
def test_moving_one_arm_of_a_diamond_makes_no_cycle(tmp_path, by_pin):
    model = model_from("""g (float[2,3] x) => (float[2,3] y) {
        s = Relu(x)  t = Neg(s)  [left] l = Abs(t)  r0 = Sin(t)  [right] r1 = Exp(r0)  r2 = Cos(r1)
        j = Add(l, r2)  y = Neg(j) }""")
    devices = npu("Relu", "Neg", "Abs", "Exp", "Add", **({} if by_pin else {"min_subgraph_size": 2}))
    result = cut(tmp_path, model, devices, X, *(["--pin", "right=cpu"] if by_pin else []))
    assert "Exp" in result.ops_on("cpu")
    assert [device for device, _ in result.layout] == ["npu", "cpu", "npu"]


def test_a_model_output_is_also_read_inside_its_subgraph_and_later(tmp_path):
    model = model_from("""g (float[2,3] x) => (float[2,3] a, float[2,3] b, float[2,3] c) {
        a = Relu(x)  b = Neg(a)  c = Sin(a) }""")
    first = cut(tmp_path, model, npu("Relu", "Neg"), X).subgraphs[0]
    assert sorted(zip(first["output_names"], first["output_indexes"], strict=True)) == [("a", -1), ("a", 0), ("b", -2)]


def test_what_nobody_reads_is_dropped_and_an_unused_input_keeps_its_index(tmp_path):
    model = model_from(
        """g (float[1] unused, float[2,3] x) => (float[2,2] y) {
        values, indexes = TopK(x, k)  y = Sin(values)  dead = Cos(x)  deader = Add(dead, unused) }""",
        k=[2],
    )
    result = cut(tmp_path, model, npu("TopK", "Cos"), X | {"unused": floats(1)})
    assert result.layout == [("npu", ["TopK"]), ("cpu", ["Sin"])]
    assert result.plan["inputs"] == ["unused", "x"]
    assert (result.subgraphs[0]["input_indexes"], result.subgraphs[0]["output_names"]) == ([-2], ["values"])


def test_a_tensor_with_several_readers_is_passed_once(tmp_path):
    model = model_from("""g (float[2,3] x) => (float[2,3] y) {
        a = Relu(x)  b = Mul(a, a)  c = Sin(a)  y = Sum(a, b, c) }""")
    assert cut(tmp_path, model, npu("Relu"), X).subgraphs[1]["input_names"] == ["a"]


def test_omitted_optional_inputs_and_outputs_are_not_tensors(tmp_path):
    model = model_from(
        """g (float[4,1,3] x) => (float[1,1,2] y) {
        c = Clip(x, "", top)  "", h = RNN <hidden_size = 2> (c, w, r, "", "")
        y = Clip(h, "", top) }""",
        top=np.float32(0.3),
        w=floats(1, 2, 3),
        r=floats(1, 2, 2),
    )
    result = cut(tmp_path, model, npu("Clip"), {"x": floats(4, 1, 3)})
    assert list(result.tensors("internal")) == ["c", "h"]


def test_indexes_follow_the_declaration(tmp_path):
    model = model_from("g (float[2] b, float[2] a) => (float[2] z, float[2] y) { y = Relu(a)  z = Sub(y, b) }")
    first, second = cut(tmp_path, model, npu("Relu"), {"a": floats(2), "b": floats(2, seed=1)}).subgraphs
    assert first["input_indexes"] == [-2]
    assert dict(zip(second["input_names"], second["input_indexes"], strict=True))["b"] == -1
    assert second["output_indexes"] == [-1]


@pytest.mark.parametrize("nodes", ["", "y = Relu(x)"])
def test_outputs_that_are_an_input_a_weight_or_a_constant(tmp_path, nodes):
    model = model_from(
        f"""g (float[2,3] x) => (float[2,3] x, float[2000] w, int64[2] k{", float[2,3] y" if nodes else ""}) {{
        k = Constant <value_ints = [4, 5]> ()  {nodes} }}""",
        w=floats(2000),
    )
    result = cut(tmp_path, model, npu("Relu"), X)
    assert partita("verify", result.bundle, "--model", result.model).status == 0


def test_a_model_with_no_nodes(tmp_path):
    cut(tmp_path, model_from("g (float[2,3] x) => (float[2,3] x) {}"), npu("Relu"), X)


def test_a_random_operator_is_computed_once_and_never_folded(tmp_path):
    model = model_from(
        """g (float[n] x) => (float[8] a, float[8] b, float[n] y) {
        r = RandomUniformLike(k)  a = Identity(r)  b = Abs(r)  y = Abs(x) }""",
        k=floats(8),
    )
    result = cut(tmp_path, model, npu("Identity"), None, "--shape", "x=2")
    assert (result.ops_on("cpu") + result.ops_on("npu")).count("RandomUniformLike") == 1
    outputs = run_bundle(result.bundle, {"x": floats(2)})
    np.testing.assert_array_equal(outputs["a"], outputs["b"])


def test_empty_repeated_and_odd_names(tmp_path):
    names = ["", "", "same", "same", "same_1", "Relu_0", "../../up", "a: b/c", "層", "same"]
    tensors = ["x", *(f"../t {index}:層" for index in range(len(names)))]
    nodes = [
        helper.make_node(("Relu", "Sin")[i % 2], [tensors[i]], [tensors[i + 1]], name) for i, name in enumerate(names)
    ]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 3])] for name in (tensors[0], tensors[-1])]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ends), ir_version=10, opset_imports=[helper.make_opsetid("", 18)]
    )
    # onnxruntime refuses the whole model for its repeated names.
    want = functools.reduce(lambda value, _: np.sin(value.clip(0)), range(5), X["x"])
    result = cut(tmp_path, model, npu("Relu"), X, want={tensors[-1]: want})
    assert [name for subgraph in result.subgraphs for name in subgraph["nodes"]] == [
        *("Relu_0_1", "Sin_1", "same", "same_2", "same_1", "Relu_0", "../../up", "a: b/c", "層", "same_3")
    ]
    assert {path.name for path in result.bundle.glob("*.onnx")} == {f"subgraph_{n:03}.onnx" for n in range(10)}


def test_nodes_out_of_order_are_sorted(tmp_path):
    model = model_from("g (float[2,3] x) => (float[2,3] y) { y = Add(b, a)  b = Sin(a)  a = Relu(x) }")
    assert cut(tmp_path, model, npu("Relu"), X).layout == [("npu", ["Relu"]), ("cpu", ["Sin", "Add"])]


@pytest.mark.parametrize("ir_version", [3, 8])
def test_a_weight_that_is_also_an_input_is_not_required(tmp_path, ir_version):
    text = "g (float[3] w, float[2,3] x) => (float[2,3] y) { a = Add(x, w)  b = Sin(a)  y = Mul(b, w) }"
    result = cut(tmp_path, model_from(text, opset=8, ir_version=ir_version, w=floats(3)), npu("Sin"), X)
    assert (result.plan["inputs"], result.plan["frozen_inputs"]) == (["x"], ["w"])
    assert [result.piece(s).ir_version for s in result.subgraphs] == [
        max(ir_version, 4),
        ir_version,
        max(ir_version, 4),
    ]


@pytest.mark.parametrize("as_node", [False, True])
def test_sparse_weights_stay_sparse(tmp_path, as_node):
    model = model_from("g (float[2,3] x) => (float[2,3] y) { a = Add(x, w)  b = Sin(a)  y = Mul(b, w) }")
    values = onnx.numpy_helper.from_array(floats(2), "w")
    sparse = helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array([1, 5])), [2, 3])
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    result = cut(tmp_path, model, npu("Sin"), X)
    for subgraph in result.on("cpu"):
        graph = result.piece(subgraph).graph
        assert (graph.node[0].attribute[0].sparse_tensor if as_node else graph.sparse_initializer[0]) == sparse


@pytest.mark.parametrize("order", [1, -1])
def test_several_fallback_rules_all_apply(tmp_path, order):
    model = model_from("g (float[2,3] x) => (float[2,3] y) { a = Relu(x)  b = Relu(a)  c = Sin(b)  y = Relu(c) }")
    (tmp_path / "rules.txt").write_text("\n".join(["Relu:x", "Sin", "Relu::y"][::order]))
    devices = [{"name": "npu", "ops": "*"}, CPU]
    result = cut(tmp_path, model, devices, X, "--partition-config", tmp_path / "rules.txt")
    assert result.layout == [("cpu", ["Relu"]), ("npu", ["Relu"]), ("cpu", ["Sin", "Relu"])]


def test_models_alike_but_for_shapes_or_weights_get_different_ids(tmp_path):
    def plan_id(rows, seed):
        model = model_from(
            f"g (float[{rows},2000] x) => (float[{rows},2000] y) {{ y = Add(x, w) }}", w=floats(2000, seed=seed)
        )
        return partition(saved(model, tmp_path), [CPU], tmp_path / "bundle")["id"]

    assert plan_id(1, 0) == plan_id(1, 0)
    assert len({plan_id(1, 0), plan_id(2, 0), plan_id(1, 1)}) == 3


@pytest.mark.slow
def test_a_chain_of_100_000_nodes(tmp_path):
    count = 100_000
    lines = (f"t{i + 1} = {'Abs' if i % 25_000 == 7 else 'Neg'}(t{i})" for i in range(count))
    model = model_from(f"g (float[2] t0) => (float[2] t{count}) {{ {' '.join(lines)} }}")
    plan = partition(saved(model, tmp_path), npu("Neg"), tmp_path / "bundle")
    assert [len(subgraph["nodes"]) for subgraph in plan["subgraphs"]] == [7, *[1, 24_999] * 3, 1, 24_992]


@pytest.mark.slow
def test_a_long_residual_chain_with_scattered_unsupported_nodes(tmp_path):
    blocks = (f"b{i} = {'Sin' if i % 97 == 0 else 'Tanh'}(t{i})  t{i + 1} = Sub(t{i}, b{i})" for i in range(1000))
    model = model_from(f"g (float[2] t0) => (float[2] t1000) {{ {' '.join(blocks)} }}")
    assert len(cut(tmp_path, model, npu("Tanh", "Sub"), {"t0": floats(2)}).on("npu")) == 11
