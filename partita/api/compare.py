"""Every strategy on one model, which is read once."""

import time
from collections.abc import Sequence
from dataclasses import replace

from partita.analysis.comparison import Comparison, Figures, StrategyResult, figures_of
from partita.api.request import PartitionRequest, plan_model
from partita.basics.errors import NoPlanError, PartitaError
from partita.basics.progress import Progress, no_progress
from partita.modelgraph.model import Model
from partita.partitioners.registry import describe_partitioners
from partita.planning.cautions import fallback_alone
from partita.planning.plan import Plan


def compare_strategies(
    request: PartitionRequest, more: Sequence[str] = (), progress: Progress = no_progress
) -> Comparison:
    """The built-in and installed strategies, the request's own with its options, and those in `more`."""
    requests = {name: _using(request, name) for name in [*(each.name for each in describe_partitioners()), *more]}
    requests[request.options.partitioner] = request
    # A mistake in what was asked for is an error at once. An installed plug-in's fault only costs its own row.
    for name in (request.options.partitioner, *more):
        requests[name].partitioner()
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
    return Comparison(
        objective=problem.objective,
        results=[result for result, _ in runs],
        best=best,
        lower_bound_ms=max(plan.predicted.lower_bound_ms for plan in bounded),
        fallback_alone=alone
        and Figures(
            latency_ms=alone.latency_ms,
            period_ms=alone.period_ms,
            subgraphs=1,
            fallback_nodes=len(problem.nodes),
            moved_bytes=0,
        ),
    )


def _using(request: PartitionRequest, name: str) -> PartitionRequest:
    return replace(request, options=request.options.model_copy(update={"partitioner": name, "partitioner_option": []}))


def _run(request: PartitionRequest, model: Model, progress: Progress) -> tuple[StrategyResult, Plan | PartitaError]:
    name, started = request.options.partitioner, time.perf_counter()
    try:
        plan = plan_model(
            request, model, request.partitioner(), lambda stage, done: progress(f"{name}: {stage}", done)
        ).plan
    except PartitaError as error:
        return StrategyResult(partitioner=name, error=error.message, planning_s=time.perf_counter() - started), error
    return StrategyResult(partitioner=name, figures=figures_of(plan), planning_s=time.perf_counter() - started), plan
