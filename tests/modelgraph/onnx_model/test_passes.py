"""What every pass promises, and what a new pass can rely on."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from partita.basics.progress import no_progress
from partita.modelgraph.model import Piece, ReadOptions, Target
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model import loaded_model
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.passes.pipeline import READING_PASSES
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement, replace_nodes
from tests.support.onnx_models import floats, model_from, read_options, saved
from tests.support.onnx_oracle import assert_same, run_whole

# The passes have work here: an input to fix, a dead call, an If that a size decides, and a rearranged quantized weight.
BUSY = """g (float[n,3] x, float gain) => (float[n,4] y) {
    dead = local.Wave(x)
    rows = Shape <end = 1> (x)
    is_single = Equal(rows, one)
    picked = If <
        then_branch = t () => (float[?,3] r) <float[?,3] a> { a = Relu(x)  r = Neg(a) },
        else_branch = e () => (float[?,3] r) { a = Abs(x)  r = Sqrt(a) }> (is_single)
    d = DequantizeLinear(q, scale)
    w = Transpose(d)
    product = MatMul(picked, w)
    [last] y = Mul(product, gain) }
    <domain: "local", opset_import: ["" : 18]> Wave (a) => (b) { b = Sin(a) }"""
OPEN_HEADS = """g (float[1,1,24] qkv, float[1,1,4,head] k, float[1,1,4,head] v, int32[1] last, int32 total)
    => (float[1,1,8] y) {
    y, k2, v2 = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1> (qkv, "", "", k, v, last, total)
}"""
OPTIONS = read_options(dim={"n": 1}, value={"gain": 2.0}, tensor_type={"product": "float32"})


@pytest.fixture
def path(tmp_path):
    quantized = np.arange(12, dtype=np.int8).reshape(4, 3)
    return saved(model_from(BUSY, domains=["local"], one=[1], q=quantized, scale=np.float32(0.5)), tmp_path)


def contents(model):
    graph = model.graph
    nodes = [(node.name, node.proto.SerializeToString()) for node in graph.nodes]
    tables = (graph.constants, graph.declared, model.removed, model.input_infos, model.stated_infos)
    shapes = (list(model.shapes.infos), model.shapes.graph is graph) if model.input_infos else None
    inputs = {name: info.shape for name, info in model.input_infos.items()}
    return nodes, [list(table) for table in tables], shapes, inputs, model.proto.SerializeToString()


def written(model, folder):
    graph = model.graph
    inputs = tuple(name for name in graph.inputs if name not in graph.fixed_values)
    piece = Piece("piece.onnx", tuple(node.name for node in graph.nodes), inputs, graph.outputs, Target())
    write_pieces([(model, [piece])], folder, no_progress)
    return folder / "piece.onnx"


def test_each_pass_changes_a_copy_and_leaves_its_argument_alone(path, tmp_path_factory):
    idle = set(READING_PASSES)
    attention = saved(model_from(OPEN_HEADS, domains=["com.microsoft"]), tmp_path_factory.mktemp("attention"))
    for file, options in (
        (path, replace(OPTIONS, should_inline=lambda *call: True)),
        (path, read_options(start="picked", end="product")),
        (attention, read_options()),
    ):
        model = read_onnx(file, options).original
        for each in READING_PASSES:
            before = contents(model)
            result = each(model)
            assert contents(model) == before, each.__name__
            idle -= {each} if contents(result) != before else set()
            model = result
    assert not idle, "The models give these nothing to do"


def test_the_shapes_that_passes_keep_are_those_of_a_fresh_inference(path):
    model = read_onnx(path, OPTIONS).ir
    copy = model.with_nodes(model.graph.nodes, model.graph.constants, {})
    assert copy.shapes is not model.shapes
    for name, fresh in copy.shapes.infos.items():
        kept = model.shapes.infos[name]
        assert (kept.dtype, kept.shape, kept.constant) == (fresh.dtype, fresh.shape, fresh.constant), name
    assert copy.shapes.weight_nodes == model.shapes.weight_nodes
    assert {node.op for node in copy.shapes.weight_nodes} == {"Transpose", "DequantizeLinear"}


@pytest.mark.parametrize("position", range(READING_PASSES.index(fix_inputs) + 1, len(READING_PASSES) + 1))
def test_a_new_pass_has_shapes_wherever_it_is_listed_after_fix_inputs(path, tmp_path, monkeypatch, position):
    def reshape_the_output(model):
        sizes = model.shapes.infos["y"].static_shape
        nodes = [helper.make_node("Mul", ["product", "gain"], ["t"]), helper.make_node("Reshape", ["t", "s"], ["y"])]
        return replace_nodes(model, [Replacement(["last"], nodes, [helper.make_tensor("s", 7, [2], sizes)])])

    passes = (*READING_PASSES[:position], reshape_the_output, *READING_PASSES[position:])
    monkeypatch.setattr(loaded_model, "READING_PASSES", passes)
    model = read_onnx(path, OPTIONS)
    assert (model.graph.nodes[-1].op, model.graph.tensors["y"].shape) == ("Reshape", (1, 4))
    feed = {"x": floats(1, 3)}
    assert_same(run_whole(written(model, tmp_path), feed), run_whole(path, feed | {"gain": np.array(2, np.float32)}))


def test_a_variant_is_the_same_whatever_variant_came_before(path, tmp_path):
    alone = written(read_onnx(path, read_options(dim={"n": 2})), tmp_path).read_bytes()
    model = read_onnx(path, ReadOptions())
    model.with_dims({"n": 1})
    assert written(model.with_dims({"n": 2}), tmp_path).read_bytes() == alone
