"""A bound on the busiest instance's total time, from the work and the moves that support and weights force."""

import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.busy_terms import busy_relaxation
from partita.planning.bounds.cover_program import CoverProgram
from partita.planning.bounds.relaxation import TIME_CAP, Floats, Relaxation
from partita.planning.bounds.set_search import SetSearch, most_units
from partita.planning.inputs.indexed_problem import IndexedProblem

# Units are left out until the budget covers the fewest passes. After the most, the period bound gets what is left.
_FEWEST_PASSES, _MOST_PASSES = 4, 40
_CLOSE = 1e-4
"""The search ends once no multipliers could raise the bound by this share of the plan's time."""
_ROUNDING = 1e-8
"""Taken off the bound, so that rounding in its sums can't lift it above a plan."""


def work_bound(problem: IndexedProblem, plan_ms: float, budget: Budget) -> float:
    """A lower bound on the busiest instance's time, which is at least any weighted mean of the instances' times.

    Each device's room gets a Lagrange multiplier too, and all the room that there is is credited back. A device's
    instances take no less than one instance with all their units would. So the least mean is found by assigning the
    units to devices: exactly for the device with the slowest moves, while the others move for nothing. A linear program
    over the assignments found so far gives the next weights and multipliers (Kelley's cutting planes), and the bound
    holds at any. Each pass takes one `SetSearch` table and one linear program.
    """
    if len(set(problem.allowed)) == 1 and sum(problem.topology.weight_bytes) <= min(problem.weight_room):
        return 0.0
    relaxed = busy_relaxation(problem, plan_ms, most_units(problem, budget.left / _FEWEST_PASSES))
    if not relaxed.conditions:
        return 0.0
    counts = np.array(relaxed.counts)[:, None]
    assigner = _Assigner(relaxed, budget)
    # Each device has three limits: the mean time of its instances, and the two measures of their room.
    is_time = np.tile([1.0, 0, 0], (len(counts), 1))
    program = CoverProgram(np.array([TIME_CAP]), 1 - is_time.ravel(), budget)
    program.add(np.array([[False]]), -is_time.reshape(1, -1), cost=1.0)
    prices, best = is_time * counts / counts.sum(), 0.0
    for _ in range(_MOST_PASSES):
        uses = assigner.assign(prices / counts) / counts
        best = max(best, (prices * uses).sum() * (1 - _ROUNDING) - prices[:, 1:].sum())
        program.add(np.array([[True]]), uses.reshape(1, -1))
        if budget.is_spent or (cover := program.solve()).cost - best < _CLOSE:
            break
        prices = cover.limit_prices.reshape(-1, 3)
        prices /= max(1, prices[:, 0].sum())
    return float(np.clip(best - _ROUNDING, 0, 1 - _ROUNDING)) * plan_ms


class _Assigner:
    """Finds the cheapest assignment of units to devices, at given multipliers."""

    def __init__(self, relaxed: Relaxation, budget: Budget) -> None:
        self._relaxed = relaxed
        self._uses = np.concatenate([np.minimum(relaxed.own_times(), TIME_CAP)[:, None], relaxed.room_uses()], axis=1)
        """What each unit uses of each device's three limits, indexed by device, limit and unit."""
        is_move = np.array([bool(condition.lacks_any) for condition in relaxed.conditions])
        self._linked = int(relaxed.times[:, is_move].sum(axis=1).argmax())
        self._search = SetSearch(relaxed, self._linked, budget)

    def assign(self, prices: Floats) -> Floats:
        """What the cheapest assignment at these prices uses of each device's limits."""
        linked, costs = self._linked, prices[:, :, None] * self._uses
        elsewhere = np.where(self._relaxed.may_run, costs.sum(axis=1), np.inf)
        elsewhere[linked] = np.inf
        has = self._search.cheapest(prices[linked, 0], elsewhere.min(axis=0) - costs[linked, 1:].sum(axis=0))
        is_on = np.equal.outer(np.arange(len(costs)), np.where(has, linked, elsewhere.argmin(axis=0)))
        uses: Floats = (self._uses * is_on[:, None]).sum(axis=2)
        uses[linked, 0] = self._search.times[self._relaxed.terms_met(has[None])[0]].sum()
        return uses
