"""A bound on the busiest instance's total time, from the work and the moves that support and weights force."""

import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.busy_loads import busy_loads
from partita.planning.bounds.cover_program import CoverProgram
from partita.planning.bounds.loads import NEVER, Floats, Loads
from partita.planning.bounds.set_search import SetSearch, most_units
from partita.planning.inputs.indexed_problem import IndexedProblem

_FEWEST_PASSES, _MOST_PASSES = 4, 40
_CLOSE = 1e-4
_ROUNDING = 1e-8


def work_bound(problem: IndexedProblem, plan_ms: float, budget: Budget) -> float:
    """The busiest instance has at least any weighted mean of the instances' totals.

    Room gets a rent too, and all that there is is credited back. A device's instances pay no less than one instance
    with all their units would. So the least mean is found by dealing out the units among devices: exactly for the
    device with the dearest moves, while the others move for nothing. A linear program over the deals found so far
    gives the next weights and rents (Kelley's cutting planes), and the bound holds at any.
    """
    if len(set(problem.allowed)) == 1 and sum(problem.topology.weight_bytes) <= min(problem.weight_room):
        return 0.0
    loads = busy_loads(problem, plan_ms, most_units(problem, budget.left / _FEWEST_PASSES))
    if not loads.conditions:
        return 0.0
    counts = np.array(loads.counts)[:, None]
    dealer = _Dealer(loads, budget)
    # By device: limits for the mean time of its instances, and for the two measures of their room.
    is_time = np.tile([1.0, 0, 0], (len(counts), 1))
    program = CoverProgram(np.array([NEVER]), 1 - is_time.ravel(), budget)
    program.add(np.array([[False]]), -is_time.reshape(1, -1), cost=1.0)
    prices, best = is_time * counts / counts.sum(), 0.0
    for _ in range(_MOST_PASSES):
        uses = dealer.deal(prices / counts) / counts
        best = max(best, (prices * uses).sum() * (1 - _ROUNDING) - prices[:, 1:].sum())
        program.add(np.array([[True]]), uses.reshape(1, -1))
        if budget.is_spent or (cover := program.solve()).cost - best < _CLOSE:
            break
        prices = cover.limit_prices.reshape(-1, 3)
        prices /= max(1, prices[:, 0].sum())
    return float(np.clip(best - _ROUNDING, 0, 1 - _ROUNDING)) * plan_ms


class _Dealer:
    def __init__(self, loads: Loads, budget: Budget) -> None:
        self._loads = loads
        self._uses = np.concatenate([np.minimum(loads.own_times(), NEVER)[:, None], loads.room_uses()], axis=1)
        """By device, limit and unit."""
        is_move = np.array([bool(condition.lacks_any) for condition in loads.conditions])
        self._linked = int(loads.times[:, is_move].sum(axis=1).argmax())
        self._search = SetSearch(loads, self._linked, budget)

    def deal(self, prices: Floats) -> Floats:
        """By device and limit: what the cheapest deal at these prices uses."""
        linked, costs = self._linked, prices[:, :, None] * self._uses
        elsewhere = np.where(self._loads.may_run, costs.sum(axis=1), np.inf)
        elsewhere[linked] = np.inf
        has = self._search.cheapest(prices[linked, 0], elsewhere.min(axis=0) - costs[linked, 1:].sum(axis=0))
        is_on = np.equal.outer(np.arange(len(costs)), np.where(has, linked, elsewhere.argmin(axis=0)))
        uses: Floats = (self._uses * is_on[:, None]).sum(axis=2)
        uses[linked, 0] = self._search.times[self._loads.charged(has[None])[0]].sum()
        return uses
