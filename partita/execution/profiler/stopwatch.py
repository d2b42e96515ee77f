"""Times several ways of doing one job in turns, so that a change in the machine's load falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Event

Job = Callable[[int], object]
"""A function that serves as many requests as it is told."""

# In a round, each job has one turn. More rounds give steadier medians, and make a slow model overrun its time.
_FEWEST_ROUNDS, _FEWEST_PAIRED_ROUNDS = 5, 3
# Shorter turns share a change in load more evenly. Longer ones lose less to caches that the last job left cold.
_TURN_SECONDS = 0.06
_MOST_IN_A_TURN = 10_000
# After a run, onnxruntime's default pool spins for tens of milliseconds, on the cores that the next job needs.
_IDLE_SECONDS, _IDLE_TRIES = 0.004, 50


@dataclass(frozen=True)
class MeasuredTime:
    """The median and the quartiles, over the turns, of the milliseconds that a request took."""

    median_ms: float
    low_ms: float
    high_ms: float
    requests: int


def timed(jobs: Mapping[str, Job], seconds: float, fewest_in_a_turn: int = 1) -> dict[str, MeasuredTime]:
    """Times the jobs. That takes about `seconds`, or as long as five turns of each job need."""
    counts = {}
    for name, job in jobs.items():
        job(1)
        turn = min(_TURN_SECONDS, seconds / len(jobs) / _FEWEST_ROUNDS)
        counts[name] = max(fewest_in_a_turn, min(_MOST_IN_A_TURN, round(turn / _seconds_each(job, 1))))
    timings = {}
    for name, times in turn_means(jobs, counts, seconds).items():
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        timings[name] = MeasuredTime(median, low, high, len(times) * counts[name])
    return timings


def turn_means(jobs: Mapping[str, Job], counts: Mapping[str, int], seconds: float) -> dict[str, list[float]]:
    """Each job's mean milliseconds for a request, in each round. `counts` says how many it serves in a turn."""
    turns = [partial(_mean_ms, job, counts[name]) for name, job in jobs.items()]
    return dict(zip(jobs, _rounds(turns, seconds, _FEWEST_ROUNDS), strict=True))


def timed_in_turns(requests: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each way to serve one request, its median milliseconds in each round. None may leave a thread spinning."""
    for request in requests:
        request()
    turn = min(_TURN_SECONDS, seconds / len(requests) / _FEWEST_PAIRED_ROUNDS)
    return _rounds([partial(_median_ms, request, turn) for request in requests], seconds, _FEWEST_PAIRED_ROUNDS)


def wake_ms(request: Callable[[], object], seconds: float) -> float:
    """How long a thread takes to start that was woken just before `request`, and slept through the one before."""
    with ThreadPoolExecutor(1) as sleeper:

        def sample() -> float:
            start, woken = time.perf_counter(), sleeper.submit(time.perf_counter)
            request()
            return 1e3 * (woken.result() - start)

        sample()
        return statistics.median(_rounds([sample], seconds, _FEWEST_PAIRED_ROUNDS)[0])


def slowdown_at_once(requests: Sequence[Callable[[], object]], seconds: float) -> float:
    """How many times longer the first request takes while threads repeat the others.

    Only one thread is timed, so that a core which is just slower than the rest doesn't count.
    """
    first, over = one_by_one(requests[0]), Event()
    for request in requests:
        request()
    count = max(1, round(min(_TURN_SECONDS, seconds / 2 / _FEWEST_ROUNDS) / _seconds_each(first, 1)))

    def repeat(request: Callable[[], object]) -> None:
        while not over.is_set():
            request()

    def slowdown() -> float:
        alone = _seconds_each(first, count)
        over.clear()
        try:
            others = threads.map(repeat, requests[1:])
            beside = _seconds_each(first, count)
        finally:
            over.set()
        list(others)
        return beside / alone

    with ThreadPoolExecutor(len(requests) - 1) as threads:
        return statistics.median(_rounds([slowdown], seconds, _FEWEST_ROUNDS)[0])


def median_gap(longer: Sequence[float], shorter: Sequence[float]) -> float:
    """How much longer one job typically took than another in the same round; never below 0."""
    return max(0.0, statistics.median(a - b for a, b in zip(longer, shorter, strict=True)))


def one_by_one(request: Callable[[], object]) -> Job:
    def job(count: int) -> None:
        for _ in range(count):
            request()

    return job


def _rounds(turns: Sequence[Callable[[], float]], seconds: float, fewest: int) -> list[list[float]]:
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < fewest or time.perf_counter() < deadline:
        rounds.append([turn() for turn in turns])
    return [list(times) for times in zip(*rounds, strict=True)]


def _mean_ms(job: Job, count: int) -> float:
    _wait_until_idle()
    return 1e3 * _seconds_each(job, count)


def _median_ms(request: Callable[[], object], seconds: float) -> float:
    samples: list[float] = []
    start = now = time.perf_counter()
    while not samples or now - start < seconds:
        request()
        before, now = now, time.perf_counter()
        samples.append(1e3 * (now - before))
    # The first run found the caches full of the previous job.
    return statistics.median(samples[1:] or samples)


def _seconds_each(job: Job, count: int) -> float:
    start = time.perf_counter()
    job(count)
    return (time.perf_counter() - start) / count


def _wait_until_idle() -> None:
    for _ in range(_IDLE_TRIES):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 4:
            return
