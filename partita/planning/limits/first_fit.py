"""Puts each node on the first instance with room for its weights."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from partita.basics.errors import NoPlanError, quoted
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.limits.weight_ledger import WeightLedger

# A node with less than this share of an instance's room stays with its neighbours. A larger share would make
# fewer cuts, and leave more room unused.
_LIGHT_SHARE = 0.01


def _peers_of(problem: IndexedProblem) -> list[range]:
    """For each instance, the equal ones that take its overflow first.

    They are those of its device, and of interchangeable devices with a limit that are listed next to it.
    """
    runs: list[range] = []
    for twins in dict.fromkeys(problem.twins):
        device, before = problem.instances[twins.start].device, problem.instances[twins.start - 1].device
        is_limited = max(problem.weight_room[twins.start], problem.weight_room[twins.start - 1]) < math.inf
        joins_run = runs and is_limited and device.is_interchangeable(before)
        runs.append(range(runs.pop().start, twins.stop) if joins_run else twins)
    return [run for run in runs for _ in run]


def pack(
    problem: IndexedProblem, preferred: Sequence[int], room: Sequence[float], choices: Sequence[tuple[int, ...]]
) -> list[int]:
    """First fit, from each node's preferred instance on through its later `choices`: O(N x instances).

    Nodes with the fewest alternatives are packed first, so that others don't take their room.
    """
    topology, peers = problem.topology, _peers_of(problem)
    light = [_LIGHT_SHARE * limit for limit in problem.weight_room]
    ledger = WeightLedger(problem, room=room)
    placed: set[int] = set()
    overflow: dict[int, int] = {}
    assignment = [0] * len(preferred)
    freedom = {
        allowed: 0 if len(allowed) == 1 else 1 + any(room[instance] == math.inf for instance in allowed)
        for allowed in set(problem.allowed)
    }
    for unit in sorted(problem.units, key=lambda unit: freedom[problem.allowed[unit[0]]]):
        wanted, weights = preferred[unit[0]], topology.weights_of(unit)
        whole, is_shared = topology.bytes_of_weights(weights), not placed.isdisjoint(weights)
        # Every bias and Relu would fit back on a full instance, at the price of two cuts each.
        is_light = whole <= light[wanted]
        start = overflow.get(wanted, wanted) if is_light else wanted
        for instance in _in_turn(choices[unit[0]], wanted, start, peers[wanted].stop):
            needed = ledger.new_bytes(instance, weights) if is_shared else whole
            if needed <= ledger.left[instance]:
                break
        else:
            name = problem.nodes[unit[0]].name
            message = f"No instance that may run node {quoted(name)} has room left for it."
            raise NoPlanError("no-plan-found", message, "devices", name)
        if weights:
            ledger.add(instance, weights)
        placed |= weights
        if (instance != start or not is_light) and instance in peers[wanted] and wanted in choices[unit[0]]:
            overflow[wanted] = instance
        for node in unit:
            assignment[node] = instance
    return assignment


def _in_turn(choices: tuple[int, ...], wanted: int, start: int, next_device: int) -> tuple[int, ...]:
    """The order to try: the peers from `start` on and then from `wanted`, later devices, and last the earlier ones."""
    at_wanted, at_start = bisect_left(choices, wanted), bisect_left(choices, start)
    at_next = bisect_left(choices, next_device)
    return choices[at_start:at_next] + choices[at_wanted:at_start] + choices[at_next:] + choices[:at_wanted]
