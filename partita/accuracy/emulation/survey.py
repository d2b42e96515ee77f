"""What one run shows of each tensor and each node."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from partita.accuracy.scores import score_of
from partita.rewrites.rescaling.ranges import Range


@dataclass(frozen=True)
class Survey:
    ranges: dict[str, Range] = field(default_factory=dict)
    """The magnitudes of each float tensor that the model is given or computes."""
    errors: dict[str, float] = field(default_factory=dict)
    """For each node that narrows, its worst result's power of noise over that of the signal, from exact operands."""


def noise_ratio(got: Any, wanted: Any) -> float:
    """Return the score as a ratio of powers. An infinity that is wanted doesn't count, since a mask may saturate."""
    if _has_infinities(wanted) and np.shape(got) == wanted.shape:
        got = np.where(np.isfinite(wanted), got, wanted)
    with np.errstate(over="ignore"):
        return float(np.power(10.0, -score_of(got, wanted) / 10))


def _has_infinities(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all()
