"""How alike two arrays are as a whole, in the measures that vendors' accuracy tools use."""

import math
from dataclasses import dataclass

import numpy as np

from partita.runtime.values import Array, blocks_of

# Arrays are widened to float64 a chunk at a time. A larger chunk takes more memory, and a smaller one more calls.
CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Similarity:
    """The sums from which the measures follow, over the elements that are finite on both sides.

    Those of an array's chunks add up to those of the array.
    """

    wanted_energy: float = 0.0
    got_energy: float = 0.0
    error_energy: float = 0.0
    product: float = 0.0
    unmatched: int = 0
    """How many elements are NaN or infinite on one side, and something else on the other."""
    ranked: int = 0
    ranked_alike: int = 0

    def __add__(self, other: "Similarity") -> "Similarity":
        return Similarity(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.wanted_energy) * math.sqrt(self.got_energy)
        if not self.error_energy:
            return 1.0
        return min(1.0, self.product / norms) if 0 < norms < math.inf else 0.0

    @property
    def sqnr_db(self) -> float:
        if not self.error_energy:
            return math.inf
        ratio = self.wanted_energy / self.error_energy
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    @property
    def top_k(self) -> float | None:
        return self.ranked_alike / self.ranked if self.ranked else None


def similarity_of(got: Array, wanted: Array) -> Similarity:
    """The sums of two real arrays of one shape. It is quicker than `compare`, which also judges each element."""
    pairs = zip(blocks_of(got), blocks_of(wanted), strict=True)
    with np.errstate(all="ignore"):
        return sum((energies(*(each.astype(np.float64) for each in pair)) for pair in pairs), Similarity())


def energies(got: Array, wanted: Array) -> Similarity:
    """The sums of squares and products of two flat arrays of float64 or complex128."""
    finite, unmatched = np.isfinite(got) & np.isfinite(wanted), 0
    if not finite.all():
        unmatched = int(np.count_nonzero(~(finite | (got == wanted) | (np.isnan(got) & np.isnan(wanted)))))
        got, wanted = got[finite], wanted[finite]
    ours, theirs = got.view(np.float64), wanted.view(np.float64)
    errors = ours - theirs
    pairs = ((theirs, theirs), (ours, ours), (errors, errors), (ours, theirs))
    # Not BLAS, whose threads would spin afterwards, and take the cores from the next run of the model.
    first, second, error, product = (float(np.einsum("i,i", left, right)) for left, right in pairs)
    return Similarity(first, second, error, product, unmatched)


def ranking(got: Array, wanted: Array, k: int) -> Similarity:
    """How many of each row's k largest are among the k largest wanted, where a tie for the last place counts.

    The rows lie along the last axis that is longer than 1. With k or fewer in a row, there is nothing to rank.
    """
    length = next((size for size in reversed(wanted.shape) if size != 1), 1)
    if length <= k or not wanted.size:
        return Similarity()
    got, wanted, step = got.reshape(-1, length), wanted.reshape(-1, length), max(1, CHUNK_ELEMENTS // length)
    alike = 0
    for start in range(0, len(wanted), step):
        ours, theirs = (np.nan_to_num(each[start : start + step].astype(np.float64)) for each in (got, wanted))
        picked = np.take_along_axis(theirs, np.argpartition(ours, -k)[:, -k:], axis=1)
        alike += int(np.count_nonzero(picked >= np.partition(theirs, -k)[:, -k, None]))
    return Similarity(ranked=k * len(wanted), ranked_alike=alike)
