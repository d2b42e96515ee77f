"""Cuts one order of the clusters into the best pipeline: consecutive stages, each on an instance of its own.

The order is first divided into *segments*, and stages are made of whole segments.
"""

import itertools
import math
import random

import numpy as np

from partita.partitioners.search.annealer.candidate import Candidate
from partita.partitioners.search.annealer.cluster_graph import ClusterGraph, Floats, Integers, group_leaders, rows
from partita.partitioners.search.annealer.levels import Level

# With more mixes of instances than this, only the priority order is tried. More finds better mixes, in linear time.
_MOST_STATES = 200
# The most segments, and the most cells (segments² x steps between states) of the program. More of either allows
# finer cuts, which the annealer would mostly find anyway.
_MOST_SEGMENTS = 500
_MOST_CELLS = 2e7
# No cut parts two clusters of a group that are within this share of the order. More breaks fewer groups, but a group
# that spans the model, such as a tied weight's, would leave nowhere to cut.
_NEAR = 0.05


def depth_first_order(level: Level, seed: int) -> Integers:
    """A topological order that finishes each branch before it starts another, so that few tensors cross each cut.

    It is a depth-first search back from the outputs. Seed 0 takes the longest branch first, and others a random one.
    """
    before, after = level.predecessors, level.successors
    draws = random.Random(seed)
    depth = [0.0] * len(before)
    for cluster, earlier in enumerate(before):
        depth[cluster] = 1 + max([depth[each] for each in earlier], default=0)
    urgency = [value * (draws.random() if seed and value > 1 else 1) for value in depth]
    waiting = [len(earlier) for earlier in before]
    stack = sorted((cluster for cluster, later in enumerate(after) if not later), key=depth.__getitem__)
    order: dict[int, None] = {}
    while stack:
        cluster = stack.pop()
        if waiting[cluster]:
            stack += [
                cluster,
                *sorted((each for each in before[cluster] if each not in order), key=urgency.__getitem__),
            ]
        elif cluster not in order:
            order[cluster] = None
            for later in after[cluster]:
                waiting[later] -= 1
                # A dead end runs at once, so that its inputs needn't be kept.
                if not waiting[later] and not after[later]:
                    stack.append(later)
    return np.array(list(order), np.int32)


def pipeline(level: Level, order: Integers, capacity: Floats, is_latency: bool, handover_ms: float) -> Candidate | None:
    """The stages with the least sum of times for a latency, or else the least maximum. None if they can't fit.

    A dynamic program over (cut, instances used of each kind), as in PipeDream (Narayanan et al., 2019), in
    O(cuts² x states). It leaves groups, and clusters that a stage's instance can't run, to `Level.candidate`.
    """
    graph = level.graph
    # More instances of a kind with no limit don't shorten a sum.
    twins = [
        same[: 2 if is_latency and np.isinf(capacity[same[0]]).all() else len(order)]
        for same in _kinds(graph, capacity)
    ]
    steps = _steps(twins)
    cuts = max(2, min(_MOST_SEGMENTS, int(math.sqrt(_MOST_CELLS / sum(map(len, steps))))))
    segment = _segments(graph, order, cuts)
    costs = [_stage_costs(level, segment, same[0], capacity[same[0]], handover_ms) for same in twins]
    combine = np.add if is_latency else np.maximum
    # `best[state][end]` is the least time of the first `end` segments, on the instances that `state` has used.
    best = [np.where(np.arange(len(costs[0])) == 0, 0.0, np.inf)]
    for options in steps:
        best.append(np.min([combine(best[state], costs[kind]).min(axis=1) for state, kind in options], axis=0))
    state, end = len(steps), len(costs[0]) - 1
    if np.isinf(best[state][end]):
        return None
    # Trace the choices back from the last segment.
    stages = []
    while end:
        times = np.array([combine(best[earlier], costs[kind][end]) for earlier, kind in steps[state - 1]])
        option, start = np.unravel_index(times.argmin(), times.shape)
        state, kind = steps[state - 1][option]
        if start < end:
            stages.append((start, end, kind))
        end = int(start)
    instance_of = np.zeros(len(costs[0]), np.int32)
    unused = [iter(same) for same in twins]
    for start, end, kind in reversed(stages):
        instance_of[start:end] = next(unused[kind])
    return level.candidate(instance_of[segment], order)


def _kinds(graph: ClusterGraph, capacity: Floats) -> list[list[int]]:
    """The instances, in sets of those on which every stage costs the same."""
    is_usable = graph.max_subgraphs > 0
    tables = (graph.ms, graph.allowed, graph.transfer_ms, graph.launch_ms[None], is_usable[None], capacity.T)
    kinds: dict[bytes, list[int]] = {}
    for instance in range(len(capacity)):
        kinds.setdefault(b"".join(table[:, instance].tobytes() for table in tables), []).append(instance)
    return list(kinds.values())


def _steps(twins: list[list[int]]) -> list[list[tuple[int, int]]]:
    """For each state after the first: the states that lead to it, each with the kind of instance that is added."""
    if math.prod(len(same) + 1 for same in twins) > _MOST_STATES:
        # Too many ways to mix them: they take their turns in priority order.
        return [[step] for step in enumerate(kind for kind, same in enumerate(twins) for _ in same)]
    states = {used: index for index, used in enumerate(itertools.product(*[range(len(same) + 1) for same in twins]))}
    return [
        [(states[(*used[:kind], count - 1, *used[kind + 1 :])], kind) for kind, count in enumerate(used) if count]
        for used in list(states)[1:]
    ]


def _segments(graph: ClusterGraph, order: Integers, most: int) -> Integers:
    """The segment of each cluster. There are at most `most`, and they part where the fewest tensors cross."""
    count, position = len(order), np.argsort(order).astype(np.int32)
    made = graph.writer >= 0
    last_read = np.zeros(len(made), np.int32)
    np.maximum.at(last_read, graph.reads, position[rows(graph.read_start)])
    width = _crossing(count, position[graph.writer[made]], last_read[made], graph.tensor_handovers[made])
    unit = group_leaders(graph.next_in_group)[order]
    ranked = np.argsort(unit, kind="stable")
    is_near = (np.diff(unit[ranked]) == 0) & (np.diff(ranked) <= _NEAR * count)
    cuts = np.flatnonzero(_crossing(count, ranked[:-1][is_near], ranked[1:][is_near], 1.0) == 0)[1:]
    if len(cuts) >= most:
        cuts = np.array([window[width[window].argmin()] for window in np.array_split(cuts, most - 1)])
    return np.searchsorted(cuts, position, side="right").astype(np.int32)


def _crossing(count: int, firsts: np.ndarray, lasts: np.ndarray, values: Floats | float) -> Floats:
    """For the cut before each position: the sum of the values of the spans that cross it."""
    changes = np.zeros(count + 1)
    np.add.at(changes, firsts + 1, values)
    np.subtract.at(changes, lasts + 1, values)
    return changes.cumsum()[:-1]


def _stage_costs(level: Level, segment: Integers, instance: int, capacity: Floats, handover_ms: float) -> Floats:
    """By end and start: the time of the stage of those segments on `instance`, or infinity if it breaks a limit.

    An empty stage is free. A cluster that the instance can't run counts with its time on the fastest one that can.
    """
    graph, count = level.graph, int(segment.max()) + 1
    made = np.flatnonzero(graph.writer >= 0)
    source = np.full(len(graph.writer), -1)
    source[made] = segment[graph.writer[made]]
    reader = segment[rows(graph.read_start)]
    last_read = np.zeros(len(source), np.int32)
    np.maximum.at(last_read, graph.reads, reader)
    move, handover_cost = graph.transfer_ms[:, instance], handover_ms * graph.tensor_handovers
    ms = np.where(graph.allowed[:, instance], graph.ms[:, instance], level.fastest_ms)
    cost = _StageSums(count)
    cost.add_each(segment, ms)
    # A stage moves in what it reads from before it, and moves out what is read after it or is an output.
    cost.add_once(graph.reads, reader, source, move + handover_cost)
    for last, values in ((np.where(graph.is_output, count, last_read), move), (last_read, handover_cost)):
        cost.add(np.zeros_like(made), source[made], source[made], last[made], values[made])
    times: Floats = cost.totals() + graph.launch_ms[instance] + handover_ms
    for kind in np.flatnonzero(np.isfinite(capacity)):
        used = _StageSums(count)
        used.add_each(segment, graph.own_bytes[:, kind] * graph.allowed[:, instance])
        users = rows(graph.shared_start)
        own = graph.allowed[users, instance]
        sizes = graph.shared_bytes[:, kind]
        used.add_once(graph.shared_items[own], segment[users[own]], np.full(len(sizes), -1), sizes)
        times[used.totals() > capacity[kind]] = np.inf
    if not graph.max_subgraphs[instance] or not graph.allowed[:, instance].any():
        times[:] = np.inf
    times[np.triu_indices(count + 1)] = np.inf
    np.fill_diagonal(times, 0.0)
    return times


class _StageSums:
    """A sum for each stage, in O(terms + segments²) for all of them.

    The stages that a term counts in form a rectangle of (end, start). Only its corners are recorded, and cumulative
    sums along both axes fill it in: a difference array in two dimensions.
    """

    def __init__(self, count: int) -> None:
        self._corners = np.zeros((count + 2, count + 1))
        self._count = count

    def add(
        self, least: np.ndarray, most: np.ndarray, reached: np.ndarray, missed: np.ndarray | int, values: Floats
    ) -> None:
        """Add each value to the stages that start from `least` to `most`, and hold `reached` but not `missed`."""
        for end, start, sign in (
            (reached, least, 1),
            (reached, most + 1, -1),
            (missed, least, -1),
            (missed, most + 1, 1),
        ):
            np.add.at(self._corners, (np.add(end, 1), start), sign * values)

    def add_each(self, segment: Integers, values: Floats) -> None:
        """Add each value to the stages that hold its segment."""
        self.add(np.zeros_like(segment), segment, segment, self._count, values)

    def add_once(self, items: Integers, segment: Integers, source: np.ndarray, values: Floats) -> None:
        """Add each item's value once to each stage that uses it and starts after the segment `source` that makes it."""
        ranked = np.lexsort((segment, items))
        items, segment = items[ranked], segment[ranked]
        # A use counts in the stages in which it is the first, which start after the use before.
        previous = np.where(np.diff(items, prepend=-1) == 0, np.roll(segment, 1), source[items])
        self.add(previous + 1, segment, segment, self._count, values[items])

    def totals(self) -> Floats:
        return self._corners.cumsum(axis=0).cumsum(axis=1)[:-1]
