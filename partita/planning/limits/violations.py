"""The limits that every plan must keep, and the check of a layout against them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from partita.basics.errors import printable, quoted
from partita.basics.quantities import size
from partita.devices.spec import Device
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.plan import MoveReason
from partita.planning.simulation.in_flight import fewest_conceivable, requests_in_flight
from partita.planning.simulation.memory import Memory, plan_memory, weight_bytes
from partita.planning.simulation.simulator import simulate


@dataclass(frozen=True, slots=True)
class Violation:
    limit: str
    """A key of `LIMITS`."""
    instance: int
    excess: int
    """By how many bytes, nodes or subgraphs the limit is missed."""
    nodes: Sequence[int] = ()
    """The split group, the small subgraph, or the nodes at which live tensors alone are over the limit."""

    def describe(self, problem: IndexedProblem) -> str:
        if self.limit == "group":
            return f"{problem.group_title(self.nodes)} is on several instances"
        name = printable(problem.instances[self.instance].name)
        if self.limit == "min_subgraph_size":
            return f"the subgraph of {quoted(problem.nodes[self.nodes[0]].name)} is below {name}'s min_subgraph_size"
        return f"{name} is over its {self.limit} by {self.excess:,}"


@dataclass(frozen=True, slots=True)
class Limit:
    """One kind of limit. A device's field that caps an amount needs only `usage`."""

    reason: MoveReason
    """What a plan says of a node that this limit moved."""
    usage: Callable[[IndexedProblem, Layout], Mapping[int, int]] | None = None
    """Gives the amount that each instance has, for a limit that caps one."""
    check: Callable[[IndexedProblem, Layout], list[Violation]] | None = None
    """Finds the violations, in place of comparing `usage` with the device's field."""


def violations(problem: IndexedProblem, layout: Layout) -> list[Violation]:
    """Each limit that `layout` breaks. It takes support and the running order for granted."""
    found = []
    for name, limit in LIMITS.items():
        if limit.check:
            found += limit.check(problem, layout)
        elif limit.usage and (caps := _caps(problem, name)):
            used = limit.usage(problem, layout)
            found += [Violation(name, at, used[at] - caps[at]) for at in used if at in caps and used[at] > caps[at]]
    return found


def caps_of(device: Device) -> dict[str, int]:
    """The values of those of the device's fields that cap an amount, by name."""
    values = {name: getattr(device, name) for name, limit in LIMITS.items() if limit.usage}
    return {name: value for name, value in values.items() if value is not None}


def peak_usage(problem: IndexedProblem, layout: Layout, device_index: int, cap: str) -> int:
    """The most that one of the device's instances has of what the field `cap` counts."""
    usage = LIMITS[cap].usage
    assert usage
    used = usage(problem, layout)
    return max((used[at] for at in used if problem.instances[at].device_index == device_index), default=0)


def amount_text(cap: str, amount: int) -> str:
    return size(amount) if cap.endswith("_bytes") else str(amount)


def is_supported(problem: IndexedProblem, layout: Layout) -> bool:
    """Whether each node may run where it is. In a layout that was made for another problem, it may not."""
    return all(instance in problem.allowed[node] for instance, nodes in layout for node in nodes)


def is_bound_to_device(problem: IndexedProblem, subgraph: Subgraph) -> bool:
    """Whether one of the subgraph's nodes may run on no other device. The minimum size then gives way."""
    devices = problem.allowed_devices
    return any(len(devices[node]) == 1 for node in subgraph.nodes)


def _caps(problem: IndexedProblem, name: str) -> dict[int, int]:
    """The value of a device's field, for each instance that has one."""
    instances = enumerate(problem.instances)
    return {at: cap for at, instance in instances if (cap := getattr(instance.device, name)) is not None}


def _split_groups(problem: IndexedProblem, layout: Layout) -> list[Violation]:
    assignment = assignment_of(layout) if problem.topology.groups else []
    return [
        Violation("group", assignment[members[0]], 1, members)
        for members in problem.topology.groups
        if len({assignment[node] for node in members}) > 1
    ]


def _weight_bytes(problem: IndexedProblem, layout: Layout) -> dict[int, int]:
    return dict(enumerate(weight_bytes(problem, layout)))


def _peak_bytes(problem: IndexedProblem, layout: Layout) -> dict[int, int]:
    timing = simulate(problem, layout)
    memory = plan_memory(problem, layout, timing, requests_in_flight(timing, problem.objective))
    return {at: memory.peak_bytes(at) for at in range(len(problem.instances))}


def _overfull_memory(problem: IndexedProblem, layout: Layout) -> list[Violation]:
    caps = _caps(problem, "max_memory_bytes")
    if not caps:
        return []
    timing = simulate(problem, layout)
    # Simulating the stream is slow, and more requests in flight can only take more memory.
    fewest = fewest_conceivable(timing, problem.objective)
    found = _over(caps, layout, plan_memory(problem, layout, timing, fewest))
    if found or (in_flight := requests_in_flight(timing, problem.objective)) == fewest:
        return found
    return _over(caps, layout, plan_memory(problem, layout, timing, in_flight))


def _over(caps: Mapping[int, int], layout: Layout, memory: Memory) -> list[Violation]:
    over = {at: cap for at, cap in caps.items() if memory.peak_bytes(at) > cap}
    crowded: dict[int, list[int]] = {instance: [] for instance in over}
    for instance, nodes in layout:
        if instance in over:
            crowded[instance] += [node for node in nodes if memory.live_at_node[node] > over[instance]]
    return [Violation("max_memory_bytes", at, memory.peak_bytes(at) - cap, crowded[at]) for at, cap in over.items()]


def _small_subgraphs(problem: IndexedProblem, layout: Layout) -> list[Violation]:
    found = []
    for subgraph in layout:
        missing = problem.instances[subgraph.instance].min_subgraph_size - len(subgraph.nodes)
        if missing > 0 and subgraph.nodes and not is_bound_to_device(problem, subgraph):
            found.append(Violation("min_subgraph_size", subgraph.instance, missing, subgraph.nodes))
    return found


def _subgraph_counts(problem: IndexedProblem, layout: Layout) -> dict[int, int]:
    return Counter(subgraph.instance for subgraph in layout)


LIMITS = {
    "group": Limit("group", check=_split_groups),
    "max_weight_bytes": Limit("out-of-memory", usage=_weight_bytes),
    "max_memory_bytes": Limit("out-of-memory", usage=_peak_bytes, check=_overfull_memory),
    "min_subgraph_size": Limit("below-minimum-size", check=_small_subgraphs),
    "max_subgraphs": Limit("too-many-subgraphs", usage=_subgraph_counts),
}
"""Every limit, under the name of its field. Repair, the searches, errors, reasons and advice all read this table."""
