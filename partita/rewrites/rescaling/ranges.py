"""The magnitudes that a tensor was seen to have, and the exponents that would suit it in float16."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partita.runtime.values import Array, blocks_of

LARGEST = float(np.finfo(np.float16).max)
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
SAFE_PEAK = LARGEST / 16
"""A higher peak is a reason to rescale. A lower bar would rescale more models."""
_HEADROOM = 256
"""What is left above the peaks where no digit is lost for it. A few of a transformer's tokens are that much larger."""
LOW_PEAK = LARGEST / _HEADROOM

# What each bit beyond a bound costs, where a bit of a Mul that runs with the model costs 1. An overflow ruins the
# result, while an underflow loses digits one by one. So headroom is given up only when few digits would be left.
_OVERFLOW, _FEW_DIGITS, _NO_HEADROOM, _SUBNORMAL = 1000, 100, 20, 10
# These are too low to start a rescaling, and only steer one.
_NEARLY_SUBNORMAL, _LITTLE_HEADROOM, _WEIGHT_DIGITS = 5, 3, 0.1


@dataclass(frozen=True, slots=True)
class Range:
    """The magnitudes of a tensor's finite values. Each is 0 if it isn't known."""

    largest: float
    typical: float = 0.0
    """The mean."""
    smallest: float = 0.0
    """The smallest that isn't 0."""

    @staticmethod
    def of(value: Array) -> "Range":
        largest, total, smallest = 0.0, 0.0, math.inf
        for block in blocks_of(value):
            magnitudes = np.abs(block)
            if not np.isfinite(magnitudes.max()):
                magnitudes[~np.isfinite(magnitudes)] = 0
            largest = max(largest, float(magnitudes.max()))
            total += float(magnitudes.sum(dtype=np.float64))
            smallest = min(smallest, float(magnitudes.min() or magnitudes.min(where=magnitudes > 0, initial=math.inf)))
        return Range(largest, total / max(1, value.size), smallest if largest else 0.0)

    def squared(self, plus: float) -> "Range":
        return Range(self.largest * self.largest + plus, self.typical * self.typical + plus)


class Bound(NamedTuple):
    """Asks that `sign` times a tensor's exponent is at most `most`. Each bit by which it isn't has the `cost`."""

    sign: int
    most: int
    cost: float

    @property
    def calls_for_rescaling(self) -> bool:
        return self.most < 0 and self.cost >= _SUBNORMAL


FACTOR_BOUNDS = (Bound(1, 15, _FEW_DIGITS), Bound(-1, 14, _SUBNORMAL), Bound(-1, 24, _FEW_DIGITS))
"""The bounds of a Mul's factor, which the device narrows too."""


def activation_bounds(seen: Range, unavoidable: float = 0.0, is_divisor: bool = False) -> Iterator[Bound]:
    """The bounds of a tensor that the model computes. A peak of up to `unavoidable` is no reason to scale it.

    The small values of most tensors are lost among the larger ones, but each of a divisor's counts.
    """
    yield _below(seen.largest, max(LARGEST / 2, unavoidable), _OVERFLOW)
    yield _below(seen.largest, max(SAFE_PEAK, unavoidable), _NO_HEADROOM)
    yield _below(seen.largest, max(LOW_PEAK, unavoidable), _LITTLE_HEADROOM)
    small = (seen.smallest if is_divisor else 0) or seen.typical or seen.largest
    yield _above(small, _SMALLEST_NORMAL / 32, _FEW_DIGITS)
    yield _above(small, _SMALLEST_NORMAL, _SUBNORMAL)
    yield _no_worse(_above(small, _SMALLEST_NORMAL * (16 if is_divisor else 2), _NEARLY_SUBNORMAL))


def square_headroom(seen: Range) -> Bound:
    """The bound that gives a square as much headroom as its root has."""
    return _below(seen.largest, LOW_PEAK / _HEADROOM, _LITTLE_HEADROOM)


def weight_bounds(seen: Range, is_added: bool) -> Iterator[Bound]:
    """The bounds of a weight. They never ask for a change, since a mask's huge value or a tiny epsilon is harmless.

    The digits of what `is_added` to other values, as an epsilon is, matter only as far as the sum's bounds say.
    """
    if not seen.largest:
        return
    # Nothing may outweigh this one, since a mask's value would overflow float32 too.
    yield _no_worse(_below(seen.largest, LARGEST / 2, _OVERFLOW * 1000))
    if is_added:
        yield _no_worse(_above(seen.typical, _SMALLEST_NORMAL / 32, _WEIGHT_DIGITS))
    else:
        yield _no_worse(_above(seen.typical, _SMALLEST_NORMAL, _FEW_DIGITS))
        yield _no_worse(_above(seen.typical, _SMALLEST_NORMAL * 16, _WEIGHT_DIGITS))


def _below(magnitude: float, limit: float, cost: float) -> Bound:
    return Bound(1, math.floor(_bits(limit) - _bits(magnitude)), cost)


def _above(magnitude: float, limit: float, cost: float) -> Bound:
    return Bound(-1, math.floor(_bits(magnitude) - _bits(limit)), cost)


def _bits(magnitude: float) -> float:
    # The square of a float64 may be 0 or infinite.
    return math.log2(min(max(magnitude, sys.float_info.min), sys.float_info.max))


def _no_worse(bound: Bound) -> Bound:
    return bound._replace(most=max(0, bound.most))
