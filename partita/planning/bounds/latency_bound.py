"""A bound on the latency from the cuts that weights and support force, branches included."""

from itertools import count

import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.cover_program import CoverProgram
from partita.planning.bounds.latency_accounts import LatencyAccounts
from partita.planning.bounds.loads import Floats, Integers, Loads, loads_of
from partita.planning.bounds.path_bound import long_paths
from partita.planning.bounds.set_search import SetSearch, most_units
from partita.planning.inputs.indexed_problem import IndexedProblem

_STEADINESS = 0.7
"""The share of the best prices so far in the next ones. The program's own prices swing too far."""
_CLOSE = 1e-4
_FEWEST_PASSES, _PASSES = 8, 50


def latency_bound(problem: IndexedProblem, plan_ms: float, budget: Budget) -> float:
    """The least that the instances would spend if each could pick its units, and were paid a price for each.

    Give each of the `LatencyAccounts` a rate, so that a stage's rates add up to at most 1. A plan's latency is then at
    least the sum of what its instances are charged. Each unit is on one instance, so that sum is the sum of all prices
    plus, for each instance, its charges less its units' prices. This is at least the least for any set that fits the
    instance's room. It holds at any rates and prices (a Lagrangian relaxation), and column generation finds good ones.
    """
    if len(problem.units) > most_units(problem, budget.left / _FEWEST_PASSES):
        return 0.0
    accounts = LatencyAccounts(problem, long_paths(problem)[0])
    loads = loads_of(problem, accounts.charges, plan_ms, accounts.forks)
    if not loads.conditions:
        return 0.0
    stages = np.array(accounts.stages)
    pricer = _LatencyPricer(loads, stages, budget)
    # They start as those of the path alone, on the fastest devices.
    rates = np.diff(stages, prepend=-1).astype(np.float64)
    prices = loads.own_times(rates[loads.accounts]).min(axis=0, initial=1)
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
    # Each instance's sum has at most a term for each charge and price, and stays below what all prices add up to.
    terms = (8 + len(loads.conditions) + len(prices)) * sum(loads.counts)
    rounding = np.finfo(float).eps * terms * (2 + best_prices.sum())
    return float(np.clip(best - rounding, 0, 1 - rounding)) * plan_ms


class _LatencyPricer:
    """The program has a limit for each account, which its stage's column pays for, and then one for each device."""

    def __init__(self, loads: Loads, stages: Integers, budget: Budget) -> None:
        self._loads, self._accounts, devices = loads, len(stages), len(loads.counts)
        self._searches = [SetSearch(loads, device, budget) for device in range(devices)]
        is_limited = loads.room_shares.sum(axis=1) >= 1
        self._rooms = [
            search.widest(budget.left / _PASSES / is_limited.sum()) if is_limited[device] else 1
            for device, search in enumerate(self._searches)
        ]
        penalties = loads.lone_times()[~is_limited].min(axis=0, initial=1)
        self.program = CoverProgram(penalties, np.concatenate([np.zeros(len(stages)), loads.counts]), budget)
        pays_for = np.pad(np.equal.outer(np.arange(stages[-1] + 1), stages), ((0, 0), (0, devices)))
        self.program.add(np.zeros((len(pays_for), len(penalties)), bool), -1.0 * pays_for, cost=1.0)

    def bound(self, prices: Floats, rates: Floats, turn: int) -> float:
        """It also gives the program the sets that it finds."""
        loads, bound = self._loads, float(prices.sum())
        for device, (search, room) in enumerate(zip(self._searches, self._rooms, strict=True)):
            # Sizes are rounded down, so each set that fits is below `room`.
            sizes, empty = (loads.room_shares[device] * room).astype(int), np.append(np.inf, np.zeros(room))
            table = search.table(empty, sizes, rates[loads.accounts], prices)
            bound += loads.counts[device] * table.least[room]
            ends = search.ends(-table.cells[:, room] - table.rests + (0 if turn else 2), turn)
            sets = search.sets(table, ends, np.full(len(ends), room))
            uses = np.zeros((len(sets), self._accounts + len(loads.counts)))
            rows, charges = np.nonzero(loads.charged(sets))
            np.add.at(uses, (rows, loads.accounts[charges]), search.times[charges])
            uses[:, self._accounts + device] = 1
            self.program.add(sets, uses)
        return bound
