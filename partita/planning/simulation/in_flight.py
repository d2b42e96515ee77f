"""How many requests must be in flight for a stream to reach a plan's period."""

import heapq
import math

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout
from partita.planning.objective import Objective
from partita.planning.simulation.memory import plan_memory
from partita.planning.simulation.simulator import Timing, dependencies

_TOLERANCE = 1.01
"""How near the period a stream must come. Nearer would take more requests, and so more memory, for little gain."""
# A round is one result for each request in flight. More rounds give a steadier period, and take longer to simulate.
_WARM_UP_ROUNDS = 2
_MEASURED_ROUNDS = 4
_MOST_EVENTS = 1_000_000
"""The most subgraph runs to simulate, which take a few seconds. Beyond that, the count is a generous guess."""


def fewest_conceivable(timing: Timing, objective: Objective) -> int:
    """The fewest requests in flight that could reach the period. By Little's law, that is latency / period."""
    if not objective.is_streamed or timing.period_ms <= 0:
        return 1
    return max(1, math.ceil(timing.latency_ms / timing.period_ms / _TOLERANCE))


def requests_in_flight(timing: Timing, objective: Objective) -> int:
    """The fewest requests in flight that come within 1% of the period, found by simulating the stream.

    A plan that returns to an instance needs more than `fewest_conceivable`, since its requests wait for each other.
    """
    if not objective.is_streamed or timing.period_ms <= 0:
        return 1
    count = fewest_conceivable(timing, objective)
    most = 4 * len({step.instance for step in timing.steps})
    events = 0
    while count < most:
        events += (_WARM_UP_ROUNDS + _MEASURED_ROUNDS + 1) * count * len(timing.steps)
        if events > _MOST_EVENTS:
            # Too big to simulate: one round of spare requests covers the waiting in practice.
            return 2 * count
        if streamed_period(timing, count) <= timing.period_ms * _TOLERANCE:
            break
        count += 1 + count // 8
    return count


def planned_in_flight(problem: IndexedProblem, layout: Layout, timing: Timing) -> int:
    """The requests that the period needs, and for a pipeline one more, if the memory limits leave room for it.

    Real times vary. Without a request to spare, each stage waits whenever another is late.
    """
    needed = requests_in_flight(timing, problem.objective)
    if needed == 1:
        return 1
    memory = plan_memory(problem, layout, timing, needed + 1)
    limits = [instance.device.max_memory_bytes for instance in problem.instances]
    return needed + all(limit is None or memory.peak_bytes(at) <= limit for at, limit in enumerate(limits))


def streamed_period(timing: Timing, in_flight: int) -> float:
    """The steady time between results, when each instance takes its oldest ready subgraph."""
    steps = timing.steps
    needs, followers = dependencies(steps)
    waiting: list[list[int]] = []
    left: list[int] = []
    ready: dict[int, list[tuple[int, int]]] = {step.instance: [] for step in steps}
    idle = set(ready)
    # Ties go by instance, so the result doesn't depend on how the plan interleaves the instances' subgraphs.
    running: list[tuple[float, int, int, int]] = []
    delivered: list[float] = []
    now = 0.0
    first, last = _WARM_UP_ROUNDS * in_flight, (_WARM_UP_ROUNDS + _MEASURED_ROUNDS) * in_flight
    sources = [position for position, count in enumerate(needs) if not count]
    while len(delivered) <= last:
        while len(left) < len(delivered) + in_flight:
            for position in sources:
                heapq.heappush(ready[steps[position].instance], (len(left), position))
            waiting.append(needs.copy())
            left.append(len(steps))
        for instance in [instance for instance in idle if ready[instance]]:
            request, position = heapq.heappop(ready[instance])
            idle.remove(instance)
            heapq.heappush(running, (now + steps[position].duration_ms, request, instance, position))
        now, request, instance, position = heapq.heappop(running)
        idle.add(instance)
        left[request] -= 1
        for follower in followers[position]:
            waiting[request][follower] -= 1
            if not waiting[request][follower]:
                heapq.heappush(ready[steps[follower].instance], (request, follower))
        while len(delivered) < len(left) and not left[len(delivered)]:
            delivered.append(now)
    return (delivered[last] - delivered[first]) / (last - first)
