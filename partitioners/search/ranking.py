"""Checks and prices the layouts that a search comes up with, and picks one."""

import math
from dataclasses import dataclass

from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Layout
from partita.planning.limits.violations import Violation, violations
from partita.planning.objective import Objective
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import Timing, simulate
from partita.planning.subgraph_groups import group

# A plan's score is its time multiplied by its handovers to this power. A JSON graph's times are taken as exact, so
# handovers only break ties. A real model's cuts also cost fusions and calls that no price shows, and a stream's need
# more requests in flight: twice the handovers must save 1.4% of its latency, or 7% of its period.
_TIE_BREAKING = 1e-4
_REAL_MODEL = {Objective.LATENCY: 0.02, Objective.THROUGHPUT: 0.1}
OTHER_OBJECTIVE = 0.05
"""How much the time that isn't the objective matters, beside handovers."""
TOLERANCE = 1e-9
"""Times within this share of each other are equal."""
_SMALLEST_GAP = 1.5e-4
"""A plan within this share of the bound ends a search. Less would spend seconds on gains that nobody could measure."""
_HEAVIEST_TENSOR = 8.0
"""The most handovers that one tensor counts as, so that a huge one doesn't hide the number of cuts."""


@dataclass(frozen=True, slots=True)
class ScoredLayout:
    layout: Layout
    timing: Timing
    ms: float
    """The time that the objective measures."""
    handovers: float
    """One for each subgraph and about one for each tensor passed between instances, plus those that support causes."""
    score: float
    """The time, with a penalty for handovers. Lower is better."""
    broken: list[Violation]


class Ranking:
    """The valid layouts so far. The best has the lowest score of those no slower than any baseline."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.handover_penalty = _REAL_MODEL[problem.objective] if problem.graph.runnable else _TIE_BREAKING
        """The power of its handovers by which a plan's time is multiplied."""
        sizes, writer = problem.topology.tensor_bytes, problem.topology.writer
        typical = max(1.0, sum(sizes) / max(1, len(sizes)))
        self.tensor_handovers = [
            0.0 if source == NO_WRITER else min(_HEAVIEST_TENSOR, (1 + size / typical) / 2)
            for size, source in zip(sizes, writer, strict=True)
        ]
        # Every plan also counts the handovers that support alone causes, or the fallback alone would nearly always win.
        by_support = group(problem, [allowed[0] for allowed in problem.allowed])
        self._usual_handovers = self._handovers(simulate(problem, by_support)) - 1
        self._ceiling_ms = math.inf
        self._front: list[ScoredLayout] = []

    @property
    def best(self) -> ScoredLayout | None:
        fast_enough = [each for each in self._front if each.ms <= self._ceiling_ms * (1 + TOLERANCE / 1000)]
        return min(fast_enough, key=lambda each: each.score, default=None)

    @property
    def fastest(self) -> ScoredLayout | None:
        return min(self._front, key=lambda each: each.ms, default=None)

    def is_settled(self, bound_ms: float) -> bool:
        """Whether no plan could be noticeably better, if none is faster than `bound_ms`."""
        best = self.best
        if not best or best.ms > bound_ms * (1 + max(_SMALLEST_GAP, self.handover_penalty / 10)):
            return False
        # A plan that is as fast might still be tidier.
        return len(best.layout) <= 2 * len({instance for instance, _ in best.layout})

    def judge(self, layout: Layout) -> ScoredLayout:
        problem = self.problem
        timing = simulate(problem, layout)
        ms = timing.of(problem.objective)
        other = timing.of(problem.objective.other)
        handovers = self._usual_handovers + self._handovers(timing)
        # The offset keeps plans that take no time apart.
        score = (ms + 1e-300) * (handovers * (other / ms if ms else 1) ** OTHER_OBJECTIVE) ** self.handover_penalty
        return ScoredLayout(layout, timing, ms, handovers, score, violations(problem, layout))

    def _handovers(self, timing: Timing) -> float:
        crossing = sum([self.tensor_handovers[tensor] for step in timing.steps for tensor in step.moved_in])
        return len(timing.steps) + crossing

    def keep(self, candidate: ScoredLayout, is_baseline: bool = False) -> None:
        """Keep the candidate, unless it is invalid or another beats it on both time and score."""
        if candidate.broken:
            return
        ms, score = candidate.ms, candidate.score
        if not any(each.ms <= ms and each.score <= score for each in self._front):
            self._front = [each for each in self._front if each.ms < ms or each.score < score] + [candidate]
        if is_baseline:
            self._ceiling_ms = min(self._ceiling_ms, ms)

    def offer(self, layout: Layout, is_baseline: bool = False) -> ScoredLayout:
        candidate = self.judge(layout)
        self.keep(candidate, is_baseline)
        return candidate
