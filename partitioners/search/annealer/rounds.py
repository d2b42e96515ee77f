"""The search's rounds, and the rule that stops them.

Rounds that price only loads are cheap, and come first. Rounds that price whole schedules follow. Each phase lasts until
it stalls or has used its rounds. Rounds are counted and never timed, so a request always gives the same plan.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from partita.partitioners.search.annealer.budget import Budget
from partita.partitioners.search.annealer.population import Population
from partita.partitioners.search.ranking import Ranking
from partita.planning.objective import Objective

# At effort 1. It bounds the time of a search that keeps making small gains.
_MOST_ROUNDS = 18
# A round has stalled unless it takes this share off the best cost. Less spends rounds on gains too small to notice.
_LEAST_GAIN = 2e-4
# The stalled rounds in a row that end a phase, where the bound is `_WIDE_GAP` or more below the plan. More finds late
# gains, and slows each search. Nearer to the bound less is left to gain, so they fall with the gap's square root.
_LATENCY_PATIENCE, _THROUGHPUT_PATIENCE = 6, 4.5
_WIDE_GAP = 0.3


class _Phase(NamedTuple):
    is_scheduled: bool
    most_rounds: int


class Rounds:
    def __init__(self, ranking: Ranking, budget: Budget) -> None:
        self._ranking, self._budget = ranking, budget
        self._is_latency = ranking.problem.objective is Objective.LATENCY
        self._most_rounds = max(2, round(_MOST_ROUNDS * budget.round_factor))
        self.bound_ms = 0.0
        """A time that no plan beats. The caller may raise it between rounds."""

    def run(self, population: Population) -> Iterator[float]:
        """Have the population offer its results to the ranking. Before each round, yields the share that is done."""
        # Where the ranking gives up much time for fewer handovers, small gains in time matter less.
        least_gain = max(_LEAST_GAIN, self._ranking.handover_penalty / 20)
        played = 0
        for phase in self._phases():
            population.begin_phase(phase.is_scheduled)
            stalled = 0
            for _ in range(phase.most_rounds):
                yield played / (self._most_rounds + 1)
                before = population.best_cost
                population.run_round(min(1.0, played / self._budget.exploring_rounds))
                played += 1
                if population.best_cost < before or not stalled:
                    population.offer_best()
                stalled = 0 if population.best_cost < before * (1 - least_gain) else stalled + 1
                if stalled and stalled >= self._patience():
                    break
            population.offer_runners_up()

    def _phases(self) -> list[_Phase]:
        problem, most = self._ranking.problem, self._most_rounds
        if self._is_latency:
            # The loads say little about a latency, but one round of them finds the placements that run in sequence.
            return [_Phase(False, 1), _Phase(True, most)]
        # A period follows from the loads alone, unless the number or the sizes of the subgraphs matter.
        do_subgraphs_matter = problem.graph.runnable or any(
            each.launch_ms or each.min_subgraph_size > 1 or each.device.max_subgraphs is not None
            for each in problem.instances
        )
        if not do_subgraphs_matter:
            return [_Phase(False, most)]
        unscheduled = most * 2 // 3
        return [_Phase(False, unscheduled), _Phase(True, most - unscheduled)]

    def _patience(self) -> float:
        """How many stalled rounds in a row end a phase. None do until there is a valid plan."""
        best, factor = self._ranking.best, self._budget.round_factor
        if not best:
            return math.inf
        gap = max(0.0, 1 - self.bound_ms / best.ms) if best.ms else 0.0
        most = (_LATENCY_PATIENCE if self._is_latency else _THROUGHPUT_PATIENCE) * factor
        # At a higher effort, a smaller gap counts as wide.
        return most * math.sqrt(min(1.0, gap * max(1.0, factor**2) / _WIDE_GAP))
