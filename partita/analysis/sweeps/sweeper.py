"""Plans each point of a grid, from the weakest up, and finds the least that meet the gates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias, get_args

from partita.analysis.comparison import figures_of
from partita.analysis.gates.gate_checks import check_gates, has_gates
from partita.analysis.gates.gate_options import Gates
from partita.analysis.sweeps.grid import Grid, Point, settings_text
from partita.analysis.sweeps.neighbour_start import KnownLayouts, NeighbourStart
from partita.analysis.sweeps.sweep_results import Sweep, SweepRow, VariedField
from partita.basics.errors import InputError, NoPlanError, printable
from partita.basics.progress import Progress
from partita.basics.quantities import counted
from partita.planning.contract import ModelPartitioner
from partita.planning.objective import Objective
from partita.planning.plan import Basis
from partita.planning.variants.variant import Planned

PointPlanner: TypeAlias = Callable[[Point, ModelPartitioner], Planned]
FamilyPlanner: TypeAlias = Callable[[Point], AbstractContextManager[PointPlanner]]
"""Opens a planner for one of `Grid.families`, given its strongest point.

A family's points share one model, and what the providers answer about it.
"""

_ROUNDING = 1e-9
_SPEEDS = ("gflops", "tops", "memory_gb_per_s")


class _Outcome(NamedTuple):
    """What is kept of a planned point. The plan itself is too large to keep for every point."""

    row: SweepRow
    basis: Basis | None = None
    warnings: Sequence[str] = ()


def sweep_grid(
    grid: Grid,
    planner_for: FamilyPlanner,
    strategy: Callable[[], ModelPartitioner],
    objective: Objective,
    gates: Gates,
    progress: Progress,
) -> Sweep:
    """Plans each point once, from the weakest up, so that each can start from its neighbours' layouts.

    The least settings are the Pareto front of the points that meet the gates. Finding it compares all pairs of them.
    """
    points = grid.points()
    outcomes: dict[Point, _Outcome] = {}
    layouts: dict[Point, KnownLayouts] = {}
    for family in grid.families():
        with planner_for(family[-1]) as plan_at:
            for point in family:
                progress(f"planning point {len(outcomes) + 1} of {len(points)}", len(outcomes) / len(points))
                near = list(grid.neighbours(point))
                weaker = [layouts[each] for each in near if grid.is_weaker(each, point)]
                similar = [layouts[each] for each in near if not grid.is_weaker(each, point)]
                start = NeighbourStart(strategy(), point, weaker, similar)
                outcomes[point] = _outcome(grid, point, plan_at, start, gates)
                layouts[point] = start.found
    meeting = [point for point in points if outcomes[point].row.meets]
    planned = [each for each in outcomes.values() if not each.row.error]
    result = Sweep(
        partitioner=start.name,
        objective=objective,
        varied=[VariedField(name=axis.name, values=axis.values, weaker=axis.weaker) for axis in grid.axes],
        has_gates=has_gates(gates),
        max_latency_ms=gates["max_latency_ms"],
        max_period_ms=gates["max_period_ms"],
        basis=min(filter(None, (each.basis for each in planned)), key=get_args(Basis).index, default=None),
        rows=[outcomes[point].row for point in points],
        least=[grid.settings(point) for point in meeting if not any(grid.is_weaker(each, point) for each in meeting)],
    )
    figures = {point: result.ms(outcomes[point].row) for point in points}
    warnings = [*_plan_warnings(grid, outcomes), *_other_objective_warnings(result), *_anomaly_warnings(grid, figures)]
    return result.model_copy(update={"warnings": warnings})


def _outcome(grid: Grid, point: Point, plan_at: PointPlanner, start: NeighbourStart, gates: Gates) -> _Outcome:
    settings = grid.settings(point)
    try:
        planned = plan_at(point, start)
        failed = [each.gate for each in check_gates(planned.plan, gates) if not each.passed]
    except NoPlanError as error:
        return _Outcome(SweepRow(settings=settings, error=error.message))
    except InputError as error:
        raise InputError(error.code, f"At {settings_text(settings)}: {error.message}", error.field) from None
    plan, figures, origin = planned.plan, figures_of(planned.plan), start.origin(planned.variants[0].problem)
    row = SweepRow(
        settings=settings,
        latency_ms=figures.latency_ms,
        period_ms=figures.period_ms,
        meets=not failed,
        failed_gates=failed,
        subgraphs=figures.subgraphs,
        fallback_nodes=figures.fallback_nodes,
        instances_used=len({subgraph.device for each in plan.by_variant().values() for subgraph in each.subgraphs}),
        planned_at=None if origin == point else grid.settings(origin),
    )
    return _Outcome(row, plan.predicted.basis, [*plan.warnings, *_unused_speeds(grid, planned)])


def _plan_warnings(grid: Grid, outcomes: Mapping[Point, _Outcome]) -> Iterator[str]:
    """The plans' warnings that hold at every point of a family, so that more hardware doesn't end them.

    One that only some families have says where: a cost table, for example, may fit only some sizes or threads.
    """
    planned = [[point for point in family if not outcomes[point].row.error] for family in grid.families()]
    families = list(filter(None, planned))
    found: dict[str, list[Point]] = {}
    for first, *others in families:
        for text in dict.fromkeys(outcomes[first].warnings):
            if all(text in outcomes[point].warnings for point in others):
                found.setdefault(text, []).append(first)
    for text, firsts in found.items():
        if len(firsts) == len(families):
            yield text
        else:
            own = {axis.name: value for axis, value in zip(grid.axes, firsts[0], strict=True) if not axis.weaker}
            more = f" and {counted(len(firsts) - 1, 'other setting')}" if firsts[1:] else ""
            yield f"At {settings_text(own)}{more}: {text}"


def _unused_speeds(grid: Grid, planned: Planned) -> Iterator[str]:
    for axis in grid.axes:
        if axis.device is not None and axis.field in _SPEEDS:
            sources = planned.variants[0].problem.costs[axis.device].priced_by
            if "roofline" not in sources:
                source = "its cost_ms" if "cost_ms" in sources else "a cost table"
                yield f"{printable(axis.name)} changes nothing, since each node's time comes from {source}."


def _other_objective_warnings(sweep: Sweep) -> Iterator[str]:
    objective = sweep.objective.other
    figure = objective.measure
    if any(f"max-{figure}-ms" in row.failed_gates for row in sweep.rows):
        yield (
            f"The plans were made for {sweep.objective}, so a row whose {figure} is too high may have a plan that "
            f"passes. Try --objective {objective}."
        )


def _anomaly_warnings(grid: Grid, figures: Mapping[Point, float | None]) -> Iterator[str]:
    """Warns of the first point that does worse than a weaker one, as when that one's layout doesn't carry over."""
    for point, ms in figures.items():
        for other in grid.neighbours(point):
            before = figures[other]
            if before is not None and grid.is_weaker(other, point) and (ms is None or ms > before * (1 + _ROUNDING)):
                here, there = (settings_text(grid.settings(each)) for each in (point, other))
                yield (
                    f"{here} does worse than {there}, whose plan doesn't carry over: it has other rewrites, or its "
                    "subgraphs would overlap otherwise, in limited memory or on shared cores."
                )
                return
