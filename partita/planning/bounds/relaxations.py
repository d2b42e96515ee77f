"""The bounds that take a second or two."""

from partita.planning.bounds.busiest_bound import busiest_bound
from partita.planning.bounds.loads import loads_of
from partita.planning.bounds.slowest_nodes import counting_bound
from partita.planning.clock import Clock
from partita.planning.inputs.indexed_problem import IndexedProblem

_CLOSE = 0.999
_MOST_INSTANCES = 64


def relaxed_bound(problem: IndexedProblem, proved_ms: float, reached_ms: float, clock: Clock) -> float:
    """At least `proved_ms`, given a plan that takes `reached_ms`. The busiest instance bounds the latency too."""
    loads = loads_of(problem, proved_ms)
    bound = max(proved_ms, counting_bound(loads))
    # With many instances, the busiest says little about the latency.
    most = _MOST_INSTANCES if problem.objective == "throughput" else 4
    if bound < _CLOSE * reached_ms and sum(loads.counts) <= most and not clock.is_out:
        bound = busiest_bound(loads, bound, reached_ms, problem.options.effort, clock)
    return bound
