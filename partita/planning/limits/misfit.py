"""Says why no plan fits the limits, and proves it where a simple count can."""

import math
from collections.abc import Sequence

from partita.basics.errors import NoPlanError, printable, quoted
from partita.basics.quantities import size
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.limits.remedies import remedies
from partita.planning.limits.violations import caps_of

_MOST_LIMITS_SHOWN = 8


def explain_misfit(problem: IndexedProblem, partitioner_name: str, error: NoPlanError) -> NoPlanError:
    """`error` with the limits, the largest node, and remedies that were tried and work.

    Its code is "no-plan-exists" where that is proved, here or by the strategy, and otherwise "no-plan-found".
    """
    confined = _confined(problem)
    too_large = _too_large(problem, confined)
    proof = too_large or _too_many(problem, confined)
    if proof or error.code == "no-plan-exists":
        code, lines = "no-plan-exists", [f"No plan exists. {proof or error.message}"]
    else:
        other = "" if partitioner_name == "cost-based" else " One may still exist: try the cost-based partitioner."
        code, lines = "no-plan-found", [f"{printable(partitioner_name)} found no plan. {error.message}{other}"]
    limits = [
        f"{printable(device.name)} has {name} {cap:,}"
        for device in problem.devices.devices
        for name, cap in caps_of(device).items()
    ]
    if limits:
        more = "; and more" if len(limits) > _MOST_LIMITS_SHOWN else ""
        lines.append(f"Limits: {'; '.join(limits[:_MOST_LIMITS_SHOWN])}{more}.")
    weight, largest = confined[0] if confined else (0, ())
    if weight and not too_large:
        named = _named(problem, largest)
        lines.append(f"The largest that must fit and can't be divided is {named}, with {size(weight)} of weights.")
    if found := remedies(problem):
        lines.append(f"It fits with {', or '.join(found)}.")
    return NoPlanError(code, "\n".join(lines), "devices", None if proof else error.node)


def _confined(problem: IndexedProblem) -> list[tuple[int, Sequence[int]]]:
    """The nodes and groups that only instances with a limit may run, each with its weights' size, heaviest first."""
    room = problem.weight_room
    limited = {allowed for allowed in set(problem.allowed) if all(room[instance] < math.inf for instance in allowed)}
    units = [unit for unit in problem.units if problem.allowed[unit[0]] in limited]
    return sorted(((problem.topology.weight_bytes_of(unit), unit) for unit in units), key=lambda each: -each[0])


def _named(problem: IndexedProblem, unit: Sequence[int]) -> str:
    node = problem.nodes[unit[0]]
    return problem.group_title(unit) if len(unit) > 1 else f"node {quoted(node.name)} ({printable(node.op)})"


def _too_large(problem: IndexedProblem, confined: list[tuple[int, Sequence[int]]]) -> str | None:
    """A sentence about a node or group that no instance could hold even alone, if there is one."""
    room, topology = problem.weight_room, problem.topology
    memory = [math.inf if (limit := each.device.max_memory_bytes) is None else limit for each in problem.instances]
    offers = {allowed: {(room[each], memory[each]) for each in allowed} for allowed in set(problem.allowed)}
    for weights, unit in confined:
        tensors = max(topology.state_bytes(unit), *map(topology.working_bytes, unit))
        enough = [in_all for for_weights, in_all in offers[problem.allowed[unit[0]]] if weights <= for_weights]
        if all(weights + tensors > in_all for in_all in enough):
            needs = f"{size(weights)} of weights{f' and {size(tensors)} of tensors' if enough else ''}"
            return f"The {_named(problem, unit)} has {needs}. It can't be divided, and no instance can hold it."
    return None


def _too_many(problem: IndexedProblem, confined: list[tuple[int, Sequence[int]]]) -> str | None:
    """A sentence about weights that all the instances which may run them can't hold together, if there are any."""
    room = problem.weight_room
    by_choice: dict[frozenset[int], list[int]] = {}
    choices = {allowed: frozenset(allowed) for allowed in set(problem.allowed)}
    for _, unit in confined:
        by_choice.setdefault(choices[problem.allowed[unit[0]]], []).extend(unit)
    for choice in by_choice:
        inside = [node for other, nodes in by_choice.items() if other <= choice for node in nodes]
        needed = problem.topology.weight_bytes_of(inside)
        if needed > (available := sum(room[instance] for instance in choice)):
            names = ", ".join(dict.fromkeys(printable(problem.instances[each].device.name) for each in sorted(choice)))
            return f"{size(needed)} of weights may run only on {names}, with room for {size(available)} in all."
    return None
