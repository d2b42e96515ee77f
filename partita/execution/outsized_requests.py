"""Decides after which requests the memory that an unusually large one took goes back to the system."""

import math
import time
from collections.abc import Sequence
from typing import Any

from partita.feeds.checker import input_specs
from partita.modelgraph.open_sizes import open_axes
from partita.planning.plan import Plan

# A request is outsized if it is this many times larger than others. A lower ratio gives back more, and more often.
_RATIO = 2
# Memory that was given back must be faulted in again, so a mix of sizes pays for that at most this often.
_PAUSE_SECONDS = 1.0
# Buffers of this size are always kept. A lower limit would spend time on giving back little.
_KEPT_BYTES = 2**23


def size_of(inputs: Sequence[Any]) -> int:
    """A request's size: the number of elements in its inputs."""
    return sum([getattr(value, "size", 1) for value in inputs])


class OutsizedRequests:
    """Memory goes back after a sudden large request, and after the first small one that follows large ones.

    A steady run of one size keeps its buffers, and so does any size near the one that the plan was made for.
    """

    def __init__(self, plan: Plan) -> None:
        """`plan` is one variant."""
        buffers = sum(each.peak_bytes - each.weight_bytes for each in plan.instances)
        self._planned = self._held = _planned_size(plan) * max(1, _KEPT_BYTES / max(1, buffers))
        self._paused_until = 0.0

    def should_release(self, size: int) -> bool:
        if size <= self._planned == self._held:
            return False
        size_or_planned, held = max(size, self._planned), self._held
        self._held = max(size_or_planned, held)
        if self._held <= _RATIO * min(size_or_planned, held) or time.monotonic() < self._paused_until:
            return False
        if size < held:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._held = size_or_planned
        return True


def _planned_size(plan: Plan) -> int:
    """The size of the request that `peak_bytes` was counted for."""
    sizes = plan.assumptions.dimensions | plan.up_to
    return sum(
        math.prod(size for size in spec.shape or () if isinstance(size, int))
        * math.prod(sizes.get(label, 1) for _, label in open_axes(name, spec.shape))
        for name, spec in input_specs(plan).items()
    )
