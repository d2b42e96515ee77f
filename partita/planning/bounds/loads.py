"""What is left of a problem when only each instance's total time counts."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.limits.first_fit import units_of, weight_room, weights_of

# Tensors whose moves add up to this share of the bound are left out, the cheapest first.
_NEGLIGIBLE = 0.002


@dataclass(frozen=True, slots=True)
class Net:
    """A tensor. An instance pays its move if it has some of these units, but not all."""

    units: tuple[int, ...]
    move_ms: NDArray[np.float64]
    """By device."""
    is_on_host: bool
    """A model input or output, which is paid for even with all of them."""


@dataclass(frozen=True, slots=True)
class Loads:
    """Units to deal out. No plan's instance is less busy than it would be here."""

    ms: NDArray[np.float64]
    """By unit and device. Infinite where it may not run."""
    weight_bytes: NDArray[np.float64]
    """By unit. A weight that units share is left out."""
    nets: list[Net]
    """The dearest first."""
    counts: list[int]
    launch_ms: list[float]
    room: list[float]


def loads_of(problem: IndexedProblem, scale_ms: float) -> Loads:
    topology = problem.topology
    used = set().union(*set(problem.allowed))
    twins: dict[int, list[int]] = {}
    for index in sorted(used):
        twins.setdefault(problem.instances[index].device_index, []).append(index)
    devices = [problem.instances[same[0]] for same in twins.values()]
    units = units_of(problem)
    unit_of = {node: position for position, unit in enumerate(units) for node in unit}
    may = {allowed: [not set(same).isdisjoint(allowed) for same in twins.values()] for allowed in set(problem.allowed)}
    ms = np.zeros((len(units), len(devices)))
    np.add.at(ms, [unit_of[node] for node in range(len(unit_of))], np.array([each.node_ms for each in devices]).T)
    ms[~np.array([may[problem.allowed[unit[0]]] for unit in units])] = np.inf
    moves: dict[tuple[tuple[int, ...], bool], NDArray[np.float64]] = {}
    for tensor, source in enumerate(topology.writer):
        nodes = topology.readers[tensor] if source == NO_WRITER else [source, *topology.readers[tensor]]
        key = (tuple(sorted({unit_of[node] for node in nodes})), source == NO_WRITER or topology.is_output[tensor])
        move = np.array([each.move_ms(topology.tensor_bytes[tensor]) for each in devices])
        if len(key[0]) > 1:
            moves[key] = moves.get(key, 0.0) + move
        elif key[0] and key[1]:
            ms[key[0][0]] += move
    nets = [Net(on, move, is_on_host) for (on, is_on_host), move in moves.items()]
    nets.sort(key=lambda net: net.move_ms.max())
    nets = nets[np.searchsorted(np.cumsum([net.move_ms.max() for net in nets]), _NEGLIGIBLE * scale_ms, side="right") :]
    # A unit that takes no time and is on one net could only add to the moves.
    degree = np.bincount(np.array([unit for net in nets for unit in net.units], int), minlength=len(units))
    matters = ((ms.max(axis=1) > 0) | (degree > 1)).tolist()
    nets = [Net(tuple(unit for unit in net.units if matters[unit]), net.move_ms, net.is_on_host) for net in nets]
    weights = [weights_of(problem, unit) for unit in units]
    users = Counter(weight for own in weights for weight in own)
    room = weight_room(problem)
    return Loads(
        ms,
        np.array([sum([topology.weight_bytes[each] for each in own if users[each] == 1]) for own in weights], float),
        [net for net in reversed(nets) if len(net.units) + net.is_on_host > 1],
        [len(same) for same in twins.values()],
        [each.launch_ms for each in devices],
        [room[same[0]] for same in twins.values()],
    )
