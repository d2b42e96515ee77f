"""Decides with HiGHS whether the weights fit on the instances at all."""

import math

from partita.basics.errors import NoPlanError
from partita.planning.bounds.solver import IntegerProgram
from partita.planning.clock import Clock
from partita.planning.problem import Problem

_MOST_CHOICES = 4000
"""The most units times instances in the program. More would cover lighter units too, and slow the solver sharply."""


def packed(problem: Problem, clock: Clock) -> list[int] | None:
    """An assignment whose heaviest weights fit; None if the solver found none; `NoPlanError` if there is none.

    The program leaves out all that has somewhere unlimited to go, the lightest units, and any tensor but those of
    the running node. So it asks less than a plan must meet, and its "no" is a proof.
    """
    room, sizes = problem.weight_room, problem.topology.weight_bytes
    usable = {
        allowed: [each for each in allowed if problem.instances[each].device.max_subgraphs != 0]
        for allowed in set(problem.allowed)
    }
    unlimited = {allowed: [each for each in own if room[each] == math.inf] for allowed, own in usable.items()}
    units = [unit for unit in problem.units if not unlimited[problem.allowed[unit[0]]]]
    units.sort(key=lambda unit: -problem.topology.weight_bytes_of(unit))
    program = IntegerProgram()
    loaded: list[dict[int, int]] = [{} for _ in room]
    tensors = [program.variable(most=math.inf) for _ in room]
    choices: dict[int, dict[int, int]] = {}
    for rank, unit in enumerate(units[: max(1, _MOST_CHOICES // len(room))]):
        choices[rank] = {each: program.variable(is_integer=True) for each in usable[problem.allowed[unit[0]]]}
        program.require(dict.fromkeys(choices[rank].values(), 1.0), least=1, most=1)
        working = max(map(problem.topology.working_bytes, unit))
        for instance, choice in choices[rank].items():
            for weight in problem.topology.weights_of(unit):
                if weight not in loaded[instance]:
                    loaded[instance][weight] = program.variable(is_integer=True)
                program.require({choice: 1.0, loaded[instance][weight]: -1.0}, most=0)
            if (limit := problem.instances[instance].device.max_memory_bytes) is not None:
                program.require({choice: working / (limit + 0.5), tensors[instance]: -1.0}, most=0)
    for instance, weights in enumerate(loaded):
        device = problem.instances[instance].device
        for limit, live in ((device.max_weight_bytes, {}), (device.max_memory_bytes, {tensors[instance]: 1.0})):
            if limit is not None:
                # Half a byte more keeps rounding from refusing an exact fit.
                program.require(
                    {each: sizes[weight] / (limit + 0.5) for weight, each in weights.items()} | live, most=1
                )
    outcome = program.solve(max(1.0, problem.options["effort"]), clock)
    if outcome.is_infeasible:
        raise NoPlanError("no-plan-exists", "The solver proved that no way of dealing out the weights fits.", "devices")
    if outcome.values is None:
        return None
    decided = {
        node: instance
        for rank, options in choices.items()
        for instance, choice in options.items()
        if outcome.values[choice] > 0.5
        for node in units[rank]
    }
    assignment: list[int] = []
    for node, allowed in enumerate(problem.allowed):
        last = assignment[-1] if assignment and assignment[-1] in allowed else allowed[0]
        assignment.append(decided.get(node, unlimited[allowed][0] if unlimited[allowed] else last))
    return assignment
