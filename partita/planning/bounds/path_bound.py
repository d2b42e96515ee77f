"""A bound on the latency from paths whose weights don't fit on one instance."""

import math
import sys
from collections import Counter, deque
from collections.abc import Sequence
from itertools import pairwise

from partita.planning.bounds.quick_bound import ROUNDING
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER

# How much a path's weights and its moves count beside its time, when it is chosen. Each mix adds a path to try.
_MIXES = ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0), (4.0, 0.1))
# The bisection's steps for the multiplier. Each takes a pass along the path, and later ones gain next to nothing.
_HALVINGS = 12


def path_bound(problem: IndexedProblem) -> float:
    """The best time for a few long paths, each cut into stretches that fit an instance. O(E x devices).

    Each cut pays a move out, a launch and a move in. Where the path outweighs all limited instances together, room
    gets a Lagrange multiplier, and all that there is is credited back. The bound holds at any multiplier.
    """
    room = problem.weight_room
    if min(room) == math.inf:
        return 0.0
    units = problem.units
    unit_of = {node: position for position, unit in enumerate(units) for node in unit}
    weights = [problem.topology.weights_of(unit) for unit in units]
    all_room = sum(limit for limit in room if limit < math.inf)
    bound = 0.0
    for nodes in long_paths(problem):
        path = _Path(problem, nodes, [unit_of[node] for node in nodes], weights)
        free_ms, used = path.least(0.0)
        bound = max(bound, free_ms)
        low, high = 0.0, 100 * free_ms / max(1.0, all_room)
        for _ in range(_HALVINGS if used > all_room else 0):
            multiplier = math.sqrt(low * high) or high / 100
            ms, used = path.least(multiplier)
            bound = max(bound, ms * (1 - 1e-9) - multiplier * all_room)
            low, high = (multiplier, high) if used > all_room else (low, multiplier)
    return bound * ROUNDING * (1 - 1e-9)


def long_paths(problem: IndexedProblem) -> list[tuple[int, ...]]:
    """The slowest path on the fastest devices, and then those that are long in weights or in moves too."""
    topology = problem.topology
    weight_bytes = [0.0] * len(problem.nodes)
    for unit in problem.units:
        size = topology.weight_bytes_of(unit)
        for node in unit:
            weight_bytes[node] = size / len(unit)
    ms = problem.least_ms
    linked = max(problem.instances, key=lambda each: 1 / each.link.gb_per_s if each.link else 0.0)
    ms_per_weight = sum(ms) / max(1.0, sum(weight_bytes))
    paths = []
    for by_weights, by_moves in _MIXES:
        length: list[float] = []
        came_from: list[int] = []
        for node, tensors in enumerate(topology.reads):
            options = [
                (length[source] + by_moves * linked.move_ms[tensor], source)
                for tensor in tensors
                if (source := topology.writer[tensor]) != NO_WRITER
            ]
            before, source = max(options, default=(0.0, NO_WRITER))
            length.append(before + ms[node] + by_weights * ms_per_weight * weight_bytes[node])
            came_from.append(source)
        path = [max(range(len(length)), key=lambda node: (length[node], node))]
        while came_from[path[-1]] != NO_WRITER:
            path.append(came_from[path[-1]])
        paths.append(tuple(reversed(path)))
    return list(dict.fromkeys(paths))


class _Path:
    """One path, with each device's times along it, and how much of it fits on one instance."""

    def __init__(
        self, problem: IndexedProblem, nodes: Sequence[int], units: Sequence[int], weights: Sequence[set[int]]
    ) -> None:
        topology, room = problem.topology, problem.weight_room
        self._nodes = nodes
        first = {each.device_index: index for index, each in reversed(list(enumerate(problem.instances)))}
        self._devices = [problem.instances[index] for index in first.values()]
        self._is_limited = [room[index] < math.inf for index in first.values()]
        inputs = [tensor for tensor in topology.reads[nodes[0]] if topology.writer[tensor] == NO_WRITER]
        outputs = [tensor for tensor in topology.writes[nodes[-1]] if topology.is_output[tensor]]
        passed = [
            [each for each in topology.reads[head] if topology.writer[each] == tail] for tail, head in pairwise(nodes)
        ]
        self._move_ms = [
            [sum([device.move_ms[each] for each in tensors]) for tensors in (inputs, *passed, outputs)]
            for device in self._devices
        ]
        # A group can't be cut.
        for position in range(1, len(nodes)):
            for moves in self._move_ms if units[position] == units[position - 1] else ():
                moves[position] = math.inf
        self._earliest = [_earliest_starts(problem, nodes, units, weights, index) for index in first.values()]
        seen: set[int] = set()
        self._new_bytes = [0] * len(nodes)
        for unit, position in dict(zip(reversed(units), reversed(range(len(units))), strict=True)).items():
            self._new_bytes[position] = topology.bytes_of_weights(weights[unit] - seen)
            seen |= weights[unit]

    def least(self, multiplier: float) -> tuple[float, float]:
        """The least time, with `multiplier` added for each byte on a limited instance; and those bytes.

        It is a dynamic program over the cuts, with a sliding-window minimum for each device: O(nodes x devices).
        """
        best = (0.0, 0.0)
        # For each device, the starts that a stretch ending here could have, each cheaper than those after it.
        starts: list[deque[tuple[float, float, int]]] = [deque() for _ in self._devices]
        spent, loaded = [0.0] * len(starts), [0.0] * len(starts)
        for position, node in enumerate(self._nodes):
            options = [(math.inf, 0.0)]
            for index, (device, queue) in enumerate(zip(self._devices, starts, strict=True)):
                entry = best[0] + device.launch_ms + self._move_ms[index][position] - spent[index]
                while queue and queue[-1][0] >= entry:
                    queue.pop()
                queue.append((entry, best[1] - loaded[index], position))
                while queue and queue[0][2] < self._earliest[index][position]:
                    queue.popleft()
                added = self._new_bytes[position] * self._is_limited[index]
                spent[index] += device.node_ms[node] + multiplier * added
                loaded[index] += added
                if queue:
                    options.append(
                        (queue[0][0] + spent[index] + self._move_ms[index][position + 1], queue[0][1] + loaded[index])
                    )
            best = min(options)
        # Stretches are differences of running totals, in which one huge time rounds the small ones after it.
        rounding = 4 * sys.float_info.epsilon * len(self._nodes) * max(spent)
        return max(0.0, best[0] - rounding), best[1]


def _earliest_starts(
    problem: IndexedProblem, nodes: Sequence[int], units: Sequence[int], weights: Sequence[set[int]], instance: int
) -> list[int]:
    """For each position on a path, how far back a stretch that ends there can start, on this instance's device."""
    room, device = problem.weight_room[instance], problem.instances[instance].device_index
    unit_counts: Counter[int] = Counter()
    weight_counts: Counter[int] = Counter()

    def change(unit: int, step: int) -> int:
        """Count `unit` in or out. Gives the bytes that this adds or frees."""
        unit_counts[unit] += step
        if unit_counts[unit] != (step > 0):
            return 0
        weight_counts.update(dict.fromkeys(weights[unit], step))
        return problem.topology.bytes_of_weights([each for each in weights[unit] if weight_counts[each] == (step > 0)])

    found, start, used = [], 0, 0
    for position, node in enumerate(nodes):
        used += change(units[position], 1)
        while start <= position and (used > room or device not in problem.allowed_devices[node]):
            used -= change(units[start], -1)
            start += 1
        found.append(start)
    return found
