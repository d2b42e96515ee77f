"""The integer program whose variables are exponents."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

import highspy
import numpy as np

from partita.planning.bounds.solver import new_solver, run_solver
from partita.rewrites.rescaling.ranges import Bound

Sum: TypeAlias = tuple[tuple[int, int], ...]
"""A sum of multiples of variables, as sorted pairs of a variable and its factor. The empty sum is 0."""

_MAX_EXPONENT = 32
"""It keeps squares and products of the factors far inside float32, where they are exact."""
# The relaxation is nearly integral, so the first solutions are good. A longer search would only save a few Muls.
_GAP, _MAX_BRANCHES = 0.01, 50


def summed(terms: Iterable[tuple[int, int]]) -> Sum:
    factors = Counter[int]()
    for variable, factor in terms:
        factors[variable] += factor
    return tuple(sorted((variable, factor) for variable, factor in factors.items() if factor))


def difference(first: Sum, second: Sum) -> Sum:
    return summed((*first, *((variable, -factor) for variable, factor in second)))


def value_of(total: Sum, values: Mapping[int, int]) -> int:
    return sum(factor * values.get(variable, 0) for variable, factor in total)


class ExponentProgram:
    """Finds the integers that meet bounds on their sums at the least cost. All zeros is always a solution."""

    def __init__(self) -> None:
        self.is_needed = False
        """Whether one of the bounds calls for rescaling."""
        self._zeros: dict[Sum, None] = {}
        self._tightest: dict[tuple[Sum, int, float, Hashable], int] = {}

    def require_zero(self, total: Sum) -> None:
        if total:
            self._zeros[total] = None

    def bound(self, total: Sum, bounds: Iterable[Bound], owner: Hashable = None) -> None:
        """Of an owner's bounds that differ only in how tight they are, just the tightest is paid for."""
        for bound in bounds if total else ():
            self.is_needed |= bound.calls_for_rescaling
            key = (total, bound.sign, bound.cost, owner)
            self._tightest[key] = min(bound.most, self._tightest.get(key, bound.most))

    def charge(self, total: Sum, cost: float, owner: Hashable) -> None:
        """Have each step of the sum away from 0 cost that much."""
        self.bound(total, (Bound(1, 0, cost), Bound(-1, 0, cost)), owner)

    def solve(self) -> dict[int, int]:
        """The variables that aren't 0."""
        totals = (*self._zeros, *(key[0] for key in self._tightest))
        variables = sorted({variable for total in totals for variable, _ in total})
        columns = {variable: column for column, variable in enumerate(variables)}
        highs = new_solver(mip_rel_gap=_GAP, mip_max_nodes=_MAX_BRANCHES)
        for column in columns.values():
            highs.addVar(-_MAX_EXPONENT, _MAX_EXPONENT)
            highs.changeColIntegrality(column, highspy.HighsVarType.kInteger)

        def add_row(least: float, most: float, factors: Mapping[int, int]) -> None:
            highs.addRow(
                least, most, len(factors), np.array([*factors], np.int32), np.array([*factors.values()], float)
            )

        for total in self._zeros:
            add_row(0, 0, {columns[variable]: factor for variable, factor in total})
        for excess, ((total, sign, cost, _), most) in enumerate(self._tightest.items(), len(columns)):
            highs.addVar(0, np.inf)
            highs.changeColCost(excess, cost)
            add_row(-np.inf, most, {columns[variable]: sign * factor for variable, factor in total} | {excess: -1})
        run_solver(highs)
        if highs.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return {}
        values = map(round, highs.getSolution().col_value)
        return {variable: value for variable, value in zip(variables, values, strict=False) if value}
