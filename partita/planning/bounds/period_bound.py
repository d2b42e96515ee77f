"""A bound on the busiest instance's total time, from the cuts that sharing the work forces."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.busy_terms import busy_relaxation
from partita.planning.bounds.cover_program import CoverProgram
from partita.planning.bounds.relaxation import Floats, Relaxation
from partita.planning.bounds.set_search import SetSearch, most_units
from partita.planning.inputs.indexed_problem import IndexedProblem

_CLOSE = 1e-4
"""The bisection ends at an interval of this share of the plan's time."""
# Units are left out until the budget covers the fewest passes. The tables are sized to leave time for the larger
# number: finer tables round the prices less, and more passes find better ones.
_FEWEST_PASSES, _PASSES = 20, 50
_PATIENCE = 3
"""After this many passes that find no new set, the target is taken to be out of reach."""


def period_bound(problem: IndexedProblem, known_ms: float, plan_ms: float, budget: Budget) -> float:
    """A lower bound on the period: the least time in which the instances could earn the prices of all units.

    Each unit has a price, and each instance may pick its own units, whatever the others pick. In a plan they earn all
    prices, and none is busy for less than its nodes, its moves and one launch. So this holds at any prices. Column
    generation finds good ones: for a target time, it tries to cover the units by sets that take less, and raises the
    prices of the units that it can't cover. This is the dual of the configuration linear program. Each pass takes one
    `SetSearch` table for each device, and the target moves by bisection.
    """
    relaxed = busy_relaxation(problem, plan_ms, most_units(problem, budget.left / _FEWEST_PASSES))
    if not relaxed.conditions:
        return 0.0
    pricer = _PeriodPricer(relaxed, budget)
    low, high = known_ms / plan_ms, 1.0
    target, idle = (low + high) / 2, 0
    prices, best = pricer.first_prices, None
    for turn in count():
        if budget.is_spent or high - low < _CLOSE:
            break
        known_sets = len(pricer.times)
        coverage = pricer.coverage(prices, target, turn)
        low = max(low, coverage.bound)
        idle = idle + 1 if len(pricer.times) == known_sets else 0
        if idle > _PATIENCE:
            high, idle = target, 0
        while high - low >= _CLOSE:
            target = target if low < target < high else (low + high) / 2
            pricer.program.allow(pricer.times < target)
            if (cover := pricer.program.solve()).cost > 1e-9:
                best = coverage if not best or coverage.shortfall(target) > best.shortfall(target) else best
                # The program's own prices swing too far.
                prices = (best.prices + np.append(cover.unit_prices, cover.limit_prices)) / 2
                break
            high = pricer.times[cover.amounts > 1e-9].max(initial=0)
    return min(1.0, low) * (1 - 1e-9) * plan_ms


@dataclass(frozen=True, slots=True)
class _Coverage:
    """What the instances could earn at some prices."""

    prices: Floats
    times: Floats
    """The times at which some device could earn more, in ascending order."""
    lacking: Floats
    """What the instances can't earn in less than each of the times, and last, what they can't in any time."""

    @property
    def bound(self) -> float:
        proved = int((self.lacking > 0).sum())
        return float(np.append(self.times, np.inf)[proved - 1]) if proved else 0.0

    def shortfall(self, target: float) -> float:
        return float(self.lacking[np.searchsorted(self.times, target)])


class _PeriodPricer:
    """Evaluates the bound at given prices, and holds the linear program that suggests the next ones.

    Prices are one row: those of the units, and then for each device, those of an instance and of its room.
    """

    def __init__(self, relaxed: Relaxation, budget: Budget) -> None:
        self._counts, self._own = np.array(relaxed.counts), np.minimum(relaxed.own_times(), 2)
        self._searches = [SetSearch(relaxed, device, budget) for device in range(len(relaxed.counts))]
        self._points = min(search.widest(budget.left / _PASSES / len(relaxed.counts)) for search in self._searches)
        self._room = relaxed.room_uses()
        fastest = self._own.min(axis=0) + 1e-9
        self.first_prices = np.append(fastest, np.zeros(3 * len(relaxed.counts)))
        self.program = CoverProgram(fastest + 0.1 * fastest.mean(), np.repeat(self._counts, 3) * 1.0, budget)
        self.times = np.zeros(0)
        """The time of each set in the program."""

    def coverage(self, all_prices: Floats, target: float, turn: int) -> _Coverage:
        """What the instances could earn at these prices. The best sets below `target` are added to the program.

        Prices are rounded to whole points before any use. The room that an instance's units take is deducted at its
        multipliers, and all its room is credited back.
        """
        prices = all_prices[: self._own.shape[1]]
        multipliers = all_prices[self._own.shape[1] :].reshape(-1, 3)[:, 1:]
        # An instance that could earn more than its share of all prices ends the proof anyway.
        most = np.minimum(1.3 * prices.sum() / self._counts, [_most_earned(prices, own) for own in self._own])
        scale = self._points / most.max()
        points = np.diff(np.rint(np.cumsum(prices * scale)), prepend=0)
        times, earned = [], []
        for device, search in enumerate(self._searches):
            room_cost = np.floor((multipliers[device][:, None] * self._room[device]).sum(axis=0) * scale)
            full = int(1.05 * most[device] * scale) + 2
            table = search.table(
                np.append(0, np.full(full, np.inf)), np.maximum(points - room_cost, 0).astype(int), 1, 0
            )
            times.append(table.least[1:])
            earned.append(np.append(np.full(full - 1, self._counts[device]), points.sum()))
            sizes = (table.cells < (target - table.rests)[:, None]).sum(axis=1) - 1
            ends = search.ends(sizes * 1.0, turn)
            sets = search.sets(table, ends, sizes[ends])
            uses = np.zeros((len(sets), len(self._counts), 3))
            uses[:, device, 0], uses[:, device, 1:] = 1, (sets[:, None] * self._room[device]).sum(axis=2)
            is_added = self.program.add(sets, uses.reshape(len(sets), 3 * len(self._counts)))
            self.times = np.append(self.times, (table.cells[ends, sizes[ends]] + table.rests[ends])[is_added])
        order = np.argsort(np.concatenate(times), kind="stable")
        given = (self._counts * np.floor(multipliers.sum(axis=1) * scale + 1e-6)).sum()
        lacking = points.sum() - given - np.append(0, np.concatenate(earned)[order].cumsum())
        return _Coverage(all_prices, np.concatenate(times)[order], lacking / scale)


def _most_earned(prices: Floats, times: Floats) -> float:
    """The most that one instance could earn in the plan's time, if units could be divided and cuts were free."""
    order = np.argsort(times / (prices + 1e-30), kind="stable")
    return float(np.interp(1, np.append(0, times[order].cumsum()), np.append(0, prices[order].cumsum())))
