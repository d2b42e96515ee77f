"""Says why nothing fits, and what would."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from devices.spec import Device, DeviceList
from modelgraph.errors import NoPlanError, PartitaError, printable, quoted
from modelgraph.quantities import size
from partitioners.fitting import fit
from partitioners.packing import units_of, weight_room, weights_of
from partitioners.problem import Problem

_BYTE_LIMITS = ("max_weight_bytes", "max_memory_bytes")
_MOST_INSTANCES = 256


def explain_misfit(problem: Problem, partitioner_name: str, error: NoPlanError) -> NoPlanError:
    """`error` with the limits, the largest node, and remedies that were tried and work.

    Its code is "no-plan-exists" where that is proved, here or by the strategy, and otherwise "no-plan-found".
    """
    proof = _proof(problem)
    if proof or error.code == "no-plan-exists":
        code, lines = "no-plan-exists", [f"No plan exists. {proof or error.message}"]
    else:
        other = "" if partitioner_name == "cost-based" else " One may still exist: try the cost-based partitioner."
        code, lines = "no-plan-found", [f"{printable(partitioner_name)} found no plan. {error.message}{other}"]
    limits = [
        f"{printable(device.name)} has {name} {value:,}"
        for device in problem.devices.devices
        for name in (*_BYTE_LIMITS, "max_subgraphs")
        if (value := getattr(device, name)) is not None
    ]
    if limits:
        lines.append(f"Limits: {'; '.join(limits)}.")
    largest = max(units_of(problem), key=lambda unit: _weight(problem, unit), default=())
    if _weight(problem, largest):
        lines.append(f"The largest that can't be divided is {_named(problem, largest)}.")
    remedies = [remedy for index in range(len(problem.devices.devices)) for remedy in _remedies(problem, index)]
    lines.append(f"It fits with {', or '.join(remedies) or 'a fallback device that has no limits'}.")
    return NoPlanError(code, "\n".join(lines), "devices")


def _weight(problem: Problem, nodes: Sequence[int]) -> int:
    return sum(problem.topology.weight_bytes[weight] for weight in weights_of(problem, nodes))


def _named(problem: Problem, unit: Sequence[int]) -> str:
    node = problem.nodes[unit[0]]
    name = f"group {quoted(node.group or '')}" if len(unit) > 1 else f"node {quoted(node.name)} ({printable(node.op)})"
    return f"{name}, with {size(_weight(problem, unit))} of weights"


def _proof(problem: Problem) -> str | None:
    """Why no strategy could succeed, if one node or a sum of weights shows it."""
    room, topology = weight_room(problem), problem.topology
    by_choice: dict[tuple[int, ...], list[int]] = {}
    for unit in units_of(problem):
        allowed = problem.allowed[unit[0]]
        by_choice.setdefault(allowed, []).extend(unit)
        weights = _weight(problem, unit)
        tensors = max(sum(topology.tensor_bytes[t] for t in topology.reads[n] + topology.writes[n]) for n in unit)
        limits = [problem.instances[instance].device.max_memory_bytes for instance in allowed]
        if all(weights > room[instance] for instance in allowed):
            return f"No instance that may run {_named(problem, unit)}, can hold them."
        if all(limit is not None and weights + tensors > limit for limit in limits):
            return f"No instance that may run {_named(problem, unit)}, can hold them and {size(tensors)} of tensors."
    for choice in by_choice:
        confined = [node for other, nodes in by_choice.items() if set(other) <= set(choice) for node in nodes]
        needed, available = _weight(problem, confined), sum(room[instance] for instance in choice)
        if needed > available:
            names = ", ".join(dict.fromkeys(printable(problem.instances[each].device.name) for each in choice))
            return f"{size(needed)} of weights may run only on {names}, with room for {size(available)} in all."
    return None


def _remedies(problem: Problem, index: int) -> Iterator[str]:
    device = problem.devices.devices[index]
    name = printable(device.name)
    limits = [limit for limit in (*_BYTE_LIMITS, "max_subgraphs") if getattr(device, limit) is not None]

    def fits(changes: dict[str, Any]) -> bool:
        devices: list[Device] = list(problem.devices.devices)
        devices[index] = device.model_copy(update=changes)
        try:
            changed = problem.with_devices(DeviceList.model_construct(devices=devices))
            fit(changed, [allowed[0] for allowed in changed.allowed])
        except PartitaError:
            return False
        return True

    for limit in limits:
        if fits({limit: None}):
            value = _least(getattr(device, limit), 2**62, lambda value, limit=limit: fits({limit: value}))  # type: ignore[misc]
            if value is not None:
                yield f"{limit}: {value} on {name}"
    if len(limits) > 1 and not any(fits({limit: None}) for limit in limits) and fits(dict.fromkeys(limits)):
        yield f"no {' and no '.join(limits)} on {name}"
    if limits and (count := _least(device.count, _MOST_INSTANCES, lambda value: fits({"count": value}))):
        yield f"count: {count} on {name}"
    if device.last_resort and fits({"last_resort": False}):
        yield f"no last_resort on {name}"


def _least(failing: int, most: int, works: Callable[[int], bool]) -> int | None:
    """A value up to `most` that works, within 1% of one that doesn't: by doubling, then halving."""
    working = min(most, max(1, 2 * failing))
    while not works(working):
        if working >= most:
            return None
        failing, working = working, min(most, working * (2 if working < 4 else 4))
    while working - failing > max(1, math.floor(working / 100)):
        middle = (failing + working) // 2
        failing, working = (failing, middle) if works(middle) else (middle, working)
    return working
