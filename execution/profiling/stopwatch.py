"""Times several jobs in turns, so that a change in the machine's load touches them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence

# Long enough for the caches to settle.
_TURN_S = 0.05
_FEWEST_ROUNDS = 3


def timed_in_turns(jobs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each job, its median milliseconds in each round. It goes on for about `seconds`, after a warm-up."""
    for job in jobs:
        job()
    rounds: list[list[float]] = [[] for _ in jobs]
    turn_s = min(_TURN_S, seconds / (_FEWEST_ROUNDS * len(jobs)))
    end = time.perf_counter() + seconds
    while len(rounds[0]) < _FEWEST_ROUNDS or time.perf_counter() < end:
        for job, times in zip(jobs, rounds, strict=True):
            times.append(_turn(job, turn_s))
    return rounds


def _turn(job: Callable[[], object], seconds: float) -> float:
    samples: list[float] = []
    start = now = time.perf_counter()
    while not samples or now - start < seconds:
        job()
        before, now = now, time.perf_counter()
        samples.append(1e3 * (now - before))
    # The first run found the caches full of the previous job.
    return statistics.median(samples[1:] or samples)


def median_gap(longer: Sequence[float], shorter: Sequence[float]) -> float:
    """How much longer one job typically took than another in the same round; never below 0."""
    return max(0.0, statistics.median(a - b for a, b in zip(longer, shorter, strict=True)))
