"""Times several ways of doing one job in turns, so that a change in the machine's load falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Job = Callable[[int], object]
"""Serves that many requests."""

_FEWEST_ROUNDS = 5
_TURN_SECONDS = 0.06
_MOST_IN_A_TURN = 10_000
# After a run, onnxruntime's default pool spins for tens of milliseconds, on the cores that the next job needs.
_IDLE_SECONDS, _IDLE_TRIES = 0.004, 50


@dataclass(frozen=True)
class Timing:
    """Milliseconds a request: the median turn's, and the quartiles."""

    median_ms: float
    low_ms: float
    high_ms: float
    requests: int


def timed(jobs: Mapping[str, Job], seconds: float, fewest_in_a_turn: int = 1) -> dict[str, Timing]:
    """Takes about `seconds`, or as long as five turns of each job need."""
    counts = {}
    for name, job in jobs.items():
        job(1)
        turn = min(_TURN_SECONDS, seconds / len(jobs) / _FEWEST_ROUNDS)
        counts[name] = max(fewest_in_a_turn, min(_MOST_IN_A_TURN, round(turn / _seconds_each(job, 1))))
    turns: dict[str, list[float]] = {name: [] for name in jobs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, job in jobs.items():
            _wait_until_idle()
            turns[name].append(1e3 * _seconds_each(job, counts[name]))
        rounds += 1
    quartiles = {name: statistics.quantiles(times, n=4, method="inclusive") for name, times in turns.items()}
    return {name: Timing(mid, low, high, rounds * counts[name]) for name, (low, mid, high) in quartiles.items()}


def one_by_one(request: Callable[[], object]) -> Job:
    def job(count: int) -> None:
        for _ in range(count):
            request()

    return job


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
