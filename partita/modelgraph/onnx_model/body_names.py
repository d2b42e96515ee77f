"""Gives a body's tensors other names than the graphs around it have.

ONNX lets a body reuse the name of a tensor that is made later. Cuts reorder nodes and inlining renames them, after
which that body would fail the checker, or read its own tensor in place of the one that it captures.
"""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import graphs_of, rename_in


def without_shadowing(model: ir.Model) -> ir.Model:
    """Rename the tensors of bodies that shadow an outer name.

    This edits the protobuf in place, so it is part of reading a file, and not a pass.
    """
    main = model.graph
    if not any(node.bodies for node in main.nodes):
        return model
    names, outermost = ir.Names(ir.tensor_names(main)), [_own_names(model.proto.graph)]
    nodes = [
        ir.read_node(node.proto, node.name) if node.bodies and _rename_clashes(node.proto, outermost, names) else node
        for node in main.nodes
    ]
    return model.with_nodes(nodes, main.constants, {})


def _rename_clashes(node: NodeProto, outer: Sequence[set[str]], names: ir.Names) -> bool:
    """Rename what clashes with `outer` in the node's bodies, and return whether anything did."""
    changed = False
    for graph in graphs_of(node):
        own = _own_names(graph)
        if clashes := sorted(name for scope in outer for name in own & scope):
            rename_in(graph, {name: names.fresh(name) for name in clashes})
            own, changed = _own_names(graph), True
        for inner in graph.node:
            changed |= _rename_clashes(inner, [*outer, own], names)
    return changed


def _own_names(graph: GraphProto) -> set[str]:
    weights = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    made = (name for node in graph.node for name in node.output)
    return {*(value.name for value in graph.input), *(weight.name for weight in weights), *made} - {""}
