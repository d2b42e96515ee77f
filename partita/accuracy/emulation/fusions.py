"""Finds the nodes that a device's compiler fuses into one kernel, inside which no tensor is narrowed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from partita.modelgraph.onnx_model import ir

# A layer norm as exporters write it before opset 17, from the subtraction of the mean on. The Sub also feeds the Div.
# QNN fuses neither an RMS norm, nor a layer norm that squares by Mul.
_VARIANCE = ("Pow", "ReduceMean", "Add", "Sqrt", "Div")


class Fusion(NamedTuple):
    """Nodes that are fused if one device has them all. Only the last one's results leave them."""

    nodes: tuple[ir.Node, ...]
    wide: frozenset[str]
    """The tensors between the nodes, and the constants that the kernel takes at full precision."""


def find_fusions(graph: ir.Graph, is_constant: Callable[[str], bool]) -> Iterator[Fusion]:
    """Yield the layer norms, and the convolutions with a batch norm. It takes linear time."""
    readers: dict[str, list[ir.Node]] = {}
    for node in graph.nodes:
        for name in node.reads:
            readers.setdefault(name, []).append(node)
    leaving = frozenset(graph.outputs)

    def after(node: ir.Node) -> list[ir.Node]:
        return readers.get(node.outputs[0], []) if node.outputs and node.outputs[0] not in leaving else []

    for node in graph.nodes:
        nodes = _layer_norm(node, after) or _with_batch_norm(node, after, is_constant)
        if nodes:
            between = [each.outputs[0] for each in nodes[:-1]]
            constants = [name for each in nodes[1:] for name in each.reads if is_constant(name)]
            yield Fusion(nodes, frozenset(between + constants))


def _layer_norm(mean: ir.Node, after: Callable[[ir.Node], list[ir.Node]]) -> tuple[ir.Node, ...]:
    if mean.op != "ReduceMean" or [node.op for node in after(mean)] != ["Sub"]:
        return ()
    (centred,) = after(mean)
    if centred.inputs != (mean.inputs[0], mean.outputs[0]) or len(after(centred)) != 2:
        return ()
    square, division = after(centred)
    chain = [square]
    while len(chain) < len(_VARIANCE) and len(after(chain[-1])) == 1:
        chain += after(chain[-1])
    is_whole = tuple(node.op for node in chain) == _VARIANCE and chain[-1] is division
    return (mean, centred, *chain) if is_whole else ()


def _with_batch_norm(
    node: ir.Node, after: Callable[[ir.Node], list[ir.Node]], is_constant: Callable[[str], bool]
) -> tuple[ir.Node, ...]:
    if node.op != "Conv" or [each.op for each in after(node)] != ["BatchNormalization"]:
        return ()
    (norm,) = after(node)
    return (node, norm) if all(map(is_constant, filter(None, (*node.inputs[1:], *norm.inputs[1:])))) else ()
