"""The cost terms that make up an instance's total time: its nodes, its moves and one launch."""

from collections.abc import Iterator

from partita.planning.bounds.relaxation import Condition, CostTerm, Relaxation, relaxation_of, used_devices
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER


def busy_relaxation(problem: IndexedProblem, plan_ms: float, most_units: float) -> Relaxation:
    """The relaxation over the units with the slowest nodes and moves. Leaving out others makes no instance busier."""
    return relaxation_of(problem, _terms(problem, most_units), plan_ms)


def _terms(problem: IndexedProblem, most: float) -> Iterator[CostTerm]:
    topology, devices = problem.topology, used_devices(problem)
    node_ms = list(zip(*[device.node_ms for device in devices], strict=True))
    move_ms = list(zip(*[device.move_ms for device in devices], strict=True))
    users = [
        readers + [writer] * (writer != NO_WRITER)
        for readers, writer in zip(topology.readers, topology.writer, strict=True)
    ]
    unit_of = {node: unit for unit in map(tuple, problem.units) for node in unit}
    # The largest terms choose the units first, each with all the nodes that it is about.
    terms = [(min(ms), [node]) for node, ms in enumerate(node_ms)] + list(zip(map(max, move_ms), users, strict=True))
    kept: set[int] = set()
    for _, nodes in sorted(terms, key=lambda item: -item[0]):
        if len(new := {unit_of[node][0] for node in nodes} - kept) <= most - len(kept):
            kept |= new
    chosen = {node for first in kept for node in unit_of[first]}
    yield CostTerm(Condition(chosen), [device.launch_ms for device in devices])
    yield from (CostTerm(Condition([node]), node_ms[node]) for node in sorted(chosen))
    # An instance moves a tensor if it has some of its users, and either lacks another or the host is one.
    for tensor, writer in enumerate(topology.writer):
        if own := chosen.intersection(users[tensor]):
            is_on_host = writer == NO_WRITER or topology.is_output[tensor]
            yield CostTerm(Condition(own, () if is_on_host else own), move_ms[tensor])
