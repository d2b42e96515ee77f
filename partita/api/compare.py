"""Every strategy on one model, which is read once."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from partita.analysis.comparison import Comparison, Figures, StrategyResult, figures_of
from partita.analysis.plain_text import comparison_text
from partita.api.argument_types import AnyDevices, AnyModel
from partita.api.arguments import as_list, job, known_keywords
from partita.api.keywords import AnyPartitioner, PlanningKeywords, request_of
from partita.api.request import PartitionRequest, plan_model
from partita.basics.errors import NoPlanError, PartitaError
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.modelgraph.model import Model
from partita.partitioners.registry import describe_partitioners, strategy_of
from partita.planning.cautions import fallback_alone
from partita.planning.plan import Plan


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
    """The built-in and installed strategies, the request's own with its options, and those in `more`."""
    asked = [request, *(_using(request, each) for each in more)]
    installed = [_using(request, each.name) for each in describe_partitioners()]
    requests = {each.options.partitioner: each for each in (*installed, *asked, request)}
    # A mistake in what was asked for is an error at once. An installed plug-in's fault only costs its own row.
    for each in asked:
        each.partitioner()
    model = request.read(progress)
    problem = request.problem(model.graph)
    runs = [_run(each, model, progress) for each in requests.values()]
    plans = {result.partitioner: plan for result, plan in runs if isinstance(plan, Plan)}
    if not plans:
        errors = [error for _, error in runs if isinstance(error, PartitaError)]
        raise next((error for error in errors[::-1] if isinstance(error, NoPlanError)), errors[0])

    def rank(name: str) -> tuple[float, int]:
        predicted = plans[name].predicted
        ms = predicted.latency_ms if problem.objective == "latency" else predicted.period_ms
        return float(f"{ms:.9g}"), len(plans[name].subgraphs)

    best, alone = min(plans, key=rank), fallback_alone(problem)
    # Under --rewrite each strategy may plan another graph, and a bound holds for one graph.
    bounded = [plan for plan in plans.values() if plan.rewrites == plans[best].rewrites]
    uncut = {"subgraphs": 1, "fallback_nodes": len(problem.nodes), "moved_bytes": 0}
    return ComparisonResult(
        objective=problem.objective,
        results=[result for result, _ in runs],
        best=best,
        basis=plans[best].predicted.basis,
        lower_bound_ms=max(plan.predicted.lower_bound_ms for plan in bounded),
        fallback_alone=alone and Figures(latency_ms=alone.latency_ms, period_ms=alone.period_ms, **uncut),
    )


def _using(request: PartitionRequest, partitioner: AnyPartitioner) -> PartitionRequest:
    own = None if isinstance(partitioner, str) else strategy_of(partitioner)
    named: dict[str, object] = {"partitioner": own.kind.name if own else partitioner, "partitioner_option": []}
    return replace(request, options=request.options.model_copy(update=named), own_strategy=own)


def _run(request: PartitionRequest, model: Model, progress: Progress) -> tuple[StrategyResult, Plan | PartitaError]:
    name, started = request.options.partitioner, time.perf_counter()
    try:
        plan = plan_model(request, model, request.partitioner(), lambda at, done: progress(f"{name}: {at}", done)).plan
    except PartitaError as error:
        return StrategyResult(partitioner=name, error=error.message, planning_s=time.perf_counter() - started), error
    return StrategyResult(partitioner=name, figures=figures_of(plan), planning_s=time.perf_counter() - started), plan
