"""Mixed-integer programs, solved by HiGHS within a count of its work."""

import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import highspy
import numpy as np

from partita.planning.clock import Clock

# How often the solver may check in, for a program with the reference number of entries. More decide more packings, and
# delay the error for those that stay undecided.
_QUESTIONS = 250
_REFERENCE_SIZE = 4000


def new_solver(**options: Any) -> highspy.Highs:
    highs = highspy.Highs()
    for name, value in {"output_flag": False, "threads": 1, "random_seed": 0, **options}.items():
        highs.setOptionValue(name, value)
    return highs


def run_solver(highs: highspy.Highs) -> None:
    # HiGHS keeps a scheduler for each thread, and refuses to run on one that the program gave more threads.
    with ThreadPoolExecutor(1, "solver") as fresh:
        fresh.submit(highs.run).result()


@dataclass(frozen=True, slots=True)
class SolverResult:
    is_infeasible: bool
    values: Sequence[float] | None
    """A solution, if it found one."""


class IntegerProgram:
    """Asks for any values that meet its requirements. Variables are numbered, and none is below 0."""

    def __init__(self) -> None:
        self._columns: list[tuple[float, bool]] = []
        self._limits: list[tuple[float, float]] = []
        self._starts = [0]
        self._variables: list[int] = []
        self._factors: list[float] = []

    def variable(self, most: float = 1.0, is_integer: bool = False) -> int:
        self._columns.append((most, is_integer))
        return len(self._columns) - 1

    def require(self, terms: Mapping[int, float], least: float = -math.inf, most: float = math.inf) -> None:
        self._limits.append((least, most))
        self._variables += [variable for variable, factor in terms.items() if factor]
        self._factors += [factor for factor in terms.values() if factor]
        self._starts.append(len(self._factors))

    def solve(self, effort: float, clock: Clock) -> SolverResult:
        """Solve it, within a limit on how often the solver asks whether to go on, which it does at fixed points."""
        outcome = self._run(effort, clock)
        # Presolve can lose every solution where factors span many powers of ten, so its "no" is checked.
        return self._run(effort, clock, presolve="off") if outcome.is_infeasible else outcome

    def _run(self, effort: float, clock: Clock, **options: str) -> SolverResult:
        highs = new_solver(**options)
        highs.passModel(self._model())
        asked = itertools.count()
        # A question comes about every 10 ms at the reference size, and far more often in smaller programs.
        most = _QUESTIONS * effort * (_REFERENCE_SIZE / (200 + len(self._factors))) ** 1.7
        highs.cbMipInterrupt.subscribe(lambda event: event.interrupt(next(asked) > most or clock.is_out))
        run_solver(highs)
        info, status = highs.getInfo(), highs.getModelStatus()
        is_solved = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        return SolverResult(
            status == highspy.HighsModelStatus.kInfeasible,
            list(highs.getSolution().col_value) if is_solved else None,
        )

    def _model(self) -> highspy.HighsLp:
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(self._columns), len(self._limits)
        model.col_cost_ = model.col_lower_ = np.zeros(len(self._columns))
        model.col_upper_, integers = np.array(self._columns, float).T
        kinds = (highspy.HighsVarType.kContinuous, highspy.HighsVarType.kInteger)
        model.integrality_ = [kinds[int(each)] for each in integers]
        model.row_lower_, model.row_upper_ = np.array(self._limits, float).reshape(-1, 2).T
        model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        model.a_matrix_.start_, model.a_matrix_.index_ = self._starts, self._variables
        model.a_matrix_.value_ = self._factors
        return model
