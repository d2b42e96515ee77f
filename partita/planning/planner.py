"""Planning, from a problem to a priced plan. It reads no file and no clock."""

from dataclasses import dataclass

from partita.basics.errors import NoPlanError, PartitaError, describe_exception, quoted
from partita.planning.bounds.quick_bound import quick_bound
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import Layout
from partita.planning.limits.misfit import explain_misfit
from partita.planning.limits.repair import Fitted
from partita.planning.placement import BoundedPlacement
from partita.planning.placement_check import PlacementError, resolve
from partita.planning.plan import Plan
from partita.planning.plan_builder import describe
from partita.planning.problem import Problem
from partita.planning.simulation.in_flight import planned_in_flight
from partita.planning.simulation.simulator import Timing, completed, simulate
from partita.planning.warnings import fallback_alone


@dataclass(frozen=True, slots=True)
class Solution:
    """A checked and priced layout: enough for loops that compare many and keep one."""

    fitted: Fitted
    layout: Layout
    """The layout of `fitted`, with a subgraph for the outputs that no node makes, if it needs one."""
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


def plan_of(
    problem: Problem, partitioner_name: str, solution: Solution, unrewritten: Problem | None = None, in_flight: int = 0
) -> Plan:
    """The plan, without the id and the hashes that writing adds. It is compared with `unrewritten` on the fallback."""
    alone = fallback_alone(unrewritten or problem)
    alone_ms = alone.of(problem.objective) if alone else None
    bound = max(solution.proved_bound_ms, quick_bound(_with_free_state(problem)))
    in_flight = in_flight or planned_in_flight(problem, solution.layout, solution.timing)
    moves = solution.fitted.moves
    return describe(problem, partitioner_name, solution.layout, moves, solution.timing, bound, alone_ms, in_flight)


def _with_free_state(problem: Problem) -> Problem:
    """The problem in which state neither moves nor restricts its nodes, whose bound holds whichever state moves."""
    if not (problem.moving or problem.restricting_state):
        return problem
    free = problem.with_moving(problem.moving | problem.tied_state)
    nodes = {pair: nodes for pair, nodes in free.state.items() if pair.input in free.moving}
    free.topology = free.topology.with_state_kept(nodes, free.topology.groups)
    return free


def _place(problem: Problem, partitioner: ModelPartitioner) -> object:
    try:
        return partitioner.place(problem)
    except (PartitaError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if type(partitioner).__module__.startswith("partita."):
            raise
        raise PlacementError("bad-partitioner", f"raised {describe_exception(error)}", "partitioner") from None
