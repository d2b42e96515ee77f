"""One annealing run, from hot to cold."""

import math
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from partita.partitioners.search.annealer.candidate import Candidate, usage_of
from partita.partitioners.search.annealer.cluster_graph import MEMORY, Floats
from partita.partitioners.search.annealer.levels import Level
from partita.partitioners.search.annealer.loader import markov_chain_class
from partita.partitioners.search.annealer.settings import INVALID, Settings
from partita.partitioners.search.ranking import Ranking, ScoredLayout
from partita.partitioners.search.timetable import joined
from partita.planning.clock import Clock
from partita.planning.layout import Layout
from partita.planning.limits.violations import Violation
from partita.planning.subgraph_groups import group

# The fewest temperatures in a run. More cool more smoothly, but each begins by pricing the candidate again.
_LEAST_TEMPERATURES = 30
# The last few are all but zero, so that a run ends in a local minimum.
_QUENCHING_TEMPERATURES = 2
# About 40 ms. The clock is read between calls of the loop, so less keeps a deadline better. But each call waits for the
# GIL when it returns.
_MOST_WORK_A_CALL = 4e6
# How often a run that exceeds the exact peak memory goes on with less capacity. Each try costs a check and a short run.
_REPAIRS = 5


class Cooling(NamedTuple):
    """A geometric cooling schedule. Its temperatures are shares of `Settings.scale_ms`."""

    hot: float
    cold: float
    work: float

    def temperatures(self) -> list[float]:
        count = max(_LEAST_TEMPERATURES, math.ceil(self.work / _MOST_WORK_A_CALL)) if self.work else 1
        falling = [
            self.hot * (self.cold / self.hot) ** (step / count) for step in range(count - _QUENCHING_TEMPERATURES)
        ]
        return [*falling, *[self.cold / 100] * _QUENCHING_TEMPERATURES][:count]


@dataclass(frozen=True, slots=True)
class Run:
    """Where a run starts, or what it found."""

    level: Level
    candidate: Candidate
    capacity: Floats
    """The limits that the run keeps to, as in `capacity_of`. Those on memory may differ from the devices' own."""
    cost: float = math.inf

    def annealed(self, settings: Settings, cooling: Cooling, seed: int, clock: Clock) -> "Run":
        """The best candidate of a run from this one. It depends only on the arguments, and so not on the thread."""
        graph, current, best = self.level.graph, self.candidate.copy(), self.candidate.copy()
        chain = markov_chain_class()(graph, self.capacity, settings, current, usage_of(graph, current), best, seed)
        temperatures = np.array(cooling.temperatures()) * settings.scale_ms
        count = len(temperatures)
        at_once = int(_MOST_WORK_A_CALL * count / (cooling.work or 1.0)) or 1
        for first in range(0, count, at_once):
            cost = chain.anneal(temperatures[first : first + at_once], cooling.work / count)
            if clock.is_out:
                break
        return replace(self, candidate=best, cost=cost)

    def priced(self, settings: Settings) -> "Run":
        """The same candidate, with its cost under `settings`."""
        return self.annealed(settings, Cooling(1.0, 1.0, work=0.0), 0, Clock(None))

    def layout(self, settings: Settings) -> Layout:
        return self.level.layout(self.priced(settings._replace(is_scheduled=True)).candidate)

    def refined(self, level: Level) -> "Run":
        """The same placement at `level`, whose clusters are parts of this level's."""
        return self if level is self.level else Run(level, level.refine(self.candidate, self.level), self.capacity)

    def focused(self, ranking: Ranking, settings: Settings, detail: Level, middle: float, width: int) -> "Run":
        """The same placement at a level of its own, which is fine only in a window.

        The window has `width` clusters of `detail`, around the share `middle` of the way through the plan. Elsewhere
        each subgraph is one cluster. A latency is a sum of many parts, so reheating one leaves the others as good as
        they were, and is quick to price.
        """
        layout, cluster_of = self.layout(settings), detail.cluster_of.tolist().__getitem__
        parts = [
            (position, list(nodes))
            for position, subgraph in enumerate(layout)
            for _, nodes in groupby(sorted(subgraph.nodes, key=cluster_of), key=cluster_of)
        ]
        first = round(middle * len(parts) - width / 2)
        clusters: dict[tuple[int, int], list[int]] = {}
        for index, (position, nodes) in enumerate(parts):
            place_in_window = min(max(index, first - 1), first + width)
            clusters.setdefault((position, place_in_window), []).extend(nodes)
        level = Level(ranking, list(clusters.values()))
        return Run(level, level.adopt(layout), self.capacity)

    def scored_layouts(self, ranking: Ranking, settings: Settings) -> list[ScoredLayout]:
        """The candidate's placement in several groupings: the subgraphs of its own schedule, and fewer."""
        problem = ranking.problem
        scheduled = self.layout(settings)
        fewest = group(problem, self.candidate.instance[self.level.cluster_of].tolist())
        layouts = [scheduled, fewest]
        if settings.is_latency and len(scheduled) > len(fewest):
            layouts.append(joined(problem, scheduled))
        return [ranking.judge(each) for each in layouts]

    def within_memory(self, ranking: Ranking, settings: Settings, cooling: Cooling, seed: int, clock: Clock) -> "Run":
        """This run if it passes the exact check of peak memory, or else a repaired one, or else one that costs more.

        The loop only estimates the live tensors. So a repair takes from an instance's capacity what the estimate fell
        short by, and anneals again.
        """
        run = self
        for attempt in range(_REPAIRS + 1):
            is_invalid = run.cost > settings.scale_ms * INVALID / 1000
            if is_invalid or not (broken := run._memory_violations(ranking, settings)):
                return run
            if attempt == _REPAIRS or clock.is_out:
                break
            used, capacity = usage_of(run.level.graph, run.candidate).used_bytes[:, MEMORY], run.capacity.copy()
            for violation in broken:
                estimate = used[violation.instance]
                # At most half goes at once, since moving some nodes away also frees their tensors.
                capacity[violation.instance, MEMORY] = max(estimate / 2, estimate - violation.excess)
            run = replace(run, capacity=capacity).annealed(settings, cooling, seed + attempt, clock)
        return replace(run, cost=run.cost + settings.scale_ms * INVALID)

    def _memory_violations(self, ranking: Ranking, settings: Settings) -> list[Violation]:
        """The memory limits that are broken, in the grouping that exceeds them least."""
        options = [
            [each for each in scored.broken if each.limit == "max_memory_bytes"]
            for scored in self.scored_layouts(ranking, settings)
        ]
        return min(options, key=lambda found: sum(each.excess for each in found))
