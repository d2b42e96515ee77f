"""Orders given subgraphs for a short latency, and joins those that needn't be apart."""

import heapq
import math
from dataclasses import dataclass, field

from partita.partitioners.search.ranking import TOLERANCE
from partita.planning.layout import Layout, Subgraph
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import simulate


def reordered(problem: Problem, layout: Layout) -> Layout:
    """List scheduling: a free instance takes its ready subgraph with the longest remaining path. O(E log N)."""
    steps = simulate(problem, layout).steps[: len(layout)]
    followers: list[list[int]] = [[] for _ in steps]
    remaining_ms = [0.0] * len(steps)
    for position in reversed(range(len(steps))):
        remaining_ms[position] += steps[position].duration_ms
        for earlier in steps[position].after:
            followers[earlier].append(position)
            remaining_ms[earlier] = max(remaining_ms[earlier], remaining_ms[position])
    waiting = [len(step.after) for step in steps]
    ready: list[list[tuple[float, int]]] = [[] for _ in problem.instances]
    is_busy = [False] * len(ready)
    running: list[tuple[float, int]] = []
    freed = [position for position, count in enumerate(waiting) if not count]
    woken: list[int] = []
    ordered: list[Subgraph] = []
    now = 0.0
    while len(ordered) < len(steps):
        for position in freed:
            heapq.heappush(ready[steps[position].instance], (-remaining_ms[position], position))
            woken.append(steps[position].instance)
        for instance in woken:
            if ready[instance] and not is_busy[instance]:
                _, position = heapq.heappop(ready[instance])
                is_busy[instance] = True
                ordered.append(layout[position])
                heapq.heappush(running, (now + steps[position].duration_ms, position))
        now, position = heapq.heappop(running)
        is_busy[steps[position].instance] = False
        woken, freed = [steps[position].instance], []
        for follower in followers[position]:
            waiting[follower] -= 1
            if not waiting[follower]:
                freed.append(follower)
    return ordered


@dataclass(slots=True)
class _Joined:
    """Consecutive subgraphs of one instance that were joined into one, with its place in the schedule."""

    instance: int
    start_ms: float
    duration_ms: float = 0.0
    awaited_ms: float = math.inf
    """When another instance needs its results at the latest."""
    is_read: bool = False
    last: int = 0
    nodes: list[int] = field(default_factory=list)


def joined(problem: Problem, layout: Layout, slack: float = 0.0) -> Layout:
    """Join each subgraph to its instance's previous one, where the latency grows by at most the share `slack`.

    A backward pass finds how late each may end. A forward pass joins two if the pair still ends by then, and no
    other instance has started on the first one's results. O(N + E). The limit on the latency holds where overlapping is
    free. Elsewhere it is an estimate.
    """
    timing = simulate(problem, layout)
    steps = timing.steps[: len(layout)]
    latest = [timing.latency_ms * (1 + slack + TOLERANCE / 10_000)] * len(steps)
    awaited = [math.inf] * len(steps)
    next_start = [math.inf] * len(problem.instances)
    for position in reversed(range(len(steps))):
        step = steps[position]
        latest[position] = min(latest[position], awaited[position], next_start[step.instance])
        next_start[step.instance] = latest[position] - step.duration_ms
        for earlier in step.after:
            if steps[earlier].instance != step.instance:
                awaited[earlier] = min(awaited[earlier], next_start[step.instance])
    runs: list[_Joined] = []
    run_of: list[_Joined] = []
    current: dict[int, _Joined] = {}
    for position, step in enumerate(steps):
        others = [run_of[earlier] for earlier in step.after if steps[earlier].instance != step.instance]
        ready = max([other.start_ms + other.duration_ms for other in others], default=0.0)
        for other in others:
            other.is_read = True
        run = current.get(step.instance)
        added = step.duration_ms - problem.instances[step.instance].launch_ms
        if (
            not run
            or run.is_read
            or max(run.start_ms, ready) + run.duration_ms + added > min(run.awaited_ms, latest[position])
        ):
            run = current[step.instance] = _Joined(step.instance, run.start_ms + run.duration_ms if run else 0.0)
            runs.append(run)
            added = step.duration_ms
        run.start_ms = max(run.start_ms, ready)
        run.duration_ms += added
        run.awaited_ms = min(run.awaited_ms, awaited[position])
        run.nodes += layout[position].nodes
        run.last = position
        run_of.append(run)
    return [Subgraph(run.instance, sorted(run.nodes)) for run in sorted(runs, key=lambda run: run.last)]
