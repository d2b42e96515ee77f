"""Every strategy on one model, which is read once."""

import time
from collections.abc import Sequence
from dataclasses import replace

from modelgraph.errors import NoPlanError, PartitaError
from modelgraph.model import Model
from modelgraph.progress import Progress, no_progress
from partitioners.cautions import fallback_alone
from partitioners.options import Objective
from partitioners.plan import Plan, Record
from partitioners.registry import describe_partitioners
from service.partitioning import PartitionRequest, plan_model


class Figures(Record):
    latency_ms: float
    period_ms: float
    subgraphs: int
    fallback_nodes: int
    moved_bytes: int
    """Passed between subgraphs on different instances, in one request."""


class StrategyResult(Record):
    partitioner: str
    figures: Figures | None = None
    error: str | None = None
    """Why it has no figures."""
    planning_s: float = 0.0


class Comparison(Record):
    objective: Objective
    results: list[StrategyResult]
    best: str
    """The partitioner with the least objective, and then the fewest subgraphs."""
    lower_bound_ms: float
    """The best that any of them proved."""
    fallback_alone: Figures | None = None
    """Null where that is no valid plan."""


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
    return StrategyResult(partitioner=name, figures=_figures(plan), planning_s=time.perf_counter() - started), plan


def _figures(plan: Plan) -> Figures:
    devices = [subgraph.device for subgraph in plan.subgraphs]
    return Figures(
        latency_ms=plan.predicted.latency_ms,
        period_ms=plan.predicted.period_ms,
        subgraphs=len(plan.subgraphs),
        fallback_nodes=sum(instance.nodes for instance in plan.instances if instance.fallback),
        moved_bytes=sum(
            tensor.bytes * len({devices[reader] for reader in tensor.readers} - {devices[tensor.writer]})
            for tensor in plan.tensors
            if tensor.role == "internal" and tensor.writer is not None
        ),
    )
