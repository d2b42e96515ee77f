"""What subgraphs lose by running at once: a thread must be woken, and the cores may be too few."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    """What one subgraph asks of the host."""

    instance: int
    duration_ms: float
    core_share: float
    wake_ms: float


def overlapped_spans(
    demands: Sequence[Demand], needs: Sequence[int], followers: Sequence[Sequence[int]]
) -> list[tuple[float, float]]:
    """Each subgraph's start and end, in O(edges + subgraphs x log instances).

    None is sooner than it would be without these costs, so a bound that ignores them stays valid.

    A thread that ends a subgraph goes on to one that this made ready, and wakes other threads for the rest.

    The cores go by processor sharing. While the running subgraphs ask for k times the cores, with k above 1, each that
    asks for any runs k times slower. So they all advance by one clock, and the others by the wall's.
    """
    waiting = list(needs)
    ready = [position for position, count in enumerate(waiting) if not count]
    starts, ends = [0.0] * len(demands), [0.0] * len(demands)
    on_cores: list[tuple[float, int]] = []
    apart: list[tuple[float, int]] = []
    now = cores_clock = load = 0.0
    for _ in demands:
        for position in ready:
            demand = demands[position]
            wake_ms = 0.0 if position == ready[0] else demand.wake_ms
            heap, clock = (on_cores, cores_clock) if demand.core_share else (apart, now)
            heapq.heappush(heap, (clock + wake_ms + demand.duration_ms, position))
            starts[position] = now + wake_ms
            load += demand.core_share
        slowdown = max(1.0, load)
        on_cores_ms = (on_cores[0][0] - cores_clock) * slowdown if on_cores else math.inf
        apart_ms = apart[0][0] - now if apart else math.inf
        _, position = heapq.heappop(on_cores if on_cores_ms <= apart_ms else apart)
        passed, ended = max(0.0, min(on_cores_ms, apart_ms)), demands[position]
        now, cores_clock, load = now + passed, cores_clock + passed / slowdown, load - ended.core_share
        ends[position], ready = now, []
        for follower in followers[position]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.insert(0 if demands[follower].instance == ended.instance else len(ready), follower)
    return list(zip(starts, ends, strict=True))


def core_work_ms(shares: Sequence[float], busy_ms: Sequence[float]) -> float:
    """The time that the cores need for instances with these shares and times. No latency or period is below it."""
    return sum([share * ms for share, ms in zip(shares, busy_ms, strict=True)])


def shared_period_ms(shares: Sequence[float], busy_ms: Sequence[float]) -> float:
    """What the cores need for all the work, or any one instance for its own, if that is more.

    An instance that sets the period never rests, so every other subgraph runs beside it, and may slow it down.
    Only the busiest instance of each share can be that one, so this takes O(instances + distinct shares²).
    """
    work_by_share: defaultdict[float, float] = defaultdict(float)
    busiest_by_share: defaultdict[float, float] = defaultdict(float)
    for share, ms in zip(shares, busy_ms, strict=True):
        if ms:
            work_by_share[share] += ms
            busiest_by_share[share] = max(busiest_by_share[share], ms)
    periods = [core_work_ms(shares, busy_ms)]
    for own, own_ms in busiest_by_share.items():
        others = {**work_by_share, own: work_by_share[own] - own_ms}
        periods.append(own_ms + sum([max(0.0, own + share - 1) * work_ms for share, work_ms in others.items()]))
    return max(periods)
