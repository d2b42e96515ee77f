"""Turns each node's preferred instance into a layout that keeps every limit."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from partita.basics.errors import NoPlanError
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout, Subgraph
from partita.planning.limits.first_fit import pack
from partita.planning.limits.violations import LIMITS, Violation, is_bound_to_device, violations
from partita.planning.plan import MoveReason
from partita.planning.subgraph_groups import group

# Each round takes O(N + E), so their number must not grow with the graph. The first ones move the least that might
# do. The next take half of an instance's nodes off its device, and the last all that can go. More of the first kind
# keep more nodes where they were wanted, and take longer.
_GENTLE_ROUNDS = 24
_HALVING_ROUNDS = 36
_MOST_ROUNDS = 48
# Subgraphs may merge where they land, so the first rounds move them by one instance only.
_STEPWISE_ROUNDS = 8
# Requests in flight multiply the tensors, and a spill may leave few in flight: so room goes a part at a time.
_LEAST_ROOM_KEPT = 0.8


@dataclass(frozen=True, slots=True)
class Fitted:
    layout: Layout
    moves: Mapping[int, tuple[int, MoveReason]] = field(default_factory=dict)
    """For each node that is not on its preferred instance: that instance, and the reason."""


def fit(problem: IndexedProblem, preferred: Sequence[int], may_repeat: Callable[[], bool] = lambda: True) -> Fitted:
    """A layout near the `preferred` instances that keeps every limit.

    Each round packs the nodes by first fit, groups them and checks the limits. For each one that is broken, it lowers
    the instance's room or bars some nodes from it. Grouping afresh means that no move can leave a cycle. It gives up
    when `may_repeat` says no.
    """
    repair = _Repair(problem, preferred)
    for rounds in count(1):
        assignment = repair.assignment()
        layout = group(problem, assignment)
        broken = violations(problem, layout)
        if not broken:
            return Fitted(layout, repair.moves(assignment))
        is_spent = rounds >= _MOST_ROUNDS + len(problem.devices.devices)
        if is_spent or not may_repeat() or not repair.respond(broken, layout, rounds):
            break
    raise NoPlanError("no-plan-found", f"The nodes can't move elsewhere, and {broken[0].describe(problem)}.", "devices")


class _Repair:
    """What has been taken away so far: room from instances, and instances from nodes."""

    def __init__(self, problem: IndexedProblem, preferred: Sequence[int]) -> None:
        self._problem = problem
        self._preferred = preferred
        self._leader = {node: members[0] for members in problem.topology.groups for node in members}
        self._twins = problem.twins
        self._room = list(problem.weight_room)
        self._choices = list(problem.allowed)
        self._is_narrowed = False
        self._reasons: dict[int, MoveReason] = {}
        self._bar_oversized_nodes()

    def assignment(self) -> Sequence[int]:
        if self._is_narrowed or self._leader or min(self._room) < math.inf:
            return pack(self._problem, self._preferred, self._room, self._choices)
        return self._preferred

    def _bar_oversized_nodes(self) -> None:
        problem, topology = self._problem, self._problem.topology
        limits = {
            twins: limit
            for twins, instance in zip(self._twins, problem.instances, strict=True)
            if (limit := instance.device.max_memory_bytes) is not None
        }
        sizes = [
            topology.working_bytes(node) + topology.bytes_of_weights(topology.weights[node])
            for node in range(len(problem.nodes) if limits else 0)
        ]
        for twins, limit in limits.items():
            self._bar([node for node, size in enumerate(sizes) if size > limit], twins, "out-of-memory")

    def respond(self, broken: list[Violation], layout: Layout, rounds: int) -> bool:
        """Take room or choices away for each violation. False if there is nothing left to take."""
        held: list[list[Subgraph]] = [[] for _ in self._twins]
        for subgraph in layout:
            held[subgraph.instance].append(subgraph)
        # Spilling changes the subgraphs, so their sizes are judged only once memory is settled.
        broken = [violation for violation in broken if violation.limit == "max_memory_bytes"] or broken
        if rounds > _HALVING_ROUNDS:
            faults = {self._twins[violation.instance]: LIMITS[violation.limit].reason for violation in broken}
            if sum(self._bar(range(len(self._choices)), twins, reason) for twins, reason in faults.items()):
                return True
        changed = False
        for violation in broken:
            if violation.limit == "max_memory_bytes":
                changed |= self._free_memory(violation, held[violation.instance], rounds <= _GENTLE_ROUNDS)
            elif violation.limit == "max_subgraphs":
                changed |= self._drop_subgraphs(violation, held, rounds <= _STEPWISE_ROUNDS)
            elif violation.nodes:
                changed |= self._bar(violation.nodes, self._twins[violation.instance], LIMITS[violation.limit].reason)
            else:
                changed |= self._halve(violation, held[violation.instance])
        return changed

    def _free_memory(self, violation: Violation, own: list[Subgraph], is_gentle: bool) -> bool:
        """Relieve an instance that is over its memory limit, by moving its largest tensors or some of its weights."""
        problem, instance = self._problem, violation.instance
        nodes = [node for subgraph in own for node in subgraph.nodes]
        if not is_gentle and self._bar(nodes[len(nodes) // 2 :], self._twins[instance], "out-of-memory"):
            return True
        if violation.nodes and self._bar(violation.nodes, [instance], "out-of-memory"):
            return True
        if not violation.nodes and (weights := problem.topology.weight_bytes_of(nodes)):
            # A weight that several subgraphs load frees more than its size.
            loaded = sum(problem.topology.weight_bytes_of(subgraph.nodes) for subgraph in own)
            least = int(weights * _LEAST_ROOM_KEPT) if is_gentle and problem.objective.is_streamed else 0
            self._room[instance] = max(least, weights - math.ceil(violation.excess * weights / loaded))
            return True
        return self._halve(violation, own)

    def _halve(self, violation: Violation, own: list[Subgraph]) -> bool:
        """Bar the later half of the instance's nodes from it, or all if those can't go. This works for any limit."""
        nodes = [node for subgraph in own for node in subgraph.nodes]
        instance, reason = [violation.instance], LIMITS[violation.limit].reason
        return self._bar(nodes[len(nodes) // 2 :], instance, reason) or self._bar(nodes, instance, reason)

    def _drop_subgraphs(self, violation: Violation, held: list[list[Subgraph]], is_stepwise: bool) -> bool:
        """Keep the instance's longest subgraphs, and send the rest to the next instance or its device's others."""
        problem, instance = self._problem, violation.instance
        node_ms, most = problem.instances[instance].node_ms, len(held[instance]) - violation.excess
        ranked = sorted(
            held[instance], key=lambda each: (is_bound_to_device(problem, each), sum(node_ms[n] for n in each.nodes))
        )
        surplus = ranked[: violation.excess]
        last = instance + 1 if is_stepwise else self._twins[instance].stop
        changed = False
        for taker in range(instance + 1, last + 1):
            share = len(surplus) if taker == last else min(len(surplus), most - len(held[taker]))
            nodes = [node for _ in range(share) for node in surplus.pop().nodes]
            changed |= self._bar(nodes, range(instance, taker), "too-many-subgraphs")
        return changed

    def _bar(self, nodes: Iterable[int], instances: Collection[int], reason: MoveReason) -> bool:
        """Keep `nodes` off `instances`, but for those that would have nowhere to go."""
        narrowed: dict[tuple[int, ...], tuple[int, ...]] = {}
        changed = False
        for node in nodes:
            leader = self._leader.get(node, node)
            before = self._choices[leader]
            if before not in narrowed:
                narrowed[before] = tuple(instance for instance in before if instance not in instances)
            if 0 < len(narrowed[before]) < len(before):
                self._choices[leader] = narrowed[before]
                self._is_narrowed = changed = True
                if self._preferred[leader] in instances:
                    self._reasons.setdefault(leader, reason)
        return changed

    def moves(self, assignment: Sequence[int]) -> dict[int, tuple[int, MoveReason]]:
        found: dict[int, tuple[int, MoveReason]] = {}
        for node, (wanted, instance) in enumerate(zip(self._preferred, assignment, strict=True)):
            if wanted != instance:
                leader = self._leader.get(node, node)
                is_led = wanted != self._preferred[leader]
                found[node] = (wanted, "group" if is_led else self._reasons.get(leader, "out-of-memory"))
        return found
