"""The bounds that take a second or two."""

from partitioners.bounds.busiest import busiest_bound
from partitioners.bounds.counting import counting_bound
from partitioners.bounds.loads import loads_of
from partitioners.problem import Problem
from partitioners.search.clock import Clock

_CLOSE = 0.999
_MOST_INSTANCES = 64


def relaxed_bound(problem: Problem, proved_ms: float, reached_ms: float, clock: Clock) -> float:
    """At least `proved_ms`, given a plan that takes `reached_ms`. The busiest instance bounds the latency too."""
    loads = loads_of(problem, proved_ms)
    bound = max(proved_ms, counting_bound(loads))
    # With many instances, the busiest says little about the latency.
    most = _MOST_INSTANCES if problem.objective == "throughput" else 4
    if bound < _CLOSE * reached_ms and sum(loads.counts) <= most and not clock.is_out:
        bound = busiest_bound(loads, bound, reached_ms, problem.options.effort, clock)
    return bound
