"""Turns a wish for each node's instance into a layout that keeps every limit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from modelgraph.errors import NoPlanError
from partitioners.grouping import group
from partitioners.layout import Layout, Subgraph
from partitioners.limits import Violation, is_bound_to_device, violations
from partitioners.memory import plan_memory, weight_bytes
from partitioners.packing import pack, weight_room, weights_of
from partitioners.plan import MoveReason
from partitioners.problem import Problem
from partitioners.simulator import simulate

# Each round takes O(N + E). Past this many, each takes whole instances from the nodes at fault, which soon ends it.
_PATIENT_ROUNDS = 24


@dataclass(frozen=True, slots=True)
class Fitted:
    layout: Layout
    moves: Mapping[int, tuple[int, MoveReason]] = field(default_factory=dict)
    """For each node that didn't get its wish: the instance that it wished for, and why not."""


def fit(problem: Problem, preferred: Sequence[int]) -> Fitted:
    """Pack, group and check; take away what broke a limit, and repeat.

    Nodes only ever lose candidates, so this ends. Each round groups afresh, so a move can't leave a cycle.
    """
    repair = _Repair(problem)
    rounds = 0
    while True:
        needs_packing = repair.barred or problem.topology.groups or min(repair.room) < math.inf
        assignment = pack(problem, preferred, repair.room, repair.barred) if needs_packing else preferred
        layout = group(problem, assignment)
        broken = violations(problem, layout)
        if not broken:
            return Fitted(layout, repair.moves(preferred, assignment))
        rounds += 1
        if not repair.answer(broken, layout, is_patient=rounds <= _PATIENT_ROUNDS):
            cause = broken[0].describe(problem)
            raise NoPlanError("no-plan-found", f"The nodes can't move elsewhere, and {cause}.", "devices")


class _Repair:
    """What has been taken away so far: room from instances, and instances from nodes."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._leader = {node: members[0] for members in problem.topology.groups for node in members}
        self.room = weight_room(problem)
        self.barred: dict[int, dict[int, MoveReason]] = {}
        self._bar_oversized_nodes()

    def _bar_oversized_nodes(self) -> None:
        problem, topology = self._problem, self._problem.topology
        limits = [instance.device.max_memory_bytes for instance in problem.instances]
        limited = [(instance, limit) for instance, limit in enumerate(limits) if limit is not None]
        for node in range(len(problem.nodes) if limited else 0):
            size = sum(topology.tensor_bytes[tensor] for tensor in topology.reads[node] + topology.writes[node])
            size += sum(topology.weight_bytes[weight] for weight in weights_of(problem, [node]))
            self._bar([node], [instance for instance, limit in limited if size > limit], "out-of-memory")

    def answer(self, broken: list[Violation], layout: Layout, is_patient: bool) -> bool:
        """Take something away for each violation. False if there is nothing left to take."""
        # Spilling changes the subgraphs, so their sizes are judged only once memory is settled.
        crowded = [violation for violation in broken if violation.limit == "max_memory_bytes"]
        changed = False
        for violation in crowded or broken:
            own = [] if is_patient and violation.nodes else [s for s in layout if s.instance == violation.instance]
            if violation.limit == "max_memory_bytes":
                changed |= self._relieve(violation, layout, own, is_patient)
            elif violation.limit == "max_subgraphs":
                changed |= self._thin_out(violation, own)
            else:
                device = self._problem.instances[violation.instance].device_index
                twins = [index for index, each in enumerate(self._problem.instances) if each.device_index == device]
                changed |= self._bar(violation.nodes, twins, "below-minimum-size")
        return changed

    def _relieve(self, violation: Violation, layout: Layout, own: list[Subgraph], is_patient: bool) -> bool:
        instance = violation.instance
        if violation.nodes and is_patient:
            return self._bar(violation.nodes, [instance], "out-of-memory")
        weights = weight_bytes(self._problem, layout)[instance]
        if weights and is_patient:
            memory = plan_memory(self._problem, layout, simulate(self._problem, layout), 1)
            # A weight that several subgraphs load frees more than its size.
            fewer = max(0, weights - math.ceil(violation.excess * weights / memory.loaded_weight_bytes[instance]))
            self.room[instance] = fewer
            return True
        nodes = [node for subgraph in own for node in subgraph.nodes]
        return self._bar(nodes[len(nodes) // 2 :], [instance], "out-of-memory") or self._bar(
            nodes, [instance], "out-of-memory"
        )

    def _thin_out(self, violation: Violation, own: list[Subgraph]) -> bool:
        """Give up the subgraphs that do the least work."""
        node_ms = self._problem.instances[violation.instance].node_ms
        own.sort(key=lambda each: (is_bound_to_device(self._problem, each), sum(node_ms[node] for node in each.nodes)))
        nodes = [node for subgraph in own[: violation.excess] for node in subgraph.nodes]
        return self._bar(nodes, [violation.instance], "too-many-subgraphs")

    def _bar(self, nodes: Iterable[int], instances: Sequence[int], reason: MoveReason) -> bool:
        """Keep `nodes` off `instances`, but for those that would have nowhere to go."""
        changed = False
        for node in nodes if instances else ():
            leader = self._leader.get(node, node)
            before = self.barred.get(leader, {})
            after: dict[int, MoveReason] = {**dict.fromkeys(instances, reason), **before}
            if len(after) > len(before) and not after.keys() >= set(self._problem.allowed[node]):
                self.barred[leader] = after
                changed = True
        return changed

    def moves(self, preferred: Sequence[int], assignment: Sequence[int]) -> dict[int, tuple[int, MoveReason]]:
        found: dict[int, tuple[int, MoveReason]] = {}
        for node, (wish, instance) in enumerate(zip(preferred, assignment, strict=True)):
            if wish != instance:
                leader = self._leader.get(node, node)
                otherwise: MoveReason = "out-of-memory" if wish == preferred[leader] else "group"
                found[node] = (wish, self.barred.get(leader, {}).get(wish, otherwise))
        return found
