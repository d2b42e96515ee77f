"""Compares every strategy on one model, which is read once."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from partita.analysis.comparison import Comparison, Figures, StrategyResult, figures_of
from partita.analysis.plain_text import comparison_text
from partita.api.argument_types import AnyDevices, AnyModel
from partita.api.arguments import as_list, job, known_keywords
from partita.api.keywords import AnyPartitioner, PlanningKeywords, request_of
from partita.api.request import PartitionRequest, Planner, planner_for
from partita.basics.errors import NoPlanError, PartitaError
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.partitioners.registry import describe_partitioners, strategy_of
from partita.planning.objective import Objective
from partita.planning.plan import Rewrite
from partita.planning.problem import Problem
from partita.planning.variants.variant import Planned
from partita.planning.warnings import fallback_alone


class ComparisonResult(Comparison, Result):
    def text(self) -> str:
        return comparison_text(self)


@job
def compare(
    model: AnyModel,
    devices: AnyDevices,
    *,
    partitioner: AnyPartitioner | Sequence[AnyPartitioner] = (),
    progress: Progress = no_progress,
    **options: Unpack[PlanningKeywords],
) -> ComparisonResult:
    """Plans `model` with every built-in and installed strategy, and with those in `partitioner`. It writes nothing."""
    with request_of(model, devices, known_keywords(options, PlanningKeywords)) as request:
        return compare_strategies(request, as_list(partitioner), progress)


def compare_strategies(
    request: PartitionRequest, more: Sequence[AnyPartitioner] = (), progress: Progress = no_progress
) -> ComparisonResult:
    """Runs the built-in and installed strategies, the request's own with its options, and those in `more`."""
    asked = [request, *(_using(request, each) for each in more)]
    installed = [_using(request, each.name) for each in describe_partitioners()]
    requests = {each.options["partitioner"]: each for each in (*installed, *asked, request)}
    # A mistake in what was asked for is an error at once. An installed plug-in's fault only costs its own row.
    for each in asked:
        each.partitioner()
    model = request.read(progress)
    with planner_for(request, model, progress) as plan_with:
        runs = [_run(each, plan_with, progress) for each in requests.values()]
    planned = {result.partitioner: each for result, each in runs if isinstance(each, Planned)}
    plans = {name: each.plan for name, each in planned.items()}
    if not plans:
        errors = [error for _, error in runs if isinstance(error, PartitaError)]
        raise next((error for error in errors[::-1] if isinstance(error, NoPlanError)), errors[0])

    objective = Objective(request.options["objective"])

    def rank(name: str) -> tuple[float, int]:
        figures = figures_of(plans[name])
        ms = objective.ms(figures)
        return float(f"{ms:.9g}"), figures.subgraphs

    best = min(plans, key=rank)
    # Each strategy may get other rewrites and findings, and a bound holds only for its own.
    bounded = [each.plan for each in planned.values() if _constraints(each) == _constraints(planned[best])]
    return ComparisonResult(
        objective=objective,
        results=[result for result, _ in runs],
        best=best,
        basis=plans[best].predicted.basis,
        lower_bound_ms=max(sum(each.predicted.lower_bound_ms for each in p.by_variant().values()) for p in bounded),
        fallback_alone=_uncut([each.unrewritten for each in planned[best].variants]),
    )


def _constraints(planned: Planned) -> tuple[list[list[Rewrite]], list[set[str]]]:
    """The rewrites of each variant, and the nodes that are kept off each device."""
    kept_off = [set(each.findings.kept_off if each.findings else ()) for each in planned.devices.devices]
    return [each.plan.rewrites for each in planned.variants], kept_off


def _uncut(variants: Sequence[Problem | None]) -> Figures | None:
    """The figures of the model as it is, on the fallback alone. None if that can't run every variant."""
    problems = list(filter(None, variants))
    timings = list(filter(None, map(fallback_alone, problems)))
    if len(timings) < len(variants):
        return None
    return Figures(
        latency_ms=sum(timing.latency_ms for timing in timings),
        period_ms=sum(timing.period_ms for timing in timings),
        subgraphs=len(problems),
        fallback_nodes=sum(len(problem.nodes) for problem in problems),
        moved_bytes=0,
    )


def _using(request: PartitionRequest, partitioner: AnyPartitioner) -> PartitionRequest:
    """The request with another strategy, which doesn't get the plug-in options of the request's own."""
    if isinstance(partitioner, str):
        own, name = None, partitioner
    else:
        own = strategy_of(partitioner)
        name = own.kind.name
    return replace(request, options=request.options | {"partitioner": name, "partitioner_option": {}}, own_strategy=own)


def _run(
    request: PartitionRequest, plan_with: Planner, progress: Progress
) -> tuple[StrategyResult, Planned | PartitaError]:
    name, started = request.options["partitioner"], time.perf_counter()
    try:
        planned = plan_with(request, request.partitioner(), lambda stage, done: progress(f"{name}: {stage}", done))
    except PartitaError as error:
        return StrategyResult(partitioner=name, error=error.message, planning_s=time.perf_counter() - started), error
    plan, seconds = planned.plan, time.perf_counter() - started
    result = StrategyResult(partitioner=name, figures=figures_of(plan), accuracy=plan.accuracy, planning_s=seconds)
    return result, planned
