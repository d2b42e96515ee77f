"""The bounds that take a second or two."""

import numpy as np

from partita.planning.bounds.busiest_bound import busiest_bound
from partita.planning.bounds.loads import Loads, loads_of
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


_MOST_UNITS = 400


def counting_bound(loads: Loads) -> float:
    """For each n: the least time in which the instances could run n of the n slowest units, each picking its quickest.

    With 25 equal layers on 6 instances, that is 5 layers and not 25/6.
    """
    slowest = loads.ms[np.argsort(-loads.ms.min(axis=1), kind="stable")[:_MOST_UNITS]]
    counts, bound = np.array(loads.counts), 0.0
    for count in range(1, len(slowest) + 1):
        ends = (np.sort(slowest[:count], axis=0).cumsum(axis=0) + loads.launch_ms).ravel()
        ranked = np.argsort(ends, kind="stable")
        bound = max(bound, ends[ranked[np.searchsorted(counts[ranked % len(counts)].cumsum(), count)]])
    return float(bound) * (1 - 1e-12)
