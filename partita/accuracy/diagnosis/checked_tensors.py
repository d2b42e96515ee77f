"""Chooses the tensors of a piece at which the device's results are checked."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from partita.accuracy.diagnosis.edits import add_size_outputs
from partita.accuracy.diagnosis.piece import Piece, Values, run_on
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.random_operators import may_be_random
from partita.runtime.values import element_of, is_plain_tensor

# A diagnosis holds each checked element about four times. With fewer, more models need a second round.
MOST_ELEMENTS = 2**28
_CLAMPS = ("Relu", "Clip")


class PieceGraph:
    """A piece's nodes, and the tensors that can be checked without changing how a provider reads the graph.

    Weights and sizes can't, since a provider needs them as constants, and neither can the floats in a quantized unit.
    """

    def __init__(self, piece: Piece) -> None:
        graph = self.graph = ir.read_body(load(piece.file, follow_links=True)[0].graph)
        self.writers = {name: node for node in graph.nodes for name in node.outputs if name}
        drawn = [name for node in graph.nodes if may_be_random(node.proto) for name in node.outputs]
        varying = reached_from(graph, [*graph.inputs, *drawn])
        self._in_units = _inside_units(graph)
        self.checkable = [
            name for name in self.writers if name in graph.outputs or (name in varying and name not in self._in_units)
        ]
        """In running order."""

    def operator_of(self, tensor: str) -> ir.Node:
        """The node that computes the tensor. For a quantized unit, it is the operator."""
        node = self.writers[tensor]
        while node.op in (*QUANTIZE, *_CLAMPS) and node.inputs[0] in self._in_units:
            if (before := self.writers[node.inputs[0]]).op in DEQUANTIZE:
                break
            node = before
        return node

    def behind(self, tensor: str, checked: Collection[str]) -> Iterator[str]:
        """The tensors that this one is computed from, back to the nearest checked ones and the inputs."""
        pending, seen = [tensor], set()
        while pending:
            for name in self.writers[pending.pop()].reads:
                if name not in seen:
                    seen.add(name)
                    yield name
                    if name in self.writers and name not in checked:
                        pending.append(name)


def _inside_units(graph: ir.Graph) -> set[str]:
    """The floats after a DequantizeLinear, and those that go only to QuantizeLinear nodes, at most through a clamp."""
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)
    quantized: set[str] = set()
    for name in (name for node in reversed(graph.nodes) for name in node.outputs if readers[name]):
        if all(each.op in QUANTIZE or (each.op in _CLAMPS and each.outputs[0] in quantized) for each in readers[name]):
            quantized.add(name)
    dequantized = {node.outputs[0] for node in graph.nodes if node.op in DEQUANTIZE}
    return (quantized | dequantized) - set(graph.outputs)


def measure(piece: Piece, tensors: Sequence[str], values: Values) -> tuple[dict[str, int], dict[str, Any]]:
    """The number of elements of each of the tensors that the reference has as numbers, and the reference's outputs."""
    numbers = []
    if tensors:
        exposed = piece.open_reference()
        exposed.expose(set(tensors))
        types = {each.name: each.type for each in piece.on_cpu(exposed).runner.session.get_outputs()}
        numbers = [name for name in tensors if _holds_real_numbers(types.get(name, ""))]
        del exposed
    model = piece.open_reference()
    sizes = add_size_outputs(model.proto, numbers)
    outputs = run_on(piece.on_cpu(model), values)
    return {name: int(outputs.pop(size)) for name, size in sizes.items()}, outputs


def _holds_real_numbers(declared: str) -> bool:
    return is_plain_tensor(declared) and not element_of(declared).startswith("complex")


def within_budget(sizes: Mapping[str, int], first: Sequence[str]) -> set[str]:
    """As many of the tensors as fit in memory: those in `first`, and then the smallest."""
    chosen, left = set[str](), MOST_ELEMENTS
    for name in dict.fromkeys([*first, *sorted(sizes, key=sizes.__getitem__)]):
        if name in sizes and sizes[name] <= left:
            chosen.add(name)
            left -= sizes[name]
    return chosen
