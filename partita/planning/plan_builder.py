"""Writes down a priced layout as a plan."""

import zlib
from collections import Counter
from collections.abc import Mapping

from partita.modelgraph.graph import Member, Part
from partita.planning.inputs.state_sizes import state_axes
from partita.planning.instance_options import with_provider_options
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.plan import (
    PRICING_VERSION,
    Assumptions,
    Move,
    MoveReason,
    Plan,
    PlannedInstance,
    PlannedPart,
    PlannedState,
    PlannedSubgraph,
    PlannedTensor,
    Predicted,
)
from partita.planning.ports import Ports, weights_of_piece, wire
from partita.planning.problem import Problem
from partita.planning.simulation.memory import plan_memory, weight_bytes
from partita.planning.simulation.simulator import TimedSubgraph, Timing
from partita.planning.time_basis import weakest_basis
from partita.planning.warnings import grown_weights, plan_warnings, slower_than_fallback

_ROUNDING = 1e-6
# Bounds keep a margin for rounding, which a tight one should not show.
_SAME = 2e-9
# A node's context hashes this many neighbours. All of them would take quadratic time around a hub.
_MOST_NEIGHBOURS = 8


def describe(
    problem: Problem,
    partitioner_name: str,
    layout: Layout,
    moves: Mapping[int, tuple[int, MoveReason]],
    timing: Timing,
    bound_ms: float,
    alone_ms: float | None,
    in_flight: int,
) -> Plan:
    graph = problem.graph
    reached = timing.of(problem.objective)
    if bound_ms > reached * (1 + _ROUNDING) + _ROUNDING:
        raise AssertionError(f"The lower bound, {bound_ms} ms, is above a valid plan's {reached} ms.")
    if bound_ms >= reached * (1 - _SAME):
        bound_ms = reached
    basis = weakest_basis(problem, layout, alone_ms is not None)
    ports, tensors = wire(problem, layout)
    costs = {device.name: cost for device, cost in zip(problem.devices.devices, problem.costs, strict=True)}
    unranked = [
        each.name for each in tensors if each.role == "internal" and each.kind == "tensor" and each.shape is None
    ]
    return Plan(
        partitioner=partitioner_name,
        objective=problem.objective,
        inputs=list(graph.inputs),
        outputs=list(graph.outputs),
        input_tree=graph.input_tree,
        output_tree=graph.output_tree,
        frozen_inputs=list(graph.frozen_inputs),
        fixed_values=dict(graph.fixed_values),
        up_to=dict(graph.size_limits),
        part=graph.part and _part(graph.part),
        state=_state(problem, layout),
        cache=graph.cache,
        subgraphs=[
            _subgraph(problem, position, *parts)
            for position, parts in enumerate(zip(layout, ports, timing.steps, strict=True))
        ],
        tensors=tensors,
        instances=with_provider_options(_instances(problem, layout, timing, in_flight)),
        predicted=Predicted(
            latency_ms=timing.latency_ms,
            period_ms=timing.period_ms,
            lower_bound_ms=bound_ms,
            fallback_alone_ms=alone_ms,
            pricing_version=PRICING_VERSION,
            basis=basis,
        ),
        in_flight=in_flight,
        assumptions=Assumptions(
            dimensions=dict(graph.assumed_dimensions),
            stated=list(graph.stated_dimensions),
            speeds={name: dict(cost.assumed) for name, cost in costs.items() if cost.assumed},
        ),
        priced_by={name: dict(cost.priced_by) for name, cost in costs.items()},
        moves=_moves(problem, moves),
        unknown_ranks=unranked if graph.runnable else [],
        metadata=dict(graph.metadata),
        warnings=[
            *graph.warnings,
            *dict.fromkeys(warning for cost in problem.costs for warning in cost.warnings),
            *problem.warnings,
            *grown_weights(problem, layout, ports),
            *plan_warnings(problem, layout, moves),
            *slower_than_fallback(reached, alone_ms, basis == "assumed"),
        ],
    )


def _part(part: Part) -> PlannedPart:
    inputs = [
        PlannedTensor(role="input", index=-at - 1, name=each.name, kind=each.kind, dtype=each.dtype, shape=shape)
        for at, each in enumerate(part.model_inputs)
        for shape in [None if each.shape is None else list(each.shape)]
    ]
    return PlannedPart(
        start=list(part.start),
        end=list(part.end),
        model_inputs=inputs,
        unneeded_inputs=list(part.unneeded_inputs),
        fixed_values=dict(part.fixed_values),
    )


def _subgraph(
    problem: Problem, position: int, subgraph: Subgraph, ports: Ports, step: TimedSubgraph
) -> PlannedSubgraph:
    nodes = [problem.nodes[node] for node in subgraph.nodes]
    copies = problem.copies(subgraph.instance).nodes_for(weights_of_piece(problem, subgraph, ports))
    # Two quantized units may share a DequantizeLinear.
    ops = {each.name: each.op for node in copies + nodes for each in node.members or (Member(node.name, node.op),)}
    contexts = {}
    if problem.instances[subgraph.instance].is_fallback:
        contexts = {node.name: "" for node in copies}
        for index, node in zip(subgraph.nodes, nodes, strict=True):
            names = [member.name for member in node.members] or [node.name]
            contexts.update(dict.fromkeys(names, _context(problem, index)))
    return PlannedSubgraph(
        device=problem.instances[subgraph.instance].name,
        file=f"subgraph_{position:03}.onnx" if problem.graph.runnable else None,
        nodes=list(ops),
        ops=list(ops.values()),
        contexts=list(contexts.values()),
        weight_nodes=[node.name for node in copies],
        input_names=[name for name, _ in ports.inputs],
        input_indexes=[index for _, index in ports.inputs],
        output_names=[name for name, _ in ports.outputs],
        output_indexes=[index for _, index in ports.outputs],
        start_ms=step.start_ms,
        end_ms=step.end_ms,
    )


def _context(problem: Problem, node: int) -> str:
    """Two hashes: of the operators within two steps before the node, and of those within two after it."""
    nodes = problem.nodes
    halves = []
    for neighbours in (problem.topology.predecessors, problem.topology.successors):
        near = [
            (nodes[first].op, sorted(nodes[second].op for second in neighbours[first][:_MOST_NEIGHBOURS]))
            for first in neighbours[node][:_MOST_NEIGHBOURS]
        ]
        halves.append(f"{zlib.crc32(repr(sorted(near)).encode()) & 0xFFFFFF:06x}")
    return "-".join(halves)


def _instances(problem: Problem, layout: Layout, timing: Timing, in_flight: int) -> list[PlannedInstance]:
    weights, twins = weight_bytes(problem, layout), problem.twins
    memory = plan_memory(problem, layout, timing, in_flight)
    on_host = sum(problem.topology.memory_bytes[tensor] for tensor in problem.host_state)
    subgraphs = Counter(subgraph.instance for subgraph in layout)
    nodes: list[list[int]] = [[] for _ in problem.instances]
    moved: list[list[int]] = [[] for _ in problem.instances]
    for subgraph, step in zip(layout, timing.steps, strict=True):
        nodes[step.instance] += subgraph.nodes
        moved[step.instance] += step.moved_in + step.moved_out
    return [
        PlannedInstance(
            name=instance.name,
            device=instance.device.name,
            fallback=instance.is_fallback,
            runtime=instance.device.runtime.of_instance(index - twins[index].start),
            computes_in=list(instance.device.computes_in or ()),
            resources=instance.device.resources,
            nodes=len(nodes[index]),
            flops=sum(problem.nodes[node].flops for node in nodes[index]),
            subgraphs=subgraphs[index],
            busy_ms=timing.busy_ms[index],
            moved_tensors=len(moved[index]),
            moved_bytes=sum(problem.topology.tensor_bytes[tensor] for tensor in moved[index]),
            weight_bytes=weights[index],
            peak_bytes=memory.peak_bytes(index),
            state_bytes=problem.topology.state_bytes(nodes[index]) + (on_host if index == problem.fallback else 0),
            max_weight_bytes=instance.device.max_weight_bytes,
            max_memory_bytes=instance.device.max_memory_bytes,
        )
        for index, instance in enumerate(problem.instances)
    ]


def _state(problem: Problem, layout: Layout) -> list[PlannedState]:
    assignment, axes = assignment_of(layout), state_axes(problem.graph, list(problem.state))
    return [
        PlannedState(
            output=pair.output,
            input=pair.input,
            device=None if pair in problem.split_state else problem.instances[assignment[nodes[-1]]].name,
            reason=problem.split_state.get(pair),
            growing_axes=axes[pair.input].growing,
            unsized_axes=axes[pair.input].unsized,
        )
        for pair, nodes in problem.state.items()
    ]


def _moves(problem: Problem, moves: Mapping[int, tuple[int, MoveReason]]) -> list[Move]:
    by_cause: dict[tuple[int, MoveReason], list[str]] = {}
    for node, cause in moves.items():
        by_cause.setdefault(cause, []).append(problem.nodes[node].name)
    return [
        Move(nodes=names, instance=problem.instances[instance].name, reason=reason)
        for (instance, reason), names in by_cause.items()
    ]
