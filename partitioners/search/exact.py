"""The best plan for a small graph, by branch and bound over assignments, cuts and orders."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from partita.partitioners.search.node_sets import NodeSets, members
from partita.partitioners.search.ranking import TOLERANCE, Ranking
from partita.planning.clock import Clock
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Subgraph

MOST_NODES = 14
_STEPS_FOR_TIES = 20_000


class _OutOfStepsError(Exception):
    pass


def solve_exactly(ranking: Ranking, steps: float, clock: Clock) -> bool:
    """Offer the fastest plan as a baseline, and then look for tidier ones as fast. False if `steps` were too few."""
    try:
        _Assignments(_Goal(ranking, steps, clock, allows_ties=False)).extend(0)
    except _OutOfStepsError:
        return False
    try:
        if ranking.best:
            _Assignments(_Goal(ranking, _STEPS_FOR_TIES, clock, allows_ties=True)).extend(0)
    except _OutOfStepsError:
        pass
    return True


class _Goal:
    """What a plan must beat: the best one's time or, once that is proved, its subgraphs."""

    def __init__(self, ranking: Ranking, steps: float, clock: Clock, allows_ties: bool) -> None:
        self.ranking = ranking
        self.pieces = NodeSets(ranking.problem, self._spend)
        self._steps, self._clock, self._allows_ties = steps, clock, allows_ties
        self._ms, self._subgraphs = math.inf, math.inf
        if ranking.fastest:
            self.offer(ranking.fastest.layout)

    def offer(self, layout: Sequence[Subgraph]) -> None:
        self._steps -= 25
        if not self._only_idles_an_accelerator(layout):
            self.ranking.offer(layout, is_baseline=True)
        if best := self.ranking.best:
            self._ms = best.ms * (1 + TOLERANCE / 1000 if self._allows_ties else 1 - TOLERANCE)
            self._subgraphs = len(best.layout) if self._allows_ties else math.inf

    def is_in_reach(self, ms: float, subgraphs: int) -> bool:
        self._spend(1)
        return (ms <= self._ms if self._allows_ties else ms < self._ms) and subgraphs <= self._subgraphs

    def _spend(self, steps: float) -> None:
        self._steps -= steps
        if self._steps < 0 or self._clock.is_out:
            raise _OutOfStepsError

    def _only_idles_an_accelerator(self, layout: Sequence[Subgraph]) -> bool:
        """At the same time and as many subgraphs, the devices' priority counts for more than a tensor handed over."""
        best, instances = self.ranking.best, self.ranking.problem.instances
        if not (best and self._allows_ties and len(layout) == len(best.layout)):
            return False
        new, old = ([len(nodes) for at, nodes in each if instances[at].is_fallback] for each in (layout, best.layout))
        return sum(new) > sum(old)


class _Assignments:
    """Gives the nodes their instances one by one. Of unused twins, only the first is tried."""

    def __init__(self, goal: _Goal) -> None:
        self._goal = goal
        self._problem = problem = goal.ranking.problem
        self._leader = {node: unit[0] for unit in problem.units for node in unit}
        self._room = problem.weight_room
        choices = list(dict.fromkeys(problem.allowed))
        self._kind = [
            (each.device_index, *[index in allowed for allowed in choices])
            for index, each in enumerate(problem.instances)
        ]
        self._where: list[int] = []
        self._least_tail = [0.0] * len(problem.nodes)
        for node in reversed(range(len(problem.nodes))):
            for before in problem.topology.predecessors[node]:
                self._least_tail[before] = max(
                    self._least_tail[before], problem.least_ms[node] + self._least_tail[node]
                )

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
        if self._room[instance] == math.inf:
            return True
        nodes = [node for node, at in enumerate(self._where) if at == instance]
        return self._problem.topology.weight_bytes_of(nodes) <= self._room[instance]

    def _bound(self) -> float:
        """The busiest instance so far and, for latency, the longest path."""
        where, instances, topology = self._where, self._problem.instances, self._problem.topology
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
        paths = [end + tail for end, tail in zip(ends, self._least_tail, strict=False)]
        return max([*loads.values(), *(() if self._problem.objective.is_streamed else paths)])


@dataclass(frozen=True, slots=True)
class _Lane:
    """One instance, part of the way through a schedule. Sets of nodes and tensors are bit masks."""

    left: int
    left_ms: float
    """What its nodes that are left take, with their moves."""
    free_ms: float = 0.0
    held: int = 0
    subgraphs: int = 0
    loaded_bytes: int = 0
    peak_bytes: int = 0


class _Schedules:
    """For one assignment, lists subgraphs one after another, in every way that could still win."""

    def __init__(self, goal: _Goal, where: Sequence[int]) -> None:
        self._goal, self._pieces, self._where = goal, goal.pieces, where
        self._problem = problem = goal.ranking.problem
        self._is_latency = not problem.objective.is_streamed
        topology = problem.topology
        self._ms = [problem.instances[at].node_ms[node] for node, at in enumerate(where)]
        self._imports = [0] * len(where)
        self._tail = [0.0] * len(where)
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
        self._layout: list[Subgraph] = []
        self._ends = [0.0] * len(where)
        self._seen: set[object] = set()

    def start(self) -> None:
        lanes = {}
        for at in sorted(set(self._where)):
            own = sum(1 << node for node, other in enumerate(self._where) if other == at)
            lanes[at] = _Lane(own, self._time(at, own, 0)[0])
        self._extend(lanes, 0, 0.0)

    def _time(self, at: int, nodes: int, held: int) -> tuple[float, int]:
        """Without the launch; and the tensors that the instance then holds."""
        ms, needed = 0.0, 0
        for node in members(nodes):
            ms += self._ms[node]
            needed |= self._imports[node]
        instance = self._problem.instances[at]
        return ms + sum([instance.move_ms[tensor] for tensor in members(needed & ~held)]), held | needed

    def _extend(self, lanes: dict[int, _Lane], done: int, now: float) -> None:
        """`now` is the last subgraph's start. Any schedule can be listed by its starts, so only that is tried."""
        is_whole = not any(lane.left for lane in lanes.values())
        if self._pieces.limits_memory or not is_whole:
            if (state := self._state(lanes, done, now)) in self._seen:
                return
            self._seen.add(state)
        if is_whole:
            self._goal.offer(list(self._layout))
            return
        for at, nodes, start, lane in self._options(lanes, done, now):
            following = {**lanes, at: lane}
            for node in members(nodes):
                self._ends[node] = lane.free_ms if self._is_latency else 0.0
            subgraphs = sum([each.subgraphs + bool(each.left) for each in following.values()])
            if self._goal.is_in_reach(self._bound(following, done | nodes, start), subgraphs):
                self._layout.append(Subgraph(at, self._pieces.of(nodes, at).order))
                self._extend(following, done | nodes, start)
                self._layout.pop()

    def _state(self, lanes: dict[int, _Lane], done: int, now: float) -> object:
        """All that the rest of a schedule depends on. For peak memory, that is each instance's own sequence."""
        if self._pieces.limits_memory:
            return tuple(sorted(self._layout, key=lambda subgraph: subgraph.instance))
        awaited = [self._ends[node] for node in members(done) if self._pieces.after[node] & ~done]
        return (done, now, *[(lane.free_ms, lane.subgraphs) for lane in lanes.values()], *awaited)

    def _options(self, lanes: dict[int, _Lane], done: int, now: float) -> Iterator[tuple[int, int, float, _Lane]]:
        for at, lane in lanes.items():
            instance = self._problem.instances[at]
            is_last = lane.subgraphs + 1 == instance.device.max_subgraphs
            for nodes in self._pieces.runnable(lane.left, done):
                piece = self._pieces.of(nodes, at)
                start = lane.free_ms
                if self._is_latency:
                    start = max([start, *[self._ends[node] for node in members(piece.needs)]])
                loaded, peak = lane.loaded_bytes + piece.weight_bytes, max(lane.peak_bytes, piece.peak_bytes)
                if (
                    start >= now
                    and (nodes == lane.left or not is_last)
                    and instance.device.max_subgraphs != 0
                    and (piece.is_bound or len(piece.order) >= instance.min_subgraph_size)
                    and (instance.device.max_memory_bytes is None or loaded + peak <= instance.device.max_memory_bytes)
                ):
                    ms, held = self._time(at, nodes, lane.held)
                    end = start + instance.launch_ms + ms
                    after = _Lane(lane.left & ~nodes, lane.left_ms - ms, end, held, lane.subgraphs + 1, loaded, peak)
                    yield at, nodes, start if self._is_latency else 0.0, after

    def _bound(self, lanes: dict[int, _Lane], done: int, now: float) -> float:
        instances = self._problem.instances
        ends = [
            max(lane.free_ms, now) + instances[at].launch_ms + lane.left_ms if lane.left else lane.free_ms
            for at, lane in lanes.items()
        ]
        for at, lane in lanes.items() if self._is_latency else ():
            for node in members(lane.left):
                inputs = [self._ends[before] for before in members(self._pieces.before[node] & done)]
                ends.append(
                    max([lane.free_ms, now, *inputs]) + instances[at].launch_ms + self._ms[node] + self._tail[node]
                )
        return max(ends)
