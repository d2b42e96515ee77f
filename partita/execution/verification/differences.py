"""Compares a value with the one that it should be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import computed_field

from partita.basics.errors import printable
from partita.execution.feeds import dtype_text, shape_text
from partita.runtime.values import Array, is_float

_CHUNK = 2**20
_SHARE_OF_PEAK = 1e-3


@dataclass(frozen=True)
class Tolerance:
    """A number passes if |got - wanted| <= atol + rtol * |wanted|. NaN equals NaN. Integers and text must be equal."""

    rtol: float
    atol: float
    scaled: bool = False
    """Whether atol is at most a thousandth of a tensor's largest number, so that no tiny tensor passes for any."""

    def widened(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(max(self.rtol, other.rtol), max(self.atol, other.atol))


@dataclass(frozen=True)
class ValueDifference:
    elements: int = 0
    wrong: int = 0
    """Elements beyond the tolerance."""
    max_error: float = 0.0
    """The largest absolute difference between finite numbers."""
    finite: int = 0
    """Wanted elements that are neither NaN nor infinite."""
    mismatch: str | None = None
    """A difference of kind, type or shape, which leaves no elements to compare."""
    peak: float = 0.0
    """The largest finite magnitude that was wanted, of a floating-point type."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.wrong and not self.mismatch

    def __add__(self, other: "ValueDifference") -> "ValueDifference":
        return ValueDifference(
            self.elements + other.elements,
            self.wrong + other.wrong,
            max(self.max_error, other.max_error),
            self.finite + other.finite,
            self.mismatch or other.mismatch,
            max(self.peak, other.peak),
        )

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        size = f"largest error {self.max_error:.3g}"
        if self.wrong:
            return f"{self.wrong:,} of {self.elements:,} elements differ" + (f", {size}" if self.max_error else "")
        return f"within tolerance, {size}" if self.max_error else "identical"


def compare(got: Any, wanted: Any, tolerance: Tolerance) -> ValueDifference:
    if form_of(got) != form_of(wanted):
        return ValueDifference(mismatch=f"is {form_of(got)}, and should be {form_of(wanted)}")
    if isinstance(wanted, dict):
        if got.keys() != wanted.keys():
            return ValueDifference(mismatch="has other keys than it should")
        return compare(np.array([got[key] for key in wanted]), np.array(list(wanted.values())), tolerance)
    if isinstance(wanted, list):
        return sum((compare(*pair, tolerance) for pair in zip(got, wanted, strict=True)), ValueDifference())
    if wanted is None:
        return ValueDifference()
    got, wanted = got.ravel(), wanted.ravel()
    chunks = [slice(start, start + _CHUNK) for start in range(0, wanted.size, _CHUNK)]
    peak = max((_peak(wanted[chunk]) for chunk in chunks if is_float(wanted.dtype)), default=0.0)
    if tolerance.scaled and peak:
        tolerance = Tolerance(tolerance.rtol, min(tolerance.atol, _SHARE_OF_PEAK * peak))
    return sum((_compare_flat(got[chunk], wanted[chunk], tolerance) for chunk in chunks), ValueDifference(peak=peak))


def form_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{dtype_text(value.dtype)} {shape_text(value.shape)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "empty" if value is None else "a map"


def named_forms(forms: Mapping[str, str], limit: int = 4) -> str:
    shown = ", ".join(f"{printable(name)} {form}" for name, form in list(forms.items())[:limit])
    return f"{shown} and {len(forms) - limit} more" if len(forms) > limit else shown or "none"


def _peak(values: Array) -> float:
    sizes = np.abs(values).astype(np.float64)
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))


def _compare_flat(got: Array, wanted: Array, tolerance: Tolerance) -> ValueDifference:
    if wanted.dtype.kind in "OU":
        return ValueDifference(wanted.size, int(np.count_nonzero(got != wanted)), 0.0, wanted.size)
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        ours, theirs = got.astype(wide), wanted.astype(wide)
        errors = np.abs(ours - theirs)
        close = np.isclose(ours, theirs, tolerance.rtol, tolerance.atol, True) if is_float(got.dtype) else got == wanted
    largest = float(np.max(errors, where=errors < math.inf, initial=0.0))
    return ValueDifference(
        wanted.size, int(np.count_nonzero(~close)), largest, int(np.count_nonzero(np.isfinite(theirs)))
    )
