"""Puts each node on the first instance with room for its weights."""

import math
from collections.abc import Mapping, Sequence

from modelgraph.errors import NoPlanError, quoted
from partitioners.plan import MoveReason
from partitioners.problem import Problem

# A node with less than this share of an instance's room stays with its neighbours.
_LIGHT_SHARE = 0.01


def units_of(problem: Problem) -> list[Sequence[int]]:
    """The sets of nodes that can't be divided, in running order: each group, and each other node."""
    groups = {members[0]: members for members in problem.topology.groups}
    grouped = {node for members in groups.values() for node in members}
    return [groups.get(node, (node,)) for node in range(len(problem.nodes)) if node in groups or node not in grouped]


def weights_of(problem: Problem, nodes: Sequence[int]) -> set[int]:
    return {weight for node in nodes for weight in problem.topology.weights[node]}


def weight_room(problem: Problem) -> list[float]:
    """By instance: the most weights that its limits could allow."""
    return [
        min(math.inf if limit is None else limit for limit in (each.max_weight_bytes, each.max_memory_bytes))
        for each in (instance.device for instance in problem.instances)
    ]


def pack(
    problem: Problem,
    preferred: Sequence[int],
    room: Sequence[float],
    barred: Mapping[int, Mapping[int, MoveReason]],
) -> list[int]:
    """First fit, from each node's preferred instance on through its later candidates: O(N x instances).

    `barred` has the instances that a unit, known by its first node, must keep off.
    Nodes with no way out are packed first, so that others don't take their room.
    """
    sizes = problem.topology.weight_bytes
    left = list(room)
    held: list[set[int]] = [set() for _ in room]
    overflow: dict[int, int] = {}
    assignment = [0] * len(preferred)

    def freedom(unit: Sequence[int]) -> int:
        allowed = problem.allowed[unit[0]]
        return 0 if len(allowed) == 1 else 1 + any(room[instance] == math.inf for instance in reversed(allowed))

    for unit in sorted(units_of(problem), key=freedom):
        wish, weights = preferred[unit[0]], weights_of(problem, unit)
        choices = [each for each in problem.allowed[unit[0]] if each not in barred.get(unit[0], ())]
        # Every bias and Relu would fit back on a full instance, at the price of two cuts each.
        is_light = sum([sizes[weight] for weight in weights]) <= _LIGHT_SHARE * room[wish]
        start = overflow.get(wish, wish) if is_light else wish
        start = start if start in choices else wish
        for instance in sorted(choices, key=lambda each: (each < start, each != wish and each < start, each)):
            needed = sum([sizes[weight] for weight in weights - held[instance]])
            if needed <= left[instance]:
                break
        else:
            message = f"No instance that may run node {quoted(problem.nodes[unit[0]].name)} has room left for it."
            raise NoPlanError("no-plan-found", message, "devices")
        left[instance] -= needed
        held[instance] |= weights
        is_twin = problem.instances[instance].device_index == problem.instances[wish].device_index
        if is_twin and wish in choices and (instance != start or not is_light):
            overflow[wish] = instance
        for node in unit:
            assignment[node] = instance
    return assignment
