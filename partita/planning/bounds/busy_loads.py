"""The charges that make up an instance's total time: its nodes, its moves and one launch."""

from collections.abc import Iterator

from partita.planning.bounds.loads import Charge, Condition, Loads, loads_of, used_devices
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER


def busy_loads(problem: IndexedProblem, plan_ms: float, most_units: float) -> Loads:
    """The units of the slowest nodes and the dearest tensors. Without the others, no instance is busier."""
    return loads_of(problem, _charges(problem, most_units), plan_ms)


def _charges(problem: IndexedProblem, most: float) -> Iterator[Charge]:
    topology, devices = problem.topology, used_devices(problem)
    node_ms = list(zip(*[device.node_ms for device in devices], strict=True))
    move_ms = list(zip(*[device.move_ms for device in devices], strict=True))
    users = [
        readers + [writer] * (writer != NO_WRITER)
        for readers, writer in zip(topology.readers, topology.writer, strict=True)
    ]
    unit_of = {node: unit for unit in map(tuple, problem.units) for node in unit}
    worths = [(min(ms), [node]) for node, ms in enumerate(node_ms)] + list(zip(map(max, move_ms), users, strict=True))
    kept: set[int] = set()
    for _, nodes in sorted(worths, key=lambda item: -item[0]):
        if len(new := {unit_of[node][0] for node in nodes} - kept) <= most - len(kept):
            kept |= new
    chosen = {node for first in kept for node in unit_of[first]}
    yield Charge(Condition(chosen), [device.launch_ms for device in devices])
    yield from (Charge(Condition([node]), node_ms[node]) for node in sorted(chosen))
    for tensor, writer in enumerate(topology.writer):
        if own := chosen.intersection(users[tensor]):
            is_on_host = writer == NO_WRITER or topology.is_output[tensor]
            yield Charge(Condition(own, () if is_on_host else own), move_ms[tensor])
