"""What the model's graph says about its inputs and outputs. Each function takes O(nodes + edges) for each source."""

from collections.abc import Collection, Sequence

from onnx import TensorProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import renamed

# Their results follow from their operand's shape and type.
_IGNORE_VALUES = frozenset({"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike", "SequenceLength"})
# For each operator that looks rows up: the position of each table, by that of its ids.
_LOOKUPS = {
    "Gather": {1: 0},
    "com.microsoft:GatherBlockQuantized": {1: 0},
    "com.microsoft:EmbedLayerNormalization": {0: 2, 1: 4},
}
_KEEP_SHAPE = frozenset({"Cast", "Identity", "DequantizeLinear", "com.microsoft:DequantizeLinear", "Mul"})


def reached_from(graph: ir.Graph, sources: Collection[str]) -> set[str]:
    """The sources, and the tensors whose values depend on theirs."""
    reached = set(sources)
    for node in graph.nodes:
        reads = node.reads[:1] if node.op == "CastLike" else node.reads
        if node.op not in _IGNORE_VALUES and not reached.isdisjoint(reads):
            reached.update(name for name in _reached_outputs(node, reached) if name)
    return reached


def _reached_outputs(node: ir.Node, reached: set[str]) -> Sequence[str]:
    """Those of the node's outputs that depend on `reached`, given that it reads one of them."""
    if node.op == "Dropout":
        return node.outputs[:1]
    if node.op == "If" and node.inputs[0] not in reached:
        outputs = [(body.outputs, reached_from(body, reached)) for body in node.bodies.values()]
        return [name for at, name in enumerate(node.outputs) if any(own[at] in inner for own, inner in outputs)]
    return node.outputs


def nodes_between(graph: ir.Graph, start: Collection[str], end: Collection[str]) -> list[ir.Node]:
    """The nodes that compute `end` where `start` is given. One that makes a start tensor too writes another name."""
    needed, kept = set(end).difference(start), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(name for name in node.reads if name not in start)
            if given := [name for name in node.outputs if name in start]:
                names = ir.Names(ir.tensor_names(graph))
                proto = renamed(node.proto, {name: names.fresh(name) for name in given})
                node = ir.read_node(proto, node.name, node.origins)
            kept.append(node)
    return kept[::-1]


def table_rows(graph: ir.Graph, integer_inputs: Collection[str]) -> dict[str, int]:
    """For each input that picks rows of a weight, how many rows there are. The nearest lookup counts."""
    nodes = [inner for node in graph.nodes for inner in node.nested()]
    graphs = [graph, *(body for node in nodes for body in node.bodies.values())]
    constants = [item for each in graphs for item in each.constants.items()]
    shapes = {name: tuple(weight.dims) for name, weight in constants if isinstance(weight, TensorProto)}
    for node in nodes:
        if node.op in _KEEP_SHAPE and node.inputs[0] in shapes:
            shapes[node.outputs[0]] = shapes[node.inputs[0]]
    found = {name: _nearest_table(nodes, shapes, name) for name in integer_inputs}
    return {name: rows for name, rows in found.items() if rows}


def _nearest_table(nodes: list[ir.Node], shapes: dict[str, tuple[int, ...]], source: str) -> int:
    distances, tables = {source: 0}, []
    for node in nodes:
        near = [distances[name] for name in node.inputs if name in distances]
        if not near or node.op in _IGNORE_VALUES:
            continue
        lookups = [
            (distances[node.inputs[ids]], shape[node.attribute("axis", node.attribute("gather_axis", 0))])
            for ids, table in _LOOKUPS.get(node.op, {}).items()
            if max(ids, table) < len(node.inputs) and node.inputs[ids] in distances
            if (shape := shapes.get(node.inputs[table]))
        ]
        tables += lookups
        if not lookups:
            distances.update((name, min(near) + 1) for name in node.outputs if name)
    return min(tables, default=(0, 0))[1]
