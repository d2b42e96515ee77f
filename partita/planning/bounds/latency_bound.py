"""A bound on the latency from the cuts that weights and support force, branches included."""

from itertools import count

import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.cover_program import CoverProgram
from partita.planning.bounds.latency_terms import LatencyTerms
from partita.planning.bounds.path_bound import long_paths
from partita.planning.bounds.relaxation import Floats, Integers, Relaxation, relaxation_of
from partita.planning.bounds.set_search import SetSearch, most_units
from partita.planning.inputs.indexed_problem import IndexedProblem

_STEADINESS = 0.7
"""The share of the best prices so far in the next ones. The program's own prices swing too far."""
_CLOSE = 1e-4
"""The search ends once no prices could raise the bound by this share of the plan's time."""
# The bound is skipped if the budget doesn't cover the fewest passes. The tables are sized to leave time for the larger
# number: finer tables round the weights less, and more passes find better prices.
_FEWEST_PASSES, _PASSES = 8, 50


def latency_bound(problem: IndexedProblem, plan_ms: float, budget: Budget) -> float:
    """A lower bound on the latency: what the instances would spend if each picked its own units, for a price each.

    Give each sum of the `LatencyTerms` a rate, so that a stage's rates add up to at most 1. A plan's latency is then at
    least the total of its instances' terms at those rates. Each unit is on one instance, so that total is the sum of
    all prices plus, for each instance, its terms less its units' prices. This is at least the least for any set that
    fits the instance's room. It holds at any rates and prices (a Lagrangian relaxation), and column generation finds
    good ones. Each pass takes one `SetSearch` table for each device, and one linear program.
    """
    if len(problem.units) > most_units(problem, budget.left / _FEWEST_PASSES):
        return 0.0
    sums = LatencyTerms(problem, long_paths(problem)[0])
    relaxed = relaxation_of(problem, sums.terms, plan_ms, sums.forks)
    if not relaxed.conditions:
        return 0.0
    stages = np.array(sums.stages)
    pricer = _LatencyPricer(relaxed, stages, budget)
    # The rates and prices start as those of the path alone, on the fastest devices.
    rates = np.diff(stages, prepend=-1).astype(np.float64)
    prices = relaxed.own_times(rates[relaxed.sum_indexes]).min(axis=0, initial=1)
    best, best_prices, best_rates = -np.inf, prices, rates
    for turn in count():
        if budget.is_spent:
            break
        if (bound := pricer.bound(prices, rates, turn)) > best:
            best, best_prices, best_rates = bound, prices, rates
        cover = pricer.program.solve()
        if min(1, cover.cost) - best < _CLOSE:
            break
        prices = _STEADINESS * best_prices + (1 - _STEADINESS) * cover.unit_prices
        rates = _STEADINESS * best_rates + (1 - _STEADINESS) * cover.limit_prices[: len(stages)]
        rates /= np.maximum(np.bincount(stages, rates), 1)[stages]
    # Each instance's sum has at most one summand for each term and price, and stays below what all prices add up to.
    summands = (8 + len(relaxed.conditions) + len(prices)) * sum(relaxed.counts)
    rounding = np.finfo(float).eps * summands * (2 + best_prices.sum())
    return float(np.clip(best - rounding, 0, 1 - rounding)) * plan_ms


class _LatencyPricer:
    """Evaluates the bound at given prices, and holds the linear program that suggests the next ones.

    The program has a limit for each sum, which its stage's column pays for, and then one for each device.
    """

    def __init__(self, relaxed: Relaxation, stages: Integers, budget: Budget) -> None:
        self._relaxed, self._sum_count, devices = relaxed, len(stages), len(relaxed.counts)
        self._searches = [SetSearch(relaxed, device, budget) for device in range(devices)]
        is_limited = relaxed.room_shares.sum(axis=1) >= 1
        self._rooms = [
            search.widest(budget.left / _PASSES / is_limited.sum()) if is_limited[device] else 1
            for device, search in enumerate(self._searches)
        ]
        penalties = relaxed.lone_times()[~is_limited].min(axis=0, initial=1)
        self.program = CoverProgram(penalties, np.concatenate([np.zeros(len(stages)), relaxed.counts]), budget)
        pays_for = np.pad(np.equal.outer(np.arange(stages[-1] + 1), stages), ((0, 0), (0, devices)))
        self.program.add(np.zeros((len(pays_for), len(penalties)), bool), -1.0 * pays_for, cost=1.0)

    def bound(self, prices: Floats, rates: Floats, turn: int) -> float:
        """The bound at these prices and rates. The cheapest sets that it finds are added to the program."""
        relaxed, bound = self._relaxed, float(prices.sum())
        for device, (search, room) in enumerate(zip(self._searches, self._rooms, strict=True)):
            # Sizes are rounded down, so each set that fits is below `room`.
            sizes, empty = (relaxed.room_shares[device] * room).astype(int), np.append(np.inf, np.zeros(room))
            table = search.table(empty, sizes, rates[relaxed.sum_indexes], prices)
            bound += relaxed.counts[device] * table.least[room]
            ends = search.ends(-table.cells[:, room] - table.rests + (0 if turn else 2), turn)
            sets = search.sets(table, ends, np.full(len(ends), room))
            uses = np.zeros((len(sets), self._sum_count + len(relaxed.counts)))
            rows, terms = np.nonzero(relaxed.terms_met(sets))
            np.add.at(uses, (rows, relaxed.sum_indexes[terms]), search.times[terms])
            uses[:, self._sum_count + device] = 1
            self.program.add(sets, uses)
        return bound
