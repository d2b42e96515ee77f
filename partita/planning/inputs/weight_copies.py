"""How a device gets a weight that the model computes: from copies of its nodes, or as a finished tensor."""

from collections.abc import Collection, Iterable, Iterator

from partita.devices.spec import Device
from partita.devices.support import Support
from partita.modelgraph.graph import Graph, Node

MAX_COPIES = 256
"""The most nodes copied for one weight. Without a limit, each reader along a chain would copy all that is before it."""
_UNDER_A_BYTE = ("int4", "uint4", "int2", "uint2")


class WeightCopies:
    """The weight nodes that one device's pieces get copies of: those it supports, unless a reader needs a literal."""

    def __init__(self, graph: Graph, device: Device, readers: Iterable[Node], barred: Collection[str]) -> None:
        """`readers` are the nodes that the device may run. Pins or rules keep the `barred` weight nodes off it."""
        self._graph, self._support = graph, Support(device)
        # Sizes must be plain to such a compiler, and an older opset may have a setting as an attribute.
        self._needs_literal_settings = device.static_shapes_only or device.opset is not None
        self._computed = {name for node in graph.weight_nodes for name in node.outputs}
        literal = {name for node in readers for name in self._literals(node)}
        supported = []
        for position, node in reversed(list(enumerate(graph.weight_nodes))):
            if literal.isdisjoint(node.outputs) and node.name not in barred and not self._support.refusal(node):
                supported.append(position)
                literal.update(self._literals(node))
        self._makers: dict[str, tuple[int, ...]] = {}
        for position in reversed(supported):
            node = graph.weight_nodes[position]
            makers = {position}.union(*(self._makers.get(name, ()) for name in node.weights))
            # Only a tensor can be stored.
            is_fed = all(name in self._makers or graph.tensors[name].kind == "tensor" for name in node.weights)
            if is_fed and len(makers) <= MAX_COPIES:
                self._makers |= dict.fromkeys(node.outputs, tuple(makers))

    def nodes_for(self, weights: Iterable[str]) -> list[Node]:
        """The copies that make these weights, in running order."""
        positions = set[int]().union(*(self._makers.get(name, ()) for name in weights))
        return [self._graph.weight_nodes[position] for position in sorted(positions)]

    def stored(self, weights: Collection[str]) -> list[str]:
        """The tensors that a piece holds in order to have these weights."""
        read = (*weights, *(name for node in self.nodes_for(weights) for name in node.weights))
        return [name for name in dict.fromkeys(read) if name not in self._makers]

    def computed_bytes(self, weights: Iterable[str]) -> int:
        """The size of those of `weights` that the piece itself computes."""
        return sum(self._graph.tensors[name].bytes for name in weights if name in self._makers)

    def _literals(self, node: Node) -> Iterator[str]:
        """The computed weights that the device can take only as finished tensors, where `node` reads them."""
        for name in filter(self._computed.__contains__, node.weights):
            positions = {at for at, tensor in enumerate(node.operands) if tensor and tensor.name == name}
            is_setting = not positions.issubset(node.data_operands)
            # What a quantized unit reads beside its operands are scales, which integer kernels are built with.
            is_scale = bool(node.members) and not positions
            loosened = node.with_variables({name})
            # No source of it is smaller, and compilers know such a weight only as a literal.
            is_packed = self._graph.tensors[name].dtype in _UNDER_A_BYTE
            if (
                is_scale
                or is_packed
                or (is_setting and self._needs_literal_settings)
                or self._support.refusal(loosened)
            ):
                yield name
            else:
                node = loosened
