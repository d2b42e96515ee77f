"""A guess, without the model, at the planning graph that fixed input shapes would give."""

from dataclasses import replace

from partita.devices.spec import Device
from partita.devices.support import Support
from partita.modelgraph.data_sizes import READ_ONLY_SHAPES, sized_by_data
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.modelgraph.open_sizes import sizes_from_data
from partita.planning.problem import Problem


def with_fixed_inputs(problem: Problem) -> Problem:
    """The problem with the assumed sizes fixed wherever they follow from the inputs', and their arithmetic folded."""
    graph = problem.graph
    unfixable = set(sized_by_data(graph))
    outputs = set(graph.outputs)
    folded: set[str] = set()

    def fixed(tensor: Tensor) -> Tensor:
        if tensor.name in folded:
            return replace(tensor, shape=tensor.assumed_shape, constant=True)
        if tensor.is_static or tensor.name in unfixable:
            return tensor
        return replace(tensor, shape=tensor.assumed_shape, largest_bytes=0)

    def rebuilt(node: Node) -> Node:
        return replace(
            node,
            inputs=tuple(name for name in node.inputs if name not in folded),
            weights=(*node.weights, *(name for name in node.inputs if name in folded)),
            operands=tuple(tensor and fixed(tensor) for tensor in node.operands),
            results=tuple(tensor and fixed(tensor) for tensor in node.results),
            body=tuple(map(rebuilt, node.body)) if unfixable.isdisjoint(node.inputs + node.outputs) else node.body,
        )

    kept = []
    for position, node in enumerate(graph.nodes):
        is_known = unfixable.isdisjoint(node.inputs) if node.op in READ_ONLY_SHAPES else folded.issuperset(node.inputs)
        if node.inputs and is_known and not node.body and outputs.isdisjoint(node.outputs):
            folded.update(node.outputs)
        else:
            kept.append(position)
    smaller = replace(
        graph,
        nodes=tuple(rebuilt(graph.nodes[position]) for position in kept),
        tensors={name: fixed(tensor) for name, tensor in graph.tensors.items()},
        assumed_dimensions=sizes_from_data(graph),
    )
    costs = [replace(cost, node_ms=tuple(cost.node_ms[position] for position in kept)) for cost in problem.costs]
    devices = [_given_fixed_sizes(device, graph, smaller) for device in problem.devices.devices]
    return Problem(
        smaller, problem.devices.model_copy(update={"devices": devices}), costs, problem.options, moving=problem.moving
    )


def _given_fixed_sizes(device: Device, before: Graph, after: Graph) -> Device:
    """The device, if its provider accepted the nodes that it declined for sizes which `after` has fixed."""
    if not device.is_answered:
        return device
    support = Support(device)
    declined = {node.name for node in before.nodes if (why := support.refusal(node)) and why.kind == "dynamic-shape"}
    fixed = [node for node in after.nodes if all(each.is_static for each in (*node.operands, *node.results) if each)]
    return device.model_copy(update={"nodes": [*device.nodes, *(node.name for node in fixed if node.name in declined)]})
