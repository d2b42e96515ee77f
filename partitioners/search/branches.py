"""Finds a graph's branches, from whole towers down to single chains, and deals them out to instances."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from partita.basics.errors import NoPlanError
from partita.partitioners.search.contraction import Contraction, cluster_of
from partita.partitioners.search.ranking import Ranking
from partita.partitioners.search.timetable import joined, reordered
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.limits.first_fit import weight_room, weights_of
from partita.planning.limits.repair import fit
from partita.planning.problem import Problem
from partita.planning.subgraph_groups import group

# At each level, a side branch with less than this share of the work stays with its fork or its join.
_LEAST_SHARES = (0.0, *(4.0**-power for power in range(7, 0, -1)))
# Finer branches are laid out only if they promise this share of the time that coarser ones do.
_WORTHWHILE = 0.995
_MOST_COMPARED = 8


def offer_branches(ranking: Ranking) -> None:
    """Offer a layout for each level of branches that promises a gain, coarsest first."""
    problem = ranking.problem
    promised = math.inf
    for branches in reversed(list(_levels(problem))):
        dealer = _Dealer(problem, branches)
        if dealer.deal() and dealer.latency_ms < promised * _WORTHWHILE:
            promised = dealer.latency_ms
            if not _offer(ranking, group(problem, dealer.assignment), branches):
                with suppress(NoPlanError):
                    _offer(ranking, fit(problem, dealer.assignment).layout, branches)


def _offer(ranking: Ranking, grouped: Layout, branches: Sequence[Sequence[int]]) -> bool:
    """Offer `grouped` as it is, and cut at its forks and joins. False if neither keeps the limits."""
    problem = ranking.problem
    is_valid = not ranking.offer(grouped).broken
    if problem.objective == "latency" and len(set(assignment_of(grouped))) > 1:
        branch_of = cluster_of(branches).__getitem__
        cut = [
            Subgraph(instance, list(part))
            for instance, nodes in grouped
            for _, part in groupby(sorted(nodes, key=branch_of), key=branch_of)
        ]
        is_valid |= not ranking.offer(joined(problem, reordered(problem, cut))).broken
    return is_valid


def _levels(problem: Problem) -> Iterator[list[list[int]]]:
    contraction = _Branching(problem)
    total, count = sum(contraction.ms), 0
    for share in _LEAST_SHARES:
        contraction.contract(share * total)
        if len(contraction.members) != count:
            count = len(contraction.members)
            yield contraction.clusters()


class _Branching(Contraction):
    """Merges what gives up the least parallel work: chains first, then ever longer side branches."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.topology)
        self.ms = [problem.instances[allowed[0]].node_ms[node] for node, allowed in enumerate(problem.allowed)]

    def loss(self, tail: int, head: int) -> float:
        return min(self._loss(tail, head, self.before, self.after), self._loss(head, tail, self.after, self.before))

    def _loss(self, side: int, main: int, behind: list[dict[int, int]], ahead: list[dict[int, int]]) -> float:
        """Of giving `side` to `main`, if that is all that lies ahead of it."""
        if len(ahead[side]) > 1:
            return math.inf
        others = behind[main]
        # Edges that only skip over `side`, as a residual connection does, lead to no parallel work.
        if len(others) <= _MOST_COMPARED and all(each == side or each in behind[side] for each in others):
            return 0.0
        # The light end of a tower waits until the tower is whole.
        return math.inf if any(len(ahead[each]) == 1 for each in behind[side]) else self.ms[side]

    def absorb(self, kept: int, gone: int) -> None:
        self.ms[kept] += self.ms[gone]


class _Dealer:
    """Gives each branch, longest way to go first, to the instance that would end it soonest.

    This is HEFT (Topcuoglu et al., 2002) in O(N x instances). A branch leaves its first device only to avoid a wait,
    and its nodes that the chosen instance can't take go to the first device that can.
    """

    def __init__(self, problem: Problem, branches: Sequence[Sequence[int]]) -> None:
        self._problem = problem
        self._branches = branches
        self._free = [0.0] * len(problem.instances)
        self._room = weight_room(problem)
        self._is_limited = min(self._room) < math.inf
        self._held: list[set[int]] = [set() for _ in problem.instances]
        self._sets = {allowed: frozenset(allowed) for allowed in set(problem.allowed)}
        self._mates = {node: members for members in problem.topology.groups for node in members}
        self._end = [0.0] * len(problem.nodes)
        self.assignment = [-1] * len(problem.nodes)
        self.latency_ms = 0.0

    def deal(self) -> bool:
        """False if some node found no room."""
        return all(self._place(self._branches[branch]) for branch in self._by_way_to_go())

    def _by_way_to_go(self) -> list[int]:
        problem, branch_of = self._problem, cluster_of(self._branches)
        way_to_go = [0.0] * len(self._branches)
        for branch in reversed(range(len(self._branches))):
            nodes = self._branches[branch]
            way_to_go[branch] += sum([problem.instances[problem.allowed[node][0]].node_ms[node] for node in nodes])
            for earlier in {branch_of[before] for node in nodes for before in problem.topology.predecessors[node]}:
                way_to_go[earlier] = max(way_to_go[earlier], way_to_go[branch])
        return sorted(range(len(way_to_go)), key=lambda branch: -way_to_go[branch])

    def _place(self, nodes: Sequence[int]) -> bool:
        problem, topology = self._problem, self._problem.topology
        own = set(nodes)
        inputs = {tensor for node in nodes for tensor in topology.reads[node] if topology.writer[tensor] not in own}
        sources = {topology.writer[tensor] for tensor in inputs} - {NO_WRITER}
        ready = max([self._end[source] for source in sources], default=0.0)
        near = {self.assignment[source] for source in sources}
        queues = {
            allowed: sorted(allowed, key=lambda each: (problem.instances[each].device_index, self._free[each]))
            for allowed in {problem.allowed[node] for node in nodes}
        }
        weights = weights_of(problem, nodes) if self._is_limited else set()
        lanes = sorted(set().union(*queues))
        first = problem.instances[lanes[0]].device_index
        preferred = [lane for lane in lanes if problem.instances[lane].device_index == first]
        if any(self._free[lane] <= ready and self._has_room(lane, weights) for lane in preferred):
            lanes = preferred
        options = []
        for lane in self._distinct(lanes, near, [self._sets[allowed] for allowed in queues], weights):
            if where := self._spread(nodes, lane, queues):
                end, busy = self._estimate(nodes, where, sorted(inputs), ready)
                options.append((end, lane not in near, lane, where, busy))
        if not options:
            return False
        end, _, lane, where, busy = min(options)
        for instance, ms in busy.items():
            # Other branches' nodes can run in the gaps that this one leaves on a helping instance.
            self._free[instance] = end if instance == lane else self._free[instance] + ms
        for node, instance in zip(nodes, where, strict=True):
            self._end[node] = end
            for mate in self._mates.get(node, (node,)) if self.assignment[node] < 0 else ():
                self.assignment[mate] = instance
                if self._is_limited:
                    self._room[instance] -= self._new_bytes(instance, weights_of(problem, [mate]))
                    self._held[instance].update(topology.weights[mate])
        self.latency_ms = max(self.latency_ms, end)
        return True

    def _distinct(
        self, lanes: Sequence[int], near: set[int], choices: list[frozenset[int]], weights: set[int]
    ) -> list[int]:
        """Of instances that are alike to this branch, only the one that is free first."""
        kinds: dict[object, int] = {}
        for lane in sorted(lanes, key=self._free.__getitem__):
            device = self._problem.instances[lane].device_index
            kind = (device, self._has_room(lane, weights), *[lane in allowed for allowed in choices])
            kinds.setdefault(lane if lane in near else kind, lane)
        return list(kinds.values())

    def _new_bytes(self, instance: int, weights: set[int]) -> int:
        sizes = self._problem.topology.weight_bytes
        return sum([sizes[weight] for weight in weights - self._held[instance]])

    def _has_room(self, instance: int, weights: set[int]) -> bool:
        return self._room[instance] == math.inf or self._new_bytes(instance, weights) <= self._room[instance]

    def _spread(self, nodes: Sequence[int], lane: int, queues: dict[tuple[int, ...], list[int]]) -> list[int]:
        """Each node's instance, if the branch goes to `lane` and then along `queues`. Empty if one finds no room."""
        problem = self._problem
        choices: dict[tuple[int, ...], list[int]] = {}
        taken: dict[int, int] = {}
        decided: dict[int, int] = {}
        for node in nodes:
            if node in decided or self.assignment[node] >= 0:
                continue
            allowed, unit = problem.allowed[node], self._mates.get(node, (node,))
            if allowed not in choices:
                queue = choices[allowed] = queues[allowed].copy()
                if lane in self._sets[allowed]:
                    queue.insert(0, queue.pop(queue.index(lane)))
            queue = choices[allowed]
            weights = weights_of(problem, unit) if self._is_limited else set()
            for tried, instance in enumerate(queue):
                needed = taken.get(instance, 0) + self._new_bytes(instance, weights) if self._is_limited else 0
                if needed <= self._room[instance]:
                    taken[instance] = needed
                    decided.update(dict.fromkeys(unit, instance))
                    # The rest of the branch follows a node that spills to a twin, and isn't shuttled back.
                    if tried and problem.instances[instance].device is problem.instances[queue[0]].device:
                        queue.insert(0, queue.pop(tried))
                    break
            else:
                return []
        return [decided.get(node, self.assignment[node]) for node in nodes]

    def _estimate(
        self, nodes: Sequence[int], where: list[int], inputs: list[int], ready: float
    ) -> tuple[float, dict[int, float]]:
        """When the branch would end, and its time on each instance."""
        instances, topology = self._problem.instances, self._problem.topology
        busy = {instance: instances[instance].launch_ms for instance in where}
        for node, instance in zip(nodes, where, strict=True):
            busy[instance] += instances[instance].node_ms[node]
        main = max(busy, key=busy.__getitem__)
        start, moves = max(ready, self._free[main]), 0.0
        for tensor in inputs:
            source, size = topology.writer[tensor], topology.tensor_bytes[tensor]
            if source == NO_WRITER:
                moves += instances[main].move_ms(size)
            elif self.assignment[source] not in busy:
                moves += instances[main].move_ms(size) + instances[self.assignment[source]].move_ms(size)
            elif self._end[source] == start:
                # It carries on its source's subgraph.
                moves, start = moves - instances[main].launch_ms, math.nextafter(start, math.inf)
        helped = max(self._free[instance] + ms for instance, ms in busy.items())
        return max(start + sum(busy.values()), helped) + moves, busy
