"""The linear program that suggests prices: the restricted master problem of column generation.

No bound rests on its accuracy, since each holds at any prices.
"""

from dataclasses import dataclass

import highspy
import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.relaxation import Flags, Floats
from partita.planning.bounds.solver import new_solver, run_solver

# The last solution stays feasible when columns are added, so the primal method can carry on from it.
_PRIMAL_SIMPLEX = 4
# A solve that is cut short gives worse prices, but leaves the budget for another pass.
_MOST_PIVOTS = 2000
# What a solve takes, and a pivot for each entry of the matrix, in the budget's microseconds.
_SOLVE, _PIVOT_FACTOR = 1000, 0.003


@dataclass(frozen=True, slots=True)
class Cover:
    cost: float
    unit_prices: Floats
    limit_prices: Floats
    amounts: Floats
    """How much of each set is used, in the order in which they were added."""


class CoverProgram:
    """Covers each unit by fractions of sets, within limits on what they use in all. A unit left out has a penalty."""

    def __init__(self, penalties: Floats, limits: Floats, budget: Budget) -> None:
        self._units, self._penalties, self._budget = len(penalties), penalties, budget
        self._duals: Floats | None = None
        self._highs = new_solver(presolve="off", simplex_strategy=_PRIMAL_SIMPLEX, simplex_iteration_limit=_MOST_PIVOTS)
        least = np.concatenate([np.ones(self._units), np.full(len(limits), -np.inf)])
        most = np.concatenate([np.full(self._units, np.inf), limits])
        nothing, each = np.zeros(0, np.int32), np.arange(self._units, dtype=np.int32)
        self._highs.addRows(len(least), least, most, 0, nothing, nothing, np.zeros(0))
        ones = np.ones(self._units)
        self._highs.addCols(self._units, penalties, 0 * ones, np.inf * ones, self._units, each, each, ones)

    def add(self, sets: Flags, uses: Floats, cost: float = 0.0) -> Flags:
        """Add those of the sets that would lower the cost at the last prices, and tell which they are."""
        factors = np.hstack([sets, uses])
        pays = np.full(len(sets), True) if self._duals is None else (factors * self._duals).sum(axis=1) > cost + 1e-8
        factors, sets = factors[pays], sets[pays]
        columns, rows = np.nonzero(factors)
        starts, ones = np.searchsorted(columns, np.arange(len(sets))), np.ones(len(sets))
        matrix = (len(rows), starts.astype(np.int32), rows.astype(np.int32), factors[columns, rows])
        self._highs.addCols(len(sets), cost * ones, 0 * ones, np.inf * ones, *matrix)
        return pays

    def allow(self, is_allowed: Flags) -> None:
        """Allow only some of the sets, which are in the order in which they were added."""
        columns = np.arange(len(is_allowed), dtype=np.int32) + self._units
        self._highs.changeColsBounds(len(columns), columns, np.zeros(len(columns)), np.where(is_allowed, np.inf, 0))

    def solve(self) -> Cover:
        run_solver(self._highs)
        info, solution = self._highs.getInfo(), self._highs.getSolution()
        # A solver that failed may give none, or no numbers.
        self._duals = duals = np.nan_to_num(np.resize(solution.row_dual, self._highs.getNumRow()), posinf=0, neginf=0)
        self._budget.spend(_SOLVE + _PIVOT_FACTOR * (20 + abs(info.simplex_iteration_count)) * self._highs.getNumNz())
        is_solved = self._highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
        return Cover(
            info.objective_function_value if is_solved else np.inf,
            np.clip(duals[: self._units], 0, self._penalties),
            np.maximum(-duals[self._units :], 0),
            np.array(solution.col_value)[self._units :],
        )
