"""The bounds that a search asks for: a cheap one before it starts, and costlier ones once it has a plan."""

import math

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.path_bound import path_bound
from partita.planning.bounds.quick_bound import even_share, quick_bound
from partita.planning.clock import Clock
from partita.planning.inputs.indexed_problem import IndexedProblem

_CLOSE = 0.9999
"""A bound that reaches this share of the plan's time is taken to meet it."""
_SMALL_GAP = 0.015
"""At the default effort, a gap below this is not worth the time."""
_WORK = 200_000
"""The budget at the default effort, in about microseconds. More gives tighter bounds, and takes longer."""
_THOROUGH = 5.0
"""Up to this effort, the work grows faster than the effort does."""


def first_bound(problem: IndexedProblem) -> float:
    """A time that no valid plan's objective is below, in nearly linear time."""
    return max(quick_bound(problem), 0.0 if problem.objective.is_streamed else path_bound(problem))


def proved_bound(problem: IndexedProblem, known_bound_ms: float, plan_ms: float, clock: Clock) -> float:
    """A bound of at least `known_bound_ms`, given a valid plan that takes `plan_ms`. Its work grows with the effort."""
    effort, bound = problem.options["effort"], known_bound_ms
    if not bound < min(_CLOSE, 1 - _SMALL_GAP / max(1.0, effort) ** 2) * plan_ms < math.inf or clock.is_out:
        return known_bound_ms
    # numpy and HiGHS are slow to import, which easy problems are spared.
    from partita.planning.bounds.latency_bound import latency_bound
    from partita.planning.bounds.period_bound import period_bound
    from partita.planning.bounds.work_bound import work_bound

    budget = Budget(_WORK * effort * min(max(1.0, effort), _THOROUGH) ** 1.5, clock)
    if not problem.objective.is_streamed:
        bound = max(bound, latency_bound(problem, plan_ms, budget))
        # The busiest instance bounds the latency too, but says little where the instances are mostly idle.
        if 2 * even_share(problem) < bound:
            return bound
    if bound < _CLOSE * plan_ms and not budget.is_spent:
        bound = max(bound, work_bound(problem, plan_ms, budget))
    if bound < _CLOSE * plan_ms and not budget.is_spent:
        bound = max(bound, period_bound(problem, bound, plan_ms, budget))
    return bound
