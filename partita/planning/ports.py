"""Gives each subgraph its input and output indexes, as Paddle Lite's NNAdapter numbers them."""

from dataclasses import dataclass, field
from typing import Literal

from partita.modelgraph.graph import Tensor
from partita.modelgraph.model import Piece
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Layout, Subgraph, homes_of
from partita.planning.plan import Plan, PlannedTensor
from partita.planning.problem import Problem


@dataclass(frozen=True, slots=True)
class Ports:
    """A subgraph's tensors, each as a name and an index."""

    inputs: list[tuple[str, int]] = field(default_factory=list)
    outputs: list[tuple[str, int]] = field(default_factory=list)


def wire(problem: Problem, layout: Layout) -> tuple[list[Ports], list[PlannedTensor]]:
    """Each subgraph's ports, and the table of all indexes. `layout` must be `completed`."""
    graph, topology = problem.graph, problem.topology
    names, writer = topology.tensor_names, topology.writer
    home = homes_of(layout)
    carrier = _carrier(problem, layout)
    readers: dict[int, list[int]] = {}
    for position, (_, nodes) in enumerate(layout):
        read = [tensor for node in nodes for tensor in topology.reads[node] + topology.state_readers.get(node, [])]
        for tensor in dict.fromkeys(read + (topology.passed_inputs if position == carrier else [])):
            if writer[tensor] == NO_WRITER or home[writer[tensor]] != position:
                readers.setdefault(tensor, []).append(position)

    number = {name: tensor for tensor, name in enumerate(names)}
    table = [
        _entry("input", -position - 1, graph.tensors[name], None, readers.get(number[name], []))
        for position, name in enumerate(graph.inputs)
    ]
    passed = sorted((home[writer[tensor]], tensor) for tensor in readers if writer[tensor] != NO_WRITER)
    table += [
        _entry("internal", index, graph.tensors[names[tensor]], position, readers[tensor])
        for index, (position, tensor) in enumerate(passed)
    ]
    for position, name in enumerate(graph.outputs):
        maker = writer[number[name]] if name in number else NO_WRITER
        table.append(
            _entry("output", -position - 1, graph.tensors[name], carrier if maker == NO_WRITER else home[maker])
        )

    ports = [Ports() for _ in layout]
    for entry in table:
        if entry.writer is not None:
            ports[entry.writer].outputs.append((entry.name, entry.index))
        for reader in entry.readers:
            ports[reader].inputs.append((entry.name, entry.index))
    return ports, table


def weights_of_piece(problem: Problem, subgraph: Subgraph, ports: Ports) -> list[str]:
    """The weights that the subgraph's nodes read, and those that it gives out as the model's outputs."""
    handed_out = (name for name, _ in ports.outputs if problem.graph.tensors[name].constant)
    return [*(name for node in subgraph.nodes for name in problem.nodes[node].weights), *handed_out]


def pieces_of(problem: Problem, layout: Layout, plan: Plan) -> list[Piece]:
    """The files that `plan`, which was made from `layout`, needs."""
    return [
        Piece(
            file=subgraph.file,
            nodes=(*subgraph.weight_nodes, *(problem.nodes[node].name for node in nodes)),
            inputs=tuple(dict.fromkeys(subgraph.input_names)),
            outputs=tuple(dict.fromkeys(subgraph.output_names)),
            target=problem.instances[instance].device.target,
        )
        for subgraph, (instance, nodes) in zip(plan.subgraphs, layout, strict=True)
        if subgraph.file
    ]


def _carrier(problem: Problem, layout: Layout) -> int:
    """The subgraph that writes the outputs which no node makes."""
    on_fallback = [position for position, (at, _) in enumerate(layout) if problem.instances[at].is_fallback]
    return on_fallback[-1] if on_fallback else len(layout) - 1


def _entry(
    role: Literal["input", "output", "internal"],
    index: int,
    tensor: Tensor,
    writer: int | None,
    readers: list[int] | None = None,
) -> PlannedTensor:
    return PlannedTensor(
        role=role,
        index=index,
        name=tensor.name,
        kind=tensor.kind,
        dtype=tensor.dtype,
        shape=None if tensor.shape is None else list(tensor.shape),
        bytes=tensor.bytes,
        scale=list(tensor.scale) if isinstance(tensor.scale, tuple) else tensor.scale,
        zero_point=list(tensor.zero_point) if isinstance(tensor.zero_point, tuple) else tensor.zero_point,
        quantized_axis=tensor.quantized_axis,
        writer=writer,
        readers=readers or [],
    )
