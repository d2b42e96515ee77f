"""Walks and renames ONNX's protobuf nodes, together with the graphs inside them."""

from collections.abc import Iterable, Iterator, Mapping

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto


def graphs_of(node: NodeProto) -> list[GraphProto]:
    """Return the node's bodies, in the order of `ir.Node.bodies`."""
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """Return a copy of the node with other tensor names, in its bodies too."""
    copy = NodeProto()
    copy.CopyFrom(node)
    _rename_node(copy, names)
    return copy


def _rename_node(node: NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in graphs_of(node):
        rename_in(graph, names)


def rename_in(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors in place, at any depth."""
    # A local name that shadows a renamed one is renamed with it, and so still shadows it.
    values: list[ValueInfoProto | TensorProto] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for value in values + [tensor.values for tensor in graph.sparse_initializer]:
        if value.name in names:
            value.name = names[value.name]
    for node in graph.node:
        _rename_node(node, names)


def use_full_precision(node: NodeProto) -> None:
    """Clear a MatMulNBits's `accuracy_level`, which only allows the CPU to round its input, to as few as 8 bits."""
    for attribute in node.attribute if node.op_type == "MatMulNBits" else ():
        if attribute.name == "accuracy_level":
            attribute.i = 0


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes, and those of their bodies at any depth."""
    for node in nodes:
        yield node
        for graph in graphs_of(node):
            yield from nested_nodes(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield the nodes of the model's graph and functions, and those of their bodies."""
    return nested_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])


def all_graphs(model: ModelProto) -> list[GraphProto]:
    """Return the model's graph, and every body in it or in a function."""
    return [model.graph, *(body for node in all_nodes(model) for body in graphs_of(node))]
