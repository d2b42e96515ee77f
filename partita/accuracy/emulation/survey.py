"""What one run shows of each tensor and each node."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from partita.rewrites.rescaling.ranges import Range
from partita.runtime.values import blocks_of


@dataclass(frozen=True)
class Survey:
    ranges: dict[str, Range] = field(default_factory=dict)
    """The magnitudes of each float tensor that the model is given or computes."""
    errors: dict[str, float] = field(default_factory=dict)
    """For each node that narrows, its worst result's power of noise over that of the signal, from exact operands."""


def noise_ratio(got: Any, wanted: Any) -> float:
    """Return the power of the error over that of `wanted`. It is infinite where the two can't be compared."""
    if isinstance(wanted, list):
        return max(map(noise_ratio, got, wanted), default=0.0) if len(got) == len(wanted) else math.inf
    if not isinstance(wanted, np.ndarray) or wanted.dtype == object:
        return 0.0 if np.array_equal(got, wanted) else math.inf
    if got.shape != wanted.shape:
        return math.inf
    signal = noise = 0.0
    for ours, theirs in zip(blocks_of(got), blocks_of(wanted), strict=True):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if not np.isfinite(theirs).all():
            is_finite = np.isfinite(theirs)
            ours, theirs = ours[is_finite], theirs[is_finite]
        ours -= theirs
        signal += float(np.einsum("i,i", theirs, theirs))
        noise += float(np.einsum("i,i", ours, ours))
    if not noise:
        return 0.0
    return noise / signal if signal and math.isfinite(noise) else math.inf
