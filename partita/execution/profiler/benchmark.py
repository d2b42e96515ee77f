"""A bundle's latency and throughput, beside those of the whole model under its best settings."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from partita.basics.errors import quoted
from partita.execution.executor import Executor
from partita.execution.profiler.stopwatch import Job, MeasuredTime, one_by_one, timed
from partita.execution.verification.whole_model import WholeModel
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.planning.plan import Plan
from partita.runtime.providers import is_simulated
from partita.runtime.runtime_settings import Fuser, Runtime, short_name
from partita.runtime.sessions import cause_of, ort, usable_cores
from partita.runtime.values import for_session

# A stream's first and last requests leave instances idle. In a turn of this many windows, that costs at most 10%.
_WINDOWS_IN_A_TURN = 10
# Each baseline loads the model again, so a large model gets fewer.
_MOST_LOADED_BYTES = 2**31
WHOLE_MODEL = "whole model"


@dataclass(frozen=True)
class Baseline:
    """One way to run the whole model."""

    threads: int
    parallel_nodes: bool = False
    callers: int = 1

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        callers = f"{self.callers} callers of " if self.callers > 1 else ""
        return f"ORT_PARALLEL on {threads}" if self.parallel_nodes else callers + threads

    def adjust(self, options: Any) -> None:
        if self.parallel_nodes:
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
            options.inter_op_num_threads, options.intra_op_num_threads = self.threads, 1


@dataclass(frozen=True)
class BaselineTime(MeasuredTime):
    settings: str


@dataclass(frozen=True)
class ProviderTime(MeasuredTime):
    """The whole model in one session on a device's provider, which leaves to the CPU what it lacks."""

    provider: str
    speedup: float
    """How many times faster the plan is."""


@dataclass(frozen=True)
class TimeComparison:
    plan: MeasuredTime
    whole_model: BaselineTime
    speedup: float
    predicted_ms: float
    on_provider: dict[str, ProviderTime]
    """The whole model's time on each device's provider, by the device's name."""


def _comparison(
    best: Baseline, times: Mapping[str, MeasuredTime], predicted_ms: float, providers: Mapping[str, Runtime]
) -> TimeComparison:
    plan, whole = times["plan"], BaselineTime(**vars(times[WHOLE_MODEL]), settings=str(best))
    on_provider = {
        name: ProviderTime(**vars(time), provider=short_name(runtime.provider), speedup=time.median_ms / plan.median_ms)
        for name, runtime in providers.items()
        if (time := times.get(f"on {name}"))
    }
    return TimeComparison(plan, whole, whole.median_ms / plan.median_ms, predicted_ms, on_provider)


@dataclass(frozen=True)
class WholeModelJobs:
    """Makes jobs that run the whole model on one feed."""

    file: EditableModel
    plan: Plan
    feed: Mapping[str, Any]
    fuser: Fuser = "default"
    custom_ops: Sequence[str | os.PathLike[str]] = ()

    def job(self, baseline: Baseline) -> Job:
        serve = self.served(Runtime(threads=baseline.threads, fuser=self.fuser), baseline.adjust)
        return _shared(serve, baseline.callers)

    def served(self, runtime: Runtime, adjust: Callable[[Any], None] | None = None) -> Job:
        call = WholeModel(self.file, self.plan, runtime, self.custom_ops, adjust, alone=True).model.runner
        feed = {name: for_session(value) for name, value in self.feed.items()}
        return one_by_one(lambda: call(feed))

    def time_beside(
        self, jobs: Mapping[str, Job], baselines: Sequence[Baseline], seconds: float, fewest_in_a_turn: int = 1
    ) -> tuple[Baseline, dict[str, MeasuredTime]]:
        """Times the jobs and every baseline in turns. The fastest baseline's time is named `WHOLE_MODEL`."""
        weights = sum(instance.weight_bytes for instance in self.plan.instances)
        baselines = baselines[: max(1, _MOST_LOADED_BYTES // max(1, weights))]
        times = timed({**jobs, **{str(each): self.job(each) for each in baselines}}, seconds, fewest_in_a_turn)
        best = min(baselines, key=lambda each: times[str(each)].median_ms)
        return best, {WHOLE_MODEL: times[str(best)], **{name: times[name] for name in jobs}}


def latency_baselines() -> list[Baseline]:
    """The settings to try for the whole model's latency. The one most likely to be fastest comes first."""
    cores = usable_cores()
    counts = sorted({cores, max(1, cores // 2), min(cores, 4), 1}, reverse=True)
    return [Baseline(threads) for threads in counts] + [Baseline(cores, parallel_nodes=True)] * (cores > 1)


def streamed(executor: Executor, feed: Mapping[str, Any]) -> Job:
    return lambda count: deque(executor.stream(itertools.repeat(feed, count)), maxlen=0)


def compare_times(
    executor: Executor,
    feed: Mapping[str, Any],
    reference: WholeModelJobs,
    providers: Mapping[str, Runtime],
    in_flight: int,
    seconds: float,
) -> tuple[TimeComparison, TimeComparison, list[str]]:
    """Compares the latency and then the throughput, and gives warnings too. `providers` has each device's runtime."""
    cores, predicted = usable_cores(), reference.plan.predicted
    served, warnings = _on_providers(reference, providers)
    jobs = {"plan": one_by_one(lambda: executor.run(feed)), **served}
    best, times = reference.time_beside(jobs, latency_baselines(), seconds / 2)
    latency = _comparison(best, times, predicted.latency_ms, providers)
    # The whole model may have as many requests at once as the plan.
    callers = min(in_flight, cores)
    baselines = [Baseline(cores // callers, callers=callers)] * (callers > 1) + [best]
    fewest = 1 if in_flight == 1 else _WINDOWS_IN_A_TURN * in_flight
    jobs = {"plan": streamed(executor, feed), **{name: _shared(serve, callers) for name, serve in served.items()}}
    best, times = reference.time_beside(jobs, baselines, seconds / 2, fewest)
    # With fewer requests at once than the plan needs, its period is out of reach.
    period_ms = max(predicted.period_ms, predicted.latency_ms / in_flight)
    return latency, _comparison(best, times, period_ms, providers), warnings


def _on_providers(reference: WholeModelJobs, providers: Mapping[str, Runtime]) -> tuple[dict[str, Job], list[str]]:
    """A job for each provider that runs the whole model, and warnings. A model may be cut just because one can't."""
    served, warnings = {}, []
    for name, runtime in providers.items():
        if is_simulated(runtime):
            warnings.append(f"{quoted(name)} ran on a simulator, so these times say nothing of such a device.")
        try:
            serve = reference.served(runtime)
            serve(1)
            served[f"on {name}"] = serve
        except Exception as error:
            warnings.append(f"The whole model was not timed on the provider of {quoted(name)}: {cause_of(error)}")
    return served, warnings


def _shared(serve: Job, callers: int) -> Job:
    """A job that shares its requests among several threads."""

    def job(count: int) -> None:
        with ThreadPoolExecutor(callers) as pool:
            deque(pool.map(serve, [len(range(caller, count, callers)) for caller in range(callers)]), maxlen=0)

    return serve if callers == 1 else job
