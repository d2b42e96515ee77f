"""The worst and the median of each output's measures, over the user's samples."""

import math
from collections.abc import Mapping, Sequence
from statistics import median_high, median_low

from partita.basics.errors import quoted
from partita.basics.records import Record
from partita.planning.plan import EXACT_DB
from partita.runtime.comparison.differences import ValueDifference


class Measures(Record):
    sqnr_db: float
    """It is 300 without any error, and -300 for another shape, or a NaN or an infinity on one side alone."""
    cosine: float
    max_error: float


class Spread(Record):
    """One output over the samples. Each measure is taken by itself, and a median between two is the worse."""

    worst: Measures
    median: Measures
    worst_sample: str
    """The name of the sample with the lowest SQNR."""
    failed: int
    """On how many samples the output failed."""

    def __str__(self) -> str:
        worst, median = self.worst, self.median
        if worst.sqnr_db == EXACT_DB:
            return "identical"
        return (
            f"SQNR {_decibels(worst.sqnr_db)} at worst, on {quoted(self.worst_sample, 200)}, and "
            f"{_decibels(median.sqnr_db)} at the median; cosine {worst.cosine:.6f} and {median.cosine:.6f}; "
            f"largest error {worst.max_error:.3g} and {median.max_error:.3g}"
        ) + f"; fails on {self.failed}" * bool(self.failed)


def spreads(names: Sequence[str], differences: Sequence[Mapping[str, ValueDifference]]) -> dict[str, Spread]:
    """Each output's spread. `names` and `differences` have an entry for each sample."""
    outputs = differences[0] if differences else ()
    return {output: _spread(names, [each[output] for each in differences]) for output in outputs}


def decibels_of(difference: ValueDifference) -> float:
    """The SQNR, as `Measures` has it. Text is either right or wrong."""
    similarity = difference.similarity
    if difference.mismatch or (similarity.unmatched if similarity else difference.wrong):
        return -EXACT_DB
    return max(-EXACT_DB, min(similarity.sqnr_db if similarity else math.inf, EXACT_DB))


def _spread(names: Sequence[str], differences: Sequence[ValueDifference]) -> Spread:
    levels = [decibels_of(each) for each in differences]
    cosines = [
        float(level > 0) if each.cosine is None or level == -EXACT_DB else each.cosine
        for each, level in zip(differences, levels, strict=True)
    ]
    errors = [each.max_error for each in differences]
    return Spread(
        worst=Measures(sqnr_db=min(levels), cosine=min(cosines), max_error=max(errors)),
        median=Measures(sqnr_db=median_low(levels), cosine=median_low(cosines), max_error=median_high(errors)),
        worst_sample=names[levels.index(min(levels))],
        failed=sum(not each.passed for each in differences),
    )


def _decibels(level: float) -> str:
    return {EXACT_DB: "infinite", -EXACT_DB: "none"}.get(level, f"{level:.1f} dB")
