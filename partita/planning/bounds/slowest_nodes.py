"""A bound on the busiest instance from the slowest nodes, which can't be divided."""

import numpy as np

from partita.planning.bounds.loads import Loads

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
