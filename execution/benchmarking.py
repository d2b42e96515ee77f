"""A bundle's latency and throughput, beside those of the whole model under its best settings."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from devices.spec import Fuser, Runtime
from execution.executor import Executor
from execution.model_files import ModelFile
from execution.sessions import ort, usable_cores
from execution.timing import Job, Timing, one_by_one, timed
from execution.values import for_session
from execution.whole_model import WholeModel
from partitioners.plan import Plan

# A stream's first and last requests leave instances idle. In a turn of this many windows, that costs about 3%.
_WINDOWS_IN_A_TURN = 16
_TUNING_SHARE = 0.05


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
class Contest:
    plan: Timing
    whole: Timing
    baseline: Baseline

    @property
    def speedup(self) -> float:
        return self.whole.median_ms / self.plan.median_ms


@dataclass(frozen=True)
class Reference:
    """The whole model and its inputs."""

    file: ModelFile
    plan: Plan
    feed: Mapping[str, Any]
    fuser: Fuser = "default"
    custom_ops: Sequence[str | os.PathLike[str]] = ()

    def job(self, baseline: Baseline) -> Job:
        runtime = Runtime(threads=baseline.threads, fuser=self.fuser)
        call = WholeModel(self.file, self.plan, runtime, self.custom_ops, baseline.adjust, alone=True).call
        feed = {name: for_session(value) for name, value in self.feed.items()}
        serve = one_by_one(lambda: call(feed))
        return serve if baseline.callers == 1 else _shared(serve, baseline.callers)

    def best(self, baselines: Iterator[Baseline], seconds: float, fewest: int = 1) -> tuple[Baseline, Job]:
        """The fastest. At most two are loaded at once."""
        winner = next(baselines)
        job = self.job(winner)
        for baseline in baselines:
            jobs = {"held": job, "new": self.job(baseline)}
            times = timed(jobs, seconds, fewest)
            if times["new"].median_ms < times["held"].median_ms:
                winner, job = baseline, jobs["new"]
            del jobs
        return winner, job


def latency_baselines() -> Iterator[Baseline]:
    cores = usable_cores()
    yield from (Baseline(threads) for threads in sorted({cores, max(1, cores // 2), min(cores, 4), 1}, reverse=True))
    if cores > 1:
        yield Baseline(cores, parallel_nodes=True)


def streamed(executor: Executor, feed: Mapping[str, Any]) -> Job:
    return lambda count: deque(executor.stream(itertools.repeat(feed, count)), maxlen=0)


def bench(executor: Executor, reference: Reference, in_flight: int, seconds: float) -> tuple[Contest, Contest]:
    """The contests for latency and for throughput."""
    feed, tuning = reference.feed, seconds * _TUNING_SHARE
    baseline, job = reference.best(latency_baselines(), tuning)
    times = timed({"plan": one_by_one(lambda: executor.run(feed)), "whole": job}, seconds / 3)
    latency = Contest(times["plan"], times["whole"], baseline)
    del job
    # The whole model may have as many requests at once as the plan.
    callers = min(in_flight, usable_cores())
    rivals = dict.fromkeys(
        [baseline, Baseline(usable_cores() // callers, callers=callers)] if callers > 1 else [baseline]
    )
    baseline, job = reference.best(iter(rivals), tuning, callers)
    fewest = 1 if in_flight == 1 else _WINDOWS_IN_A_TURN * in_flight
    times = timed({"plan": streamed(executor, feed), "whole": job}, seconds / 3, fewest)
    return latency, Contest(times["plan"], times["whole"], baseline)


def _shared(serve: Callable[[int], object], callers: int) -> Job:
    def job(count: int) -> None:
        with ThreadPoolExecutor(callers) as pool:
            deque(pool.map(serve, [len(range(caller, count, callers)) for caller in range(callers)]), maxlen=0)

    return job
