"""One annealing run, from hot to cold."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from partita.partitioners.search.annealer.chain import INVALID, Aim, anneal
from partita.partitioners.search.annealer.levels import Level
from partita.partitioners.search.annealer.network import MEMORY, Floats
from partita.partitioners.search.annealer.state import BEST, Draft, state_of
from partita.partitioners.search.ranking import Ranking, ScoredLayout
from partita.partitioners.search.timetable import joined
from partita.planning.clock import Clock
from partita.planning.layout import Layout
from partita.planning.subgraph_groups import group

_LEAST_STEPS = 30
_QUENCHING_STEPS = 2
# About 40 ms: the clock is read between calls.
_MOST_WORK_A_CALL = 4e6
_REPAIRS = 5


@dataclass(frozen=True, slots=True)
class Run:
    """Where a run starts, or what it found."""

    level: Level
    draft: Draft
    room: Floats
    cost: float = math.inf

    def annealed(self, aim: Aim, hot: float, cold: float, work: float, seed: int, clock: Clock) -> "Run":
        """The best draft seen. It depends only on the arguments, so runs may be spread over any threads.

        Temperatures are shares of the aim's scale.
        """
        state = state_of(self.level.network, self.draft, self.room, seed)
        best = Draft(*(array.copy() for array in self.draft))
        steps = max(_LEAST_STEPS, math.ceil(work / _MOST_WORK_A_CALL)) if work else 1
        shares = [hot * (cold / hot) ** (step / steps) for step in range(steps - _QUENCHING_STEPS)]
        temperatures = np.array([*shares, *[cold / 100] * _QUENCHING_STEPS][:steps]) * aim.scale_ms
        # Few calls, since each waits for the GIL when it returns.
        at_once = int(_MOST_WORK_A_CALL * steps / (work or 1.0)) or 1
        for first in range(0, steps, at_once):
            anneal(self.level.network, state, best, aim, temperatures[first : first + at_once], work / steps)
            if clock.is_out:
                break
        return replace(self, draft=best, cost=float(state.totals[BEST]))

    def priced(self, aim: Aim) -> "Run":
        return self.annealed(aim, 1.0, 1.0, 0.0, 0, Clock(None))

    def layout(self, aim: Aim) -> Layout:
        return self.level.layout(self.priced(aim._replace(is_scheduled=True)).draft)

    def refined(self, level: Level) -> "Run":
        """At a level whose clusters are parts of this one's."""
        return self if level is self.level else Run(level, level.refine(self.draft, self.level), self.room)

    def focused(self, ranking: Ranking, aim: Aim, detail: Level, middle: float, width: int) -> "Run":
        """With `width` clusters of `detail` around the share `middle` of the way, and whole subgraphs elsewhere.

        A latency is a sum of many parts. Reheating one leaves the others as good as they were, and is quick to price.
        """
        layout, home = self.layout(aim), detail.home.tolist()
        parts = [
            (position, list(nodes))
            for position, subgraph in enumerate(layout)
            for _, nodes in groupby(sorted(subgraph.nodes, key=home.__getitem__), key=home.__getitem__)
        ]
        first = round(middle * len(parts) - width / 2)
        clusters: dict[tuple[int, int], list[int]] = {}
        for index, (position, nodes) in enumerate(parts):
            clusters.setdefault((position, min(max(index, first - 1), first + width)), []).extend(nodes)
        level = Level(ranking, list(clusters.values()))
        return Run(level, level.adopt(layout), self.room)

    def candidates(self, ranking: Ranking, aim: Aim) -> list[ScoredLayout]:
        """The draft in the subgraphs that it was scheduled in, and in the fewest."""
        problem = ranking.problem
        layout = self.layout(aim)
        layouts = [layout, group(problem, self.draft.where[self.level.home].tolist())]
        if aim.is_latency and len(layout) > len(layouts[1]):
            layouts.append(joined(problem, layout))
        return [ranking.judge(each) for each in layouts]

    def within_memory(
        self, ranking: Ranking, aim: Aim, hot: float, cold: float, work: float, seed: int, clock: Clock
    ) -> "Run":
        """Kernels only estimate live tensors. Take from the room what this draft needs beyond that, and go on."""
        run = self
        for attempt in range(_REPAIRS + 1):
            if run.cost > aim.scale_ms * INVALID / 1000:
                return run
            broken = min(
                (
                    [each for each in option.broken if each.limit == "max_memory_bytes"]
                    for option in run.candidates(ranking, aim)
                ),
                key=lambda found: sum(each.excess for each in found),
            )
            if not broken:
                return run
            if attempt == _REPAIRS or clock.is_out:
                break
            used, room = state_of(run.level.network, run.draft, run.room, 0).used, run.room.copy()
            for violation in broken:
                least = used[violation.instance, MEMORY] / 2
                room[violation.instance, MEMORY] = max(least, used[violation.instance, MEMORY] - violation.excess)
            run = replace(run, room=room).annealed(aim, hot, cold, work, seed + attempt, clock)
        return replace(run, cost=run.cost + aim.scale_ms * INVALID)
