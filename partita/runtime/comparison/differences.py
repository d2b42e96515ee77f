"""Compares a value with the one that it should be."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, computed_field

from partita.runtime.comparison.similarity import CHUNK_ELEMENTS, Similarity, energies, ranking
from partita.runtime.value_text import form_of
from partita.runtime.values import Array, is_float

# More of them give a steadier typical size, and take longer to sort.
_MOST_SAMPLED = 4096


@dataclass(frozen=True)
class Tolerance:
    """A number passes if |got - wanted| <= atol + rtol * |wanted|. Integers and text must be equal.

    A NaN or an infinity passes only where the same is wanted.
    """

    rtol: float
    atol: float
    scaled: bool = False
    """Whether atol is a share of the tensor's typical magnitude, so that no tiny tensor passes for any."""

    def __str__(self) -> str:
        return f"rtol {self.rtol:g}, atol {self.atol:g}" + " times each output's typical size" * self.scaled


@dataclass(frozen=True)
class ValueDifference:
    elements: int = 0
    wrong: int = 0
    """How many elements are beyond the tolerance."""
    max_error: float = 0.0
    """The largest absolute difference between finite numbers."""
    finite: int = 0
    """How many of the wanted elements are neither NaN nor infinite."""
    mismatch: str | None = None
    """A difference of kind, type or shape, which leaves no elements to compare."""
    peak: float = 0.0
    """The largest finite magnitude that was wanted, of a floating-point type."""
    similarity: Annotated[Similarity | None, Field(exclude=True)] = None
    """It is None for text, and where it wasn't asked for."""
    failed_gates: tuple[str, ...] = ()
    by_gates: bool = False
    """Whether the gates decide alone, so that elements may be beyond the tolerance."""
    by_rounding: bool = False
    """Whether rounding alone was seen to move the wanted value about as far, so that it passes."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        meets_limits = (self.by_gates or not self.wrong) and not self.mismatch and not self.failed_gates
        return meets_limits or self.by_rounding

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cosine(self) -> float | None:
        return self.similarity.cosine if self.similarity else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sqnr_db(self) -> float | None:
        """It is None where it would be infinite, which JSON can't hold: with no error, or if only zeros are wanted."""
        return self.similarity.sqnr_db if self.similarity and math.isfinite(self.similarity.sqnr_db) else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top_k(self) -> float | None:
        return self.similarity.top_k if self.similarity else None

    def __add__(self, other: "ValueDifference") -> "ValueDifference":
        return ValueDifference(
            self.elements + other.elements,
            self.wrong + other.wrong,
            max(self.max_error, other.max_error),
            self.finite + other.finite,
            self.mismatch or other.mismatch,
            max(self.peak, other.peak),
            sum(parts, Similarity()) if (parts := [*filter(None, (self.similarity, other.similarity))]) else None,
        )

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        if not (self.wrong or self.max_error):
            return "identical"
        verdict = f"{self.wrong:,} of {self.elements:,} elements differ" if self.wrong else "within tolerance"
        if self.by_rounding:
            verdict = "within the model's rounding"
        elif self.failed_gates:
            verdict = f"fails {' and '.join(self.failed_gates)}"
        elif self.by_gates:
            verdict = "within the gates"
        return ", ".join([verdict, *self._measures()]) if self.max_error else verdict

    def _measures(self) -> list[str]:
        formats = {"cosine {:.6f}": self.cosine, "SQNR {:.1f} dB": self.sqnr_db, "top-k agreement {:.1%}": self.top_k}
        known = [text.format(value) for text, value in formats.items() if value is not None]
        return [f"largest error {self.max_error:.3g}", *known]


def compare(got: Any, wanted: Any, tolerance: Tolerance, top_k: int | None = None) -> ValueDifference:
    """How `got` differs from `wanted`. Each is a tensor, a sequence, a map or an empty optional.

    With `top_k`, the result also has the measures of `Similarity`, which take several more passes over the numbers.
    """
    if form_of(got) != form_of(wanted):
        return ValueDifference(mismatch=f"is {form_of(got)}, and should be {form_of(wanted)}")
    if isinstance(wanted, dict):
        if got.keys() != wanted.keys():
            return ValueDifference(mismatch="has other keys than it should")
        return compare(np.array([got[key] for key in wanted]), np.array(list(wanted.values())), tolerance, top_k)
    if isinstance(wanted, list):
        return sum((compare(*pair, tolerance, top_k) for pair in zip(got, wanted, strict=True)), ValueDifference())
    if wanted is None:
        return ValueDifference()
    ranks = ranking(got, wanted, top_k) if top_k and wanted.dtype.kind not in "OUbc" else None
    got, wanted = got.ravel(), wanted.ravel()
    chunks = [slice(start, start + CHUNK_ELEMENTS) for start in range(0, wanted.size, CHUNK_ELEMENTS)]
    peak = max((_peak(wanted[chunk]) for chunk in chunks if is_float(wanted.dtype)), default=0.0)
    if tolerance.scaled and is_float(wanted.dtype):
        tolerance = Tolerance(tolerance.rtol, tolerance.atol * _typical_size(wanted))
    parts = (_compare_flat(got[chunk], wanted[chunk], tolerance, top_k is not None) for chunk in chunks)
    return sum(parts, ValueDifference(peak=peak, similarity=ranks))


def _peak(values: Array) -> float:
    sizes = np.abs(values).astype(np.float64)
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))


def _typical_size(values: Array) -> float:
    """The median of the distinct magnitudes, which neither padding nor a mask's huge value moves."""
    present = values[values != 0]
    sizes = np.unique(np.abs(present[:: present.size // _MOST_SAMPLED + 1]).astype(np.float64))
    sizes = sizes[np.isfinite(sizes)]
    return float(sizes[(sizes.size - 1) // 2]) if sizes.size else 0.0


def _compare_flat(got: Array, wanted: Array, tolerance: Tolerance, with_similarity: bool) -> ValueDifference:
    if wanted.dtype.kind in "OU":
        return ValueDifference(wanted.size, int(np.count_nonzero(got != wanted)), 0.0, wanted.size)
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        ours, theirs = got.astype(wide), wanted.astype(wide)
        errors = np.abs(ours - theirs)
        close = np.isclose(ours, theirs, tolerance.rtol, tolerance.atol, True) if is_float(got.dtype) else got == wanted
        similarity = energies(ours, theirs) if with_similarity else None
    largest = float(np.max(errors, where=errors < math.inf, initial=0.0))
    wrong, finite = int(np.count_nonzero(~close)), int(np.count_nonzero(np.isfinite(theirs)))
    return ValueDifference(wanted.size, wrong, largest, finite, similarity=similarity)
