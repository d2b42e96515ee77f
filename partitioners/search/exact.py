"""Finds the best plan for a small graph, by branch and bound over assignments, cuts and orders.

An outer search gives each node an instance. For each whole assignment, an inner search lists subgraphs in every way.
Both drop a branch once a lower bound on its time reaches the best plan's. Each whole layout goes to the simulator, so
the bounds need only be valid. The work is exponential in the nodes, and is limited by a count of steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from partita.partitioners.search.node_sets import NodeSets, members
from partita.partitioners.search.ranking import TOLERANCE, Ranking
from partita.planning.clock import Clock
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Subgraph
from partita.planning.limits.violations import caps_of
from partita.planning.problem import Problem
from partita.planning.simulation.overlap import core_work_ms

MOST_NODES = 14
"""On larger graphs, the search would nearly always run out of steps."""
# A step is one bound, which takes about ten microseconds. More steps for the two later passes would find a tidier
# plan, or a proof under overlap, for a few more graphs, and make the rest wait longer.
_STEPS_FOR_TIES = 20_000
_STEPS_FOR_OVERLAP = 20_000
_STEPS_A_SIMULATION = 25
_COUNTED_CAPS = {"max_weight_bytes", "max_subgraphs"}
"""The caps for which it doesn't matter which nodes were grouped together."""


class _Detail(IntEnum):
    """What tells two partial schedules apart. Of those that agree in it, only one is carried on."""

    TIMES = 0
    """When each instance is free, and when each result is ready."""
    SEQUENCES = 1
    """Each instance's own subgraphs, in order. Peak memory and the sharing of cores depend on these."""
    LISTING = 2
    """The order of all subgraphs. It decides which of those that are ready together must wake a thread."""


class _OutOfStepsError(Exception):
    pass


def solve_exactly(ranking: Ranking, steps: float, clock: Clock) -> float | None:
    """Offer the fastest plan as a baseline, and then look for tidier ones that are as fast.

    Gives the time that it proved no plan to be below, which is infinite if there is no plan. Gives None if `steps`
    were too few. Overlapping makes far more schedules differ, so a first pass ignores those differences. If the
    second pass then can't finish, the plan is good but nothing is proved, and this gives 0.
    """
    problem = ranking.problem
    detail = _detail_for_limits(problem)
    if not _Goal(ranking, steps, clock, detail).search():
        return None
    finer = _detail_for_overlap(problem, detail, has_plan=bool(ranking.fastest))
    is_proved = finer == detail or _Goal(ranking, _STEPS_FOR_OVERLAP, clock, finer).search()
    if not ranking.fastest:
        return math.inf if is_proved else None
    _Goal(ranking, _STEPS_FOR_TIES, clock, detail, allows_ties=True).search()
    return ranking.fastest.ms * (1 - TOLERANCE) if is_proved else 0.0


def _detail_for_limits(problem: Problem) -> _Detail:
    is_counted = all(caps_of(device).keys() <= _COUNTED_CAPS for device in problem.devices.devices)
    return _Detail.TIMES if is_counted else _Detail.SEQUENCES


def _detail_for_overlap(problem: Problem, for_limits: _Detail, has_plan: bool) -> _Detail:
    """The detail that a pass needs to be exact where subgraphs slow each other.

    Overlapping changes the latency. A stream's period doesn't depend on that, but its requests in flight do.
    """
    latency_matters = for_limits > _Detail.TIMES if problem.objective.is_streamed else has_plan
    if not (problem.overlap_costs and latency_matters):
        return for_limits
    return _Detail.LISTING if any(instance.wake_ms for instance in problem.instances) else _Detail.SEQUENCES


class _Goal:
    """One pass of the search. A plan must beat the best one's time or, if ties are allowed, its subgraphs."""

    def __init__(
        self, ranking: Ranking, steps: float, clock: Clock, detail: _Detail, allows_ties: bool = False
    ) -> None:
        self.ranking = ranking
        self.detail = detail
        self.node_sets = NodeSets(ranking.problem, self._spend)
        self._steps, self._clock, self._allows_ties = steps, clock, allows_ties
        self._ms, self._subgraphs = math.inf, math.inf
        if ranking.fastest:
            self.offer(ranking.fastest.layout)

    def search(self) -> bool:
        """False if it ran out of steps."""
        try:
            _Assignments(self).extend(0)
        except _OutOfStepsError:
            return False
        return True

    def offer(self, layout: Sequence[Subgraph]) -> None:
        self._steps -= _STEPS_A_SIMULATION
        if not self._only_idles_an_accelerator(layout):
            self.ranking.offer(layout, is_baseline=True)
        if best := self.ranking.best:
            self._ms = best.ms * (1 + TOLERANCE / 1000 if self._allows_ties else 1 - TOLERANCE)
            self._subgraphs = len(best.layout) if self._allows_ties else math.inf

    def is_in_reach(self, ms: float, subgraphs: int) -> bool:
        """Whether a plan that has at least this time and these subgraphs could still win."""
        self._spend(1)
        return (ms <= self._ms if self._allows_ties else ms < self._ms) and subgraphs <= self._subgraphs

    def _spend(self, steps: float) -> None:
        self._steps -= steps
        if self._steps < 0 or self._clock.is_out:
            raise _OutOfStepsError

    def _only_idles_an_accelerator(self, layout: Sequence[Subgraph]) -> bool:
        """Whether `layout` has as many subgraphs as the best plan, which is as fast, and more nodes on the fallback.

        The devices' priority then counts for more than the tensors that it would save handing over.
        """
        best, instances = self.ranking.best, self.ranking.problem.instances
        if not (best and self._allows_ties and len(layout) == len(best.layout)):
            return False
        new, old = ([len(nodes) for at, nodes in each if instances[at].is_fallback] for each in (layout, best.layout))
        return sum(new) > sum(old)


class _Assignments:
    """Gives the nodes their instances one by one. Of a device's unused instances, only the first is tried."""

    def __init__(self, goal: _Goal) -> None:
        self._goal = goal
        self._problem = problem = goal.ranking.problem
        self._leader = {node: unit[0] for unit in problem.units for node in unit}
        choices = list(dict.fromkeys(problem.allowed))
        self._kind = [
            (each.device_index, *[index in allowed for allowed in choices])
            for index, each in enumerate(problem.instances)
        ]
        """Instances of one kind can be swapped in any plan. A pin can set one apart from its twins."""
        self._where: list[int] = []
        self._least_tail = [0.0] * len(problem.nodes)
        """The least time that the nodes after each node take."""
        for node in reversed(range(len(problem.nodes))):
            through = problem.least_ms[node] + self._least_tail[node]
            for before in problem.topology.predecessors[node]:
                self._least_tail[before] = max(self._least_tail[before], through)

    def extend(self, node: int) -> None:
        where, problem = self._where, self._problem
        if node == len(problem.nodes):
            _Schedules(self._goal, where).start()
            return
        options = []
        for instance in self._instances_for(node):
            where.append(instance)
            if self._has_room(instance):
                options.append((self._bound(), instance))
            where.pop()
        for bound, instance in sorted(options):
            where.append(instance)
            if self._goal.is_in_reach(bound, len(set(where))):
                self.extend(node + 1)
            where.pop()

    def _instances_for(self, node: int) -> list[int]:
        if self._leader[node] != node:
            return [self._where[self._leader[node]]]
        distinct: dict[object, int] = {}
        for instance in self._problem.allowed[node]:
            distinct.setdefault(instance if instance in self._where else self._kind[instance], instance)
        return list(distinct.values())

    def _has_room(self, instance: int) -> bool:
        room = self._problem.weight_room[instance]
        if room == math.inf:
            return True
        nodes = [node for node, at in enumerate(self._where) if at == instance]
        return self._problem.topology.weight_bytes_of(nodes) <= room

    def _bound(self) -> float:
        """The time of the busiest instance so far, of the cores' work and, for latency, of the longest path."""
        problem = self._problem
        where, instances, topology = self._where, problem.instances, problem.topology
        loads = {at: instances[at].launch_ms for at in where}
        moved = set()
        ends: list[float] = []
        for node, at in enumerate(where):
            instance = instances[at]
            loads[at] += instance.node_ms[node]
            start = instance.launch_ms
            for tensor in topology.reads[node]:
                source = topology.writer[tensor]
                if source != NO_WRITER and where[source] == at:
                    start = max(start, ends[source])
                    continue
                moved.add((tensor, at))
                on_host = 0.0
                if source != NO_WRITER:
                    moved.add((tensor, where[source]))
                    on_host = ends[source] + instances[where[source]].move_ms[tensor]
                start = max(start, on_host + instance.launch_ms + instance.move_ms[tensor])
            ends.append(start + instance.node_ms[node])
            moved.update([(tensor, at) for tensor in topology.writes[node] if topology.is_output[tensor]])
        for tensor, at in moved:
            loads[at] += instances[at].move_ms[tensor]
        bounds = list(loads.values())
        if problem.overlap_costs:
            bounds.append(core_work_ms([instances[at].core_share for at in loads], list(loads.values())))
        if not problem.objective.is_streamed:
            bounds += [end + tail for end, tail in zip(ends, self._least_tail, strict=False)]
        return max(bounds)


@dataclass(frozen=True, slots=True)
class _Progress:
    """One instance, part of the way through a schedule. Sets of nodes and tensors are bit masks."""

    left: int
    """The nodes that it has yet to run."""
    left_ms: float
    """What those nodes take, with their moves."""
    free_ms: float = 0.0
    held: int = 0
    """The tensors that it has moved in."""
    subgraphs: int = 0
    loaded_bytes: int = 0
    peak_bytes: int = 0

    @property
    def least_subgraphs(self) -> int:
        return self.subgraphs + bool(self.left)


class _Schedules:
    """For one assignment, lists subgraphs one after another, in every way that could still win.

    Its times are those without overlapping, which can only make a plan slower.
    """

    def __init__(self, goal: _Goal, where: Sequence[int]) -> None:
        self._goal, self._sets, self._where = goal, goal.node_sets, where
        self._problem = problem = goal.ranking.problem
        self._is_latency = not problem.objective.is_streamed
        self._lists_by_start = self._is_latency and goal.detail != _Detail.LISTING
        topology = problem.topology
        self._ms = [problem.instances[at].node_ms[node] for node, at in enumerate(where)]
        """Each node's time, with its moves out."""
        self._imports = [0] * len(where)
        """The tensors that each node needs to have moved in."""
        self._tail = [0.0] * len(where)
        """The least time that the nodes after each node take."""
        for node, at in reversed(list(enumerate(where))):
            for tensor in topology.writes[node]:
                if topology.is_output[tensor] or any(where[reader] != at for reader in topology.readers[tensor]):
                    self._ms[node] += problem.instances[at].move_ms[tensor]
            for tensor in topology.reads[node]:
                if topology.writer[tensor] == NO_WRITER or where[topology.writer[tensor]] != at:
                    self._imports[node] |= 1 << tensor
            for before in topology.predecessors[node]:
                launch = problem.instances[at].launch_ms if where[before] != at else 0.0
                self._tail[before] = max(self._tail[before], launch + self._ms[node] + self._tail[node])
        self._at_first: dict[int, _Progress] = {}
        for at in sorted(set(where)):
            own = sum(1 << node for node, other in enumerate(where) if other == at)
            self._at_first[at] = _Progress(own, self._time(at, own, 0)[0])
        self._layout: list[Subgraph] = []
        self._ends = [0.0] * len(where)
        self._seen: set[object] = set()

    def start(self) -> None:
        self._extend(self._at_first, 0, 0.0)

    def _time(self, at: int, nodes: int, held: int) -> tuple[float, int]:
        """The time of some nodes and their moves, without a launch; and the tensors that the instance then holds."""
        ms, needed = 0.0, 0
        for node in members(nodes):
            ms += self._ms[node]
            needed |= self._imports[node]
        move_ms = self._problem.instances[at].move_ms
        return ms + sum([move_ms[tensor] for tensor in members(needed & ~held)]), held | needed

    def _extend(self, progress: dict[int, _Progress], done: int, now: float) -> None:
        """Try each way to go on from a partial schedule, whose last subgraph starts at `now`.

        Any schedule can be listed in the order of its subgraphs' starts, so only that order is tried.
        """
        is_whole = not any(each.left for each in progress.values())
        if self._goal.detail == _Detail.SEQUENCES or (self._goal.detail == _Detail.TIMES and not is_whole):
            if (state := self._state(progress, done, now)) in self._seen:
                return
            self._seen.add(state)
        if is_whole:
            self._goal.offer(list(self._layout))
            return
        for at, nodes, start, after in self._options(progress, done, now):
            following = {**progress, at: after}
            for node in members(nodes):
                self._ends[node] = after.free_ms if self._is_latency else 0.0
            subgraphs = sum([each.least_subgraphs for each in following.values()])
            if self._goal.is_in_reach(self._bound(following, done | nodes, start), subgraphs):
                self._layout.append(Subgraph(at, self._sets.of(nodes, at).order))
                self._extend(following, done | nodes, start)
                self._layout.pop()

    def _state(self, progress: dict[int, _Progress], done: int, now: float) -> object:
        """All that the rest of a schedule depends on, at the goal's level of detail."""
        if self._goal.detail == _Detail.SEQUENCES:
            return tuple(sorted(self._layout, key=lambda subgraph: subgraph.instance))
        awaited = [self._ends[node] for node in members(done) if self._sets.after[node] & ~done]
        return (done, now, *[(each.free_ms, each.subgraphs) for each in progress.values()], *awaited)

    def _options(
        self, progress: dict[int, _Progress], done: int, now: float
    ) -> Iterator[tuple[int, int, float, _Progress]]:
        """The subgraphs that could come next: each one's instance, nodes, next `now` and progress after it."""
        for at, own in progress.items():
            instance = self._problem.instances[at]
            device = instance.device
            is_last = own.subgraphs + 1 == device.max_subgraphs
            for nodes in self._sets.runnable(own.left, done):
                node_set = self._sets.of(nodes, at)
                start = own.free_ms
                if self._is_latency:
                    start = max([start, *[self._ends[node] for node in members(node_set.needs)]])
                loaded, peak = own.loaded_bytes + node_set.weight_bytes, max(own.peak_bytes, node_set.peak_bytes)
                if (
                    start >= now
                    and (nodes == own.left or not is_last)
                    and device.max_subgraphs != 0
                    and (node_set.is_bound or len(node_set.order) >= instance.min_subgraph_size)
                    and (device.max_memory_bytes is None or loaded + peak <= device.max_memory_bytes)
                ):
                    ms, held = self._time(at, nodes, own.held)
                    end = start + instance.launch_ms + ms
                    after = _Progress(own.left & ~nodes, own.left_ms - ms, end, held, own.subgraphs + 1, loaded, peak)
                    yield at, nodes, start if self._lists_by_start else 0.0, after

    def _bound(self, progress: dict[int, _Progress], done: int, now: float) -> float:
        """The earliest that each instance could end, the cores could do their work, and each path could end."""
        instances = self._problem.instances
        ends = [
            max(own.free_ms, now) + instances[at].launch_ms + own.left_ms if own.left else own.free_ms
            for at, own in progress.items()
        ]
        if self._problem.overlap_costs:
            busy_ms = [
                self._at_first[at].left_ms + own.least_subgraphs * instances[at].launch_ms
                for at, own in progress.items()
            ]
            ends.append(core_work_ms([instances[at].core_share for at in progress], busy_ms))
        for at, own in progress.items() if self._is_latency else ():
            for node in members(own.left):
                inputs = [self._ends[before] for before in members(self._sets.before[node] & done)]
                start = max([own.free_ms, now, *inputs])
                ends.append(start + instances[at].launch_ms + self._ms[node] + self._tail[node])
        return max(ends)
