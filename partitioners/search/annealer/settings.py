"""What an annealing run minimizes, and how it moves."""

import math
from typing import NamedTuple

INVALID = 1e6
"""What a unit of excess over the limits costs, in scales. It keeps any valid candidate ahead of all invalid ones."""


class Settings(NamedTuple):
    is_latency: bool
    """Whether the latency is minimized. If not, the period is."""
    is_scheduled: bool
    """Whether each move is priced by a whole schedule, in O(clusters + edges). If not, only the loads are kept, in
    O(instances): the period is then exact but for launches, and the latency is taken to be the sum of the loads."""
    scale_ms: float
    """About the time of a good plan. Temperatures and penalties are shares of it."""
    handover_ms: float
    """The price of one handover. It stands in for the ranking's penalty on plans with many."""
    period_weight: float
    """What the period counts for, beside the latency."""
    smoothing: float
    """For a latency, the weight of all the work in the energy. For a period, the soft maximum's width in temperatures.
    More leads the walk across plateaus, but further from the true cost."""
    reorder_share: float = 0.1
    """The share of the moves that change the order, where there is a schedule."""
    max_added_ms: float = math.inf
    """A move that adds more than this to the sum of the loads is dropped without being priced."""
