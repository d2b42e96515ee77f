"""Finds quantized units: DequantizeLinear -> operator -> QuantizeLinear, which integer hardware runs as one operator.

A cut inside that pattern would leave the device a float operator, so each unit becomes one planning node that reads and
writes integers. An operator is a unit if each float input comes from a DequantizeLinear, or is a constant setting or
bias, and each float output goes only to QuantizeLinear nodes. Scales and zero points must be constant.

A DequantizeLinear with several readers belongs to each of their units, and is copied into each piece that needs it.
Finding the units is linear in the nodes and edges.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from partita.modelgraph.graph import Member, Node, Tensor
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.formal_parameters import data_positions
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.planning_nodes import NodeBuilder
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.work import accessed_bytes

TAKE_A_BIAS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "InstanceNormalization")
# Their integer kernels clamp as they requantize, so a Relu or a Clip before the QuantizeLinear costs them nothing.
_CLAMPING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul")


@dataclass(frozen=True, slots=True)
class Unit:
    """An operator, with the nodes that dequantize its inputs and quantize its outputs."""

    inner: ir.Node
    """The float operator."""
    before: tuple[ir.Node, ...]
    """The DequantizeLinear nodes that feed the operator. Other units may have them too."""
    after: tuple[ir.Node, ...]
    """Any Relu or Clip after the operator, then the QuantizeLinear nodes."""

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        return (*self.before, self.inner, *self.after)

    @property
    def reads(self) -> tuple[str, ...]:
        """The tensors that the unit reads from outside itself."""
        made = {name for node in self.nodes for name in node.outputs}
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.reads if name not in made))


def find_units(graph: ir.Graph, opsets: Mapping[str, int], infos: Mapping[str, TensorInfo]) -> dict[str, Unit]:
    """Return the graph's quantized units, by the name of the inner node."""
    nodes = graph.nodes
    qdq_nodes = [node for node in nodes if node.op in QUANTIZE + DEQUANTIZE and _is_static(node, infos)]
    if not qdq_nodes:
        return {}
    matcher = _UnitMatcher(graph, opsets, infos, qdq_nodes)
    return {node.name: unit for node in nodes if (unit := matcher.unit_around(node))}


def planned_nodes(graph: ir.Graph, units: Mapping[str, Unit]) -> list[ir.Node]:
    """Return the nodes that become planning nodes: each unit's inner node, and those still needed outside the units."""
    absorbed = {node for unit in units.values() for node in unit.after}
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if unit := units.get(node.name):
            needed.update(unit.reads)
            kept.append(node)
        elif node not in absorbed and not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            kept.append(node)
    return kept[::-1]


def _is_static(node: ir.Node, infos: Mapping[str, TensorInfo]) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear has a constant scale and zero point."""
    is_whole = len(node.inputs) >= 2 and all(node.inputs[:2]) and len(node.outputs) == 1
    return is_whole and all(infos[name].constant for name in node.inputs[1:] if name)


class _UnitMatcher:
    def __init__(
        self, graph: ir.Graph, opsets: Mapping[str, int], infos: Mapping[str, TensorInfo], qdq_nodes: Sequence[ir.Node]
    ) -> None:
        self._opsets = opsets
        self._infos = infos
        self._writers = {node.outputs[0]: node for node in qdq_nodes}
        self._readers: dict[str, list[ir.Node]] = {}
        for node in graph.nodes:
            for name in node.reads:
                self._readers.setdefault(name, []).append(node)
        self._outputs = frozenset(graph.outputs)

    def unit_around(self, node: ir.Node) -> Unit | None:
        """Return the unit that has this node as its operator, if there is one."""
        is_weight = all(self._infos[name].constant for name in node.outputs if name)
        if node.bodies or node.op in QUANTIZE + DEQUANTIZE or is_weight:
            return None
        data = data_positions(node, self._opsets)
        before: dict[ir.Node, None] = {}
        for position, name in enumerate(node.inputs):
            if (source := self._writer(name, DEQUANTIZE)) is not None:
                before[source] = None
            elif name and self._infos[name].dtype in FLOATS:
                is_setting = (data is not None and position not in data) or (position == 2 and node.op in TAKE_A_BIAS)
                if not (is_setting and self._infos[name].constant):
                    return None
        after: list[ir.Node] = []
        for name in filter(None, node.outputs):
            readers = self._readers.get(name, [])
            if self._infos[name].dtype and self._infos[name].dtype not in FLOATS:
                continue
            if (
                node.op in _CLAMPING
                and name not in self._outputs
                and len(readers) == 1
                and self._is_fixed_clamp(readers[0])
            ):
                after += readers
                (name,) = readers[0].outputs
                readers = self._readers.get(name, [])
            if name in self._outputs or not all(self._writer(reader.outputs[0], QUANTIZE) for reader in readers):
                return None
            after += readers
        # Without a float result, an ArgMax or a comparison still reads integers; a Shape reads no data at all.
        return Unit(node, tuple(before), tuple(after)) if before else None

    def _is_fixed_clamp(self, node: ir.Node) -> bool:
        has_fixed_bounds = all(self._infos[name].constant for name in node.inputs[1:] if name)
        return node.op in ("Relu", "Clip") and len(node.outputs) == 1 and has_fixed_bounds

    def _writer(self, name: str, ops: Sequence[str]) -> ir.Node | None:
        node = self._writers.get(name)
        return node if node and node.op in ops else None


def unit_node(unit: Unit, builder: NodeBuilder) -> Node:
    """Return the unit's planning node: the inner operator, as if it read and wrote the integer tensors itself."""
    inner = builder.node(unit.inner)
    through = {node.outputs[0]: builder.tensor(node.inputs[0]) for node in unit.before}
    for node in reversed(unit.after):
        through[node.inputs[0]] = through.get(node.outputs[0]) or builder.tensor(node.outputs[0])
    made = (*inner.outputs, *(node.outputs[0] for node in unit.after))

    def integers(tensors: Iterable[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(tensor and through.get(tensor.name, tensor) for tensor in tensors)

    operands, results = integers(inner.operands), integers(inner.results)
    reads = [builder.tensor(name) for name in unit.reads]
    float_bias = inner.op in TAKE_A_BIAS and len(operands) > 2 and operands[2] == inner.operands[2]
    return replace(
        inner,
        inputs=tuple(tensor.name for tensor in reads if not tensor.constant),
        outputs=tuple(name for name in made if name not in through),
        weights=tuple(tensor.name for tensor in reads if tensor.constant),
        operands=operands,
        results=results,
        data_operands=tuple(position for position in inner.data_operands if position != 2 or not float_bias),
        accessed_bytes=accessed_bytes(inner.op, operands, results, inner.attributes),
        members=tuple(Member(node.name, node.op) for node in unit.nodes),
        origins=tuple(dict.fromkeys(name for node in unit.nodes for name in node.user_names)),
    )


def without_repeats(
    nodes: Iterable[ir.Node], units: Iterable[Unit], given: Collection[str], names: ir.Names
) -> tuple[list[ir.Node], dict[str, str]]:
    """Drop the repeats of nodes that a piece's units share. Return the nodes, and any tensors renamed.

    A piece can be `given` a float tensor, as an input or a weight, and also hold a unit that dequantizes the same
    tensor itself. The unit's own copy then gets another name.
    """
    members = {node.name: node for unit in units for node in unit.nodes}
    renames = {name: names.fresh(name) for node in members.values() for name in node.outputs if name in given}
    unique = list({node.name: node for node in nodes}.values())
    for position, node in enumerate(unique if renames else ()):
        if node.name in members and not renames.keys().isdisjoint((*node.reads, *node.outputs)):
            unique[position] = ir.read_node(renamed(node.proto, renames), node.name)
    return unique, renames
