"""Planning, from a problem to a priced plan. It reads no file and no clock."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from modelgraph.errors import NoPlanError, PartitaError, printable, quoted
from partitioners.bounds.quick import quick_bound
from partitioners.cautions import fallback_alone
from partitioners.contract import BoundedPlacement, ModelPartitioner
from partitioners.describing import describe
from partitioners.fitting import Fitted
from partitioners.layout import Layout
from partitioners.misfit import explain_misfit
from partitioners.placements import PlacementError, resolve
from partitioners.plan import Plan
from partitioners.problem import Problem
from partitioners.simulator import Timing, completed, simulate


@dataclass(frozen=True, slots=True)
class Solution:
    """A checked and priced layout: enough for loops that compare many and keep one."""

    fitted: Fitted
    layout: Layout
    """`fitted.layout`, completed."""
    timing: Timing
    proved_bound_ms: float


def solve(problem: Problem, partitioner: ModelPartitioner, with_remedies: bool = True) -> Solution:
    """A loop that drops a `NoPlanError` unread should turn `with_remedies` off: finding them takes seconds."""
    try:
        placement = _place(problem, partitioner)
        fitted = resolve(problem, placement)
    except PlacementError as error:
        raise PlacementError(error.code, f"Partitioner {quoted(partitioner.name)} {error}", error.field) from None
    except NoPlanError as error:
        if not with_remedies:
            raise
        raise explain_misfit(problem, partitioner.name, error) from None
    layout = completed(problem, fitted.layout)
    bound = placement.lower_bound_ms if isinstance(placement, BoundedPlacement) else 0.0
    return Solution(fitted, layout, simulate(problem, layout), bound)


def plan_of(problem: Problem, partitioner_name: str, solution: Solution, unrewritten: Problem | None = None) -> Plan:
    """The plan, without the id and the hashes that writing adds. It is compared with `unrewritten` on the fallback."""
    alone = fallback_alone(unrewritten or problem)
    alone_ms = alone.of(problem.objective) if alone else None
    bound = max(solution.proved_bound_ms, quick_bound(problem))
    return describe(problem, partitioner_name, solution.layout, solution.fitted.moves, solution.timing, bound, alone_ms)


def make_plan(problem: Problem, partitioner: ModelPartitioner) -> Plan:
    return plan_of(problem, partitioner.name, solve(problem, partitioner))


def _place(problem: Problem, partitioner: ModelPartitioner) -> object:
    try:
        return partitioner.place(problem)
    except (PartitaError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if type(partitioner).__module__.startswith(f"{__package__}."):
            raise
        raise PlacementError("bad-partitioner", f"raised {describe_exception(error)}", "partitioner") from None


def describe_exception(error: BaseException) -> str:
    """A plug-in's exception on one line, with the last place outside this package that it passed."""
    here = Path(__file__).parent
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent != here]
    where = f" (line {frames[-1].lineno} of {Path(frames[-1].filename).name})" if frames else ""
    return printable(f"{type(error).__name__}: {error}{where}")
