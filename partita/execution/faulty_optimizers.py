"""Finds the optimizers of onnxruntime that would crash on a model, or change its results.

Neither shows as an error, so they must be left out beforehand. Each is left out only of the models that it could harm.
"""

from collections import ChainMap
from collections.abc import Mapping

from onnx import GraphProto, ModelProto, NodeProto

_MATMULS = ("MatMul", "FusedMatMul")
# onnxruntime may remove a node, or move a Transpose past it, but not if it is one of these.
_KEEP_TRANSPOSES_APART = (*_MATMULS, "Conv", "Gemm", "LSTM", "GRU", "RNN")


def faulty_optimizers(model: ModelProto) -> list[str]:
    """The names of the optimizers to leave out of this model, found in O(nodes + edges)."""
    return ["MatmulTransposeFusion"] if _breaks_transpose_fusion(model.graph, ChainMap()) else []


def _breaks_transpose_fusion(graph: GraphProto, outer_ranks: ChainMap[str, int]) -> bool:
    """Whether a MatMul has one of the two forms that the fusion with a Transpose gets wrong.

    With a vector on the right, the fused kernel gives wrong numbers. And where the Transpose moves the first axis, and
    the operands differ in rank, the fusion gives up half way if a Cast lies between, and the next optimizer crashes.
    onnxruntime adds such Casts to a float16 model by itself.
    """
    ranks = outer_ranks.new_child(_ranks(graph))
    has_transpose = any(node.op_type == "Transpose" for node in graph.node)
    first_axis_moved: set[str] = set()
    for node in graph.node:
        if any(each.HasField("g") and _breaks_transpose_fusion(each.g, ranks) for each in node.attribute):
            return True
        follows_one = not first_axis_moved.isdisjoint(node.input)
        if node.op_type in _MATMULS and len(node.input) == 2:
            left, right = (ranks.get(name) for name in node.input)
            if (has_transpose and right == 1) or (follows_one and (left != right or left is None)):
                return True
        if _moves_first_axis(node, ranks) or (follows_one and not _ends_transpose(node, ranks)):
            first_axis_moved.update(node.output)
    return False


def _moves_first_axis(node: NodeProto, ranks: Mapping[str, int]) -> bool:
    """Whether it is a Transpose of over two axes that moves the first. Without `perm`, it reverses the axes."""
    if node.op_type != "Transpose":
        return False
    perm = next((each.ints for each in node.attribute if each.name == "perm"), None)
    return ranks.get(node.input[0], 3) > 2 if perm is None else len(perm) > 2 and perm[0] != 0


def _ends_transpose(node: NodeProto, ranks: Mapping[str, int]) -> bool:
    """Whether a Transpose before the node can't end up right before one of its readers."""
    if node.op_type == "Reshape":
        before, after = ranks.get(node.input[0]), ranks.get(node.output[0])
        return before is not None and after is not None and before != after
    return node.op_type in _KEEP_TRANSPOSES_APART


def _ranks(graph: GraphProto) -> dict[str, int]:
    declared = (*graph.input, *graph.value_info, *graph.output)
    ranks = {
        each.name: len(each.type.tensor_type.shape.dim) for each in declared if each.type.tensor_type.HasField("shape")
    }
    return ranks | {weight.name: len(weight.dims) for weight in graph.initializer}
