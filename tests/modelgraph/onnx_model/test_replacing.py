"""Models derived from another by replacing nodes."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from partita.basics.progress import no_progress
from partita.modelgraph.model import Piece, ReadOptions, Target
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from tests.support.onnx_models import floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_whole


def derive(folder, source, *replacements):
    derived = read_onnx(saved(source, folder), ReadOptions()).replaced(replacements)
    graph = derived.graph
    piece = Piece("piece.onnx", tuple(node.name for node in graph.nodes), graph.inputs, graph.outputs, Target())
    write_pieces([(derived, [piece])], folder, no_progress)
    feed = {"x": floats(2, 3)}
    assert_same(run_whole(folder / "piece.onnx", feed), run_whole(source, feed))
    return graph


def test_new_nodes_name_their_origins_and_keep_local_names_apart(tmp_path):
    source = model_from("g (float[2,3] x) => (float[2,3] y) { [one] t = Neg(x)  [two] y = Neg(t) }")

    def times_minus_one(name, operand, result):
        nodes = [helper.make_node("Abs", [operand], ["unread"]), helper.make_node("Mul", [operand, "k"], [result])]
        return Replacement([name], nodes, [numpy_helper.from_array(np.float32(-1), "k")])

    graph = derive(tmp_path, source, times_minus_one("one", "x", "t"), times_minus_one("two", "t", "y"))
    assert [(node.name, node.origins, node.weights) for node in graph.nodes] == [
        ("one/Mul", ("one",), ("k",)),
        ("two/Mul", ("two",), ("k_1",)),
    ]
    assert not graph.removed_nodes


@pytest.mark.parametrize(("outputs", "ops"), [("y", ["Relu"]), ("y, a", ["Relu", "Identity"])])
def test_dropped_nodes_leave_the_outputs_their_names(tmp_path, outputs, ops):
    source = model_from(
        f"g (float[2,3] x) => ({outputs}) {{ a = Relu(x)  [one] b = Identity(a)  [two] y = Identity(b) }}"
    )
    graph = derive(tmp_path, source, Replacement(["one"], aliases={"b": "a"}), Replacement(["two"], aliases={"y": "b"}))
    assert [node.op for node in graph.nodes] == ops
    assert graph.removed_nodes["one"] == "rewritten"
