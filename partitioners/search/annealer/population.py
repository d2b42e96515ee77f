"""Chooses the annealing runs of each round, and keeps their best results.

No one start, temperature or level suits all graphs, so each run draws its own. Some runs start from a seed, which is a
pipeline or a baseline's layout. The others reheat one of the best results so far, the elite, often at a finer level.
As the rounds go by, more runs start from the elite. Temperatures here are shares of `Settings.scale_ms`.
"""

import math
import random
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from partita.partitioners.search.annealer.budget import Budget
from partita.partitioners.search.annealer.cluster_graph import MEMORY, capacity_of
from partita.partitioners.search.annealer.levels import Level
from partita.partitioners.search.annealer.pipelines import depth_first_order, pipeline
from partita.partitioners.search.annealer.runs import Cooling, Run
from partita.partitioners.search.annealer.settings import Settings
from partita.partitioners.search.coarse_graphs import coarsened
from partita.partitioners.search.ranking import OTHER_OBJECTIVE, Ranking
from partita.planning.clock import Clock
from partita.planning.layout import Layout
from partita.planning.objective import Objective

# More runs in a round keep more threads busy, but learn from each other later.
_RUNS_A_ROUND = 6
# How many results are kept to start from. More keeps variety, and spreads the runs thinner.
_ELITE = 8
# How many of them the ranking sees at the end of a phase. Each costs a few simulations.
_FINALISTS = 4
# The topological orders in which each level is cut into a pipeline, at effort 1 and at most. Each costs one run of the
# dynamic program, and may show a narrow cut that the others hide.
_ORDERS, _MOST_ORDERS = 4, 24
# A level is left out if a run would have less work than this for each cluster, too little to try each several times.
_LEAST_WORK_A_CLUSTER = 600
# It is also left out above this many clusters x instances, which bounds the memory of its arrays.
_MOST_CELLS = 4e6
# What the exact check of memory is counted as, for each node. Less checks more of a round's results, and takes longer.
_WORK_A_CHECKED_NODE = 3e4
# The share of the elite's runs for a latency that reheat only a window of the graph. The rest reheat all of it.
_FOCUSED_SHARE = 0.85
# The share of the seeds' scheduled runs that go to the finest level. The rest make larger moves, at the seed's own.
_REFINED_SHARE = 0.6
# Results whose costs are within this share are taken for one. More keeps the elite varied, and may drop a near tie.
_SAME_COST = 5e-5


class Population:
    def __init__(
        self, ranking: Ranking, budget: Budget, starts: Sequence[Layout], threads: Executor, clock: Clock
    ) -> None:
        """Makes the levels and the seeds. `starts` may break limits."""
        self._ranking, self._budget, self._threads, self._clock = ranking, budget, threads, clock
        self._problem = problem = ranking.problem
        self._is_latency = problem.objective is Objective.LATENCY
        self._random = random.Random(0)
        self._capacity = capacity_of(problem)
        self._lasting_bytes = float(sum(problem.topology.lasting_bytes().values()))
        # A window is most of a small graph, and on a large one, building its level takes longer than the run.
        self._can_focus = 50 < len(problem.nodes) < budget.work / 500
        # A scheduled step takes about twice the clusters, so this is the most of which a run can still try each.
        self._most_scheduled = math.sqrt(budget.work / 2)
        self._levels = self._affordable_levels()
        self._settings = self._settings_for(is_scheduled=True)
        self._elite: list[Run] = []
        adopted = [Run(level, level.adopt(layout), self._capacity) for level in self._levels for layout in starts]
        pipelines = _distinct([run.priced(self._settings) for run in self._pipelines()])
        for run in pipelines[:2]:
            self._offer(run)
        self._seeds = pipelines + adopted

    @property
    def best_cost(self) -> float:
        return (self._elite or self._seeds)[0].cost

    @property
    def best_layout(self) -> Layout:
        """The layout that is best by the loop's own prices. It may break limits."""
        return (self._elite or self._seeds)[0].layout(self._settings_for(is_scheduled=True))

    def begin_phase(self, is_scheduled: bool) -> None:
        """Change how candidates are priced. What was found so far joins the seeds, and all are priced anew."""
        self._settings = self._settings_for(is_scheduled)
        levels, best = self._phase_levels(), self._ranking.best
        seeds = [run for run in self._seeds if run.level in levels] + self._elite
        seeds += [Run(level, level.adopt(best.layout), self._capacity) for level in levels if best]
        self._seeds, self._elite = _distinct([run.priced(self._settings) for run in seeds]), []

    def run_round(self, progress: float) -> None:
        """Make one round's runs on the threads. As `progress` goes from 0 to 1, more start from the very best."""
        best = self._ranking.best
        # The more subgraphs a plan has, the less each change to it is worth, so beyond 40 the runs get cooler.
        heat = self._budget.temperature_factor * min(1.0, 40 / len(best.layout)) if best else 1.0
        random_seeds = [self._random.getrandbits(62) for _ in range(_RUNS_A_ROUND)]
        found = _distinct(list(self._threads.map(lambda seed: self._run(progress, heat, seed), random_seeds)))
        if np.isfinite(self._capacity[:, MEMORY]).any():
            found = self._within_memory(found, heat)
        self._elite = _distinct(self._elite + found)[:_ELITE]

    def offer_best(self) -> None:
        self._offer(self._elite[0])

    def offer_runners_up(self) -> None:
        """The loop prices handovers only roughly, so the ranking may prefer one of these to the best."""
        for run in self._elite[1:_FINALISTS]:
            self._offer(run)

    def _offer(self, run: Run) -> None:
        for scored in run.scored_layouts(self._ranking, self._settings):
            self._ranking.keep(scored)

    def _affordable_levels(self) -> list[Level]:
        """The levels that a run has the work for, finest first."""
        every = coarsened(self._problem)
        most = min(self._budget.work / _LEAST_WORK_A_CLUSTER, _MOST_CELLS / len(self._capacity))
        chosen = [clusters for clusters in every if len(clusters) <= most]
        if self._problem.known_layouts:
            # Coarser levels would only spoil those layouts.
            chosen = chosen[: 1 + sum(len(clusters) > self._most_scheduled for clusters in chosen)]
        return [Level(self._ranking, clusters) for clusters in chosen or every[-1:]]

    def _phase_levels(self) -> list[Level]:
        most = self._most_scheduled if self._settings.is_scheduled else math.inf
        return [level for level in self._levels if len(level.clusters) <= most] or self._levels[-1:]

    def _settings_for(self, is_scheduled: bool) -> Settings:
        """The ranking's score as a sum, which the loop can update: its tangent at the best plan so far."""
        best, penalty = self._ranking.best, self._ranking.handover_penalty
        scale_ms = (best.ms if best else float(self._levels[-1].fastest_ms.sum())) or 1.0
        # The slope is taken six handovers further on, since a faster plan tends to have more.
        handover_ms = penalty * scale_ms / (6 + (best.handovers if best else 0))
        smoothing = 0.0 if self._is_latency else 4.0
        return Settings(self._is_latency, is_scheduled, scale_ms, handover_ms, penalty * OTHER_OBJECTIVE, smoothing)

    def _pipelines(self) -> list[Run]:
        # A period bears only the handovers of its own stage.
        handover_ms = self._settings.handover_ms / (1 if self._is_latency else len(self._capacity))
        orders = max(1, min(_MOST_ORDERS, round(_ORDERS * self._budget.round_factor**2)))
        runs = []
        for level in self._levels:
            for number in range(orders):
                if number and self._clock.is_out:
                    break
                # Each other pipeline ignores handovers, for variety.
                price = 0.0 if number % 2 else handover_ms
                order = depth_first_order(level, number)
                if candidate := pipeline(level, order, self._capacity, self._is_latency, price):
                    runs.append(Run(level, candidate, self._capacity))
        return runs

    def _run(self, progress: float, heat: float, seed: int) -> Run:
        """Draw one run's settings, start and temperature, and make it. It depends on no other run of its round."""
        draws, settings = random.Random(seed), self._settings
        settings = settings._replace(
            smoothing=draws.choice((0.0, 0.02, 0.1)) if self._is_latency else _log_uniform(draws, 2, 12),
            reorder_share=draws.choice((0.1, 0.4)),
        )
        if self._is_latency:
            # A move that adds much work rarely shortens a latency, so two runs in three don't schedule such moves.
            settings = settings._replace(max_added_ms=draws.choice((0.07, 0.07, math.inf)) * settings.scale_ms)
        # The elite's share of the runs grows from 35% to 80%.
        if not self._elite or draws.random() > 0.35 + 0.45 * progress:
            start, hot = self._start_from_seed(draws)
        else:
            start, hot = self._start_from_elite(settings, progress, draws)
        if draws.random() < 0.3:
            # `_within_memory` took from the capacity what one placement's tensors needed, which may be free in another.
            # Cuts can also free the model's inputs and outputs, which the loop counts as always live.
            start = replace(start, capacity=self._capacity + np.array([0, draws.choice((0, self._lasting_bytes))]))
        cooling = Cooling(hot * heat, min(hot / 4, 3e-4) * heat, self._budget.run_work)
        return start.annealed(settings, cooling, seed, self._clock)

    def _start_from_seed(self, draws: random.Random) -> tuple[Run, float]:
        """A start and a temperature. Loads are best balanced from anywhere in large pieces, and schedules in detail."""
        if not self._settings.is_scheduled:
            return _near_the_front(draws, self._seeds, 1.5), _log_uniform(draws, 0.008, 0.05)
        start, hot = _near_the_front(draws, self._seeds, 4), _log_uniform(draws, 0.003, 0.02)
        levels = self._phase_levels()
        if start.level in levels and draws.random() < _REFINED_SHARE:
            start = start.refined(levels[0])
        return start, hot

    def _start_from_elite(self, settings: Settings, progress: float, draws: random.Random) -> tuple[Run, float]:
        """A start and a temperature, which is lower than a seed's so that the run keeps most of what is good."""
        start, hot = _near_the_front(draws, self._elite, 1 + 2 * progress), _log_uniform(draws, 5e-4, 0.02)
        levels = self._phase_levels()
        if self._is_latency and settings.is_scheduled and self._can_focus and draws.random() < _FOCUSED_SHARE:
            detail, middle = draws.choice(self._levels[:2]), draws.random()
            width = round(_log_uniform(draws, 15, 80))
            # A window can be hotter, since the rest of the plan moves only in whole subgraphs.
            return start.focused(self._ranking, settings, detail, middle, width), _log_uniform(draws, 0.005, 0.06)
        if start.level in levels:
            # The same level, the next finer one, or the finest.
            return start.refined(levels[max(0, levels.index(start.level) - draws.choice((0, 1, 1, 9)))]), hot
        if len(levels[0].clusters) == len(self._problem.nodes):
            # It has a window's level, which only single nodes are sure to refine.
            return start.refined(levels[0]), hot
        return start, hot

    def _within_memory(self, runs: list[Run], heat: float) -> list[Run]:
        """As many of the first runs as there is work to check, each repaired by short, cool runs if it must be."""
        work, ranking = self._budget.work, self._ranking
        count = max(1, int(work * _RUNS_A_ROUND / _WORK_A_CHECKED_NODE / len(self._problem.nodes)))
        cooling, seed = Cooling(0.003 * heat, 1e-4 * heat, work / 4), self._random.getrandbits(62)

        def repaired(run: Run) -> Run:
            return run.within_memory(ranking, self._settings, cooling, seed, self._clock)

        return list(self._threads.map(repaired, runs[:count]))


def _log_uniform(draws: random.Random, least: float, most: float) -> float:
    return float(least * (most / least) ** draws.random())


def _near_the_front(draws: random.Random, runs: list[Run], bias: float) -> Run:
    """A random one of `runs`. At a `bias` of 1 all are as likely, and above it the first are likelier."""
    return runs[int(len(runs) * draws.random() ** bias)]


def _distinct(runs: list[Run]) -> list[Run]:
    """The runs, cheapest first. Of those that cost about the same, only the cheapest is kept."""
    kept: list[Run] = []
    for run in sorted(runs, key=lambda each: each.cost):
        if not kept or run.cost > kept[-1].cost * (1 + _SAME_COST):
            kept.append(run)
    return kept
