"""Scores values against the reference, on one scale of decibels for every kind of value."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from partita.runtime.comparison.differences import Tolerance, compare
from partita.runtime.comparison.similarity import similarity_of
from partita.runtime.value_text import form_of
from partita.runtime.values import is_float

Scores: TypeAlias = dict[str, float]
"""Decibels by tensor."""


def scores_of(got: Mapping[str, Any], wanted: Mapping[str, Any]) -> Scores:
    """The score of each wanted tensor."""
    return {name: score_of(got[name], value) for name, value in wanted.items()}


def worst_of(all_scores: Iterable[Scores]) -> Scores:
    """Each tensor's lowest score."""
    worst: Scores = {}
    for scores in all_scores:
        for name, score in scores.items():
            worst[name] = min(score, worst.get(name, math.inf))
    return worst


def lowest(scores: Scores) -> float:
    return min(scores.values(), default=math.inf)


def shows_something(value: Any) -> bool:
    """Whether a wrong result could be told from this one. Empty tensors, zeros and NaNs come of anything."""
    if isinstance(value, list | dict):
        return any(map(shows_something, value.values() if isinstance(value, dict) else value))
    if value is None:
        return False
    array = np.asarray(value)
    return bool(np.any(np.isfinite(array) & (array != 0)) if is_float(array.dtype) else array.size)


def score_of(got: Any, wanted: Any) -> float:
    """The SQNR of floats. For other elements the share that differs is the noise, so 30 dB allows one in a thousand.

    Another shape scores minus infinity, and so does a NaN or an infinity on one side alone.
    """
    if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f" and form_of(got) == form_of(wanted):
        sums = similarity_of(got, wanted)
        return -math.inf if sums.unmatched else sums.sqnr_db
    difference = compare(got, wanted, Tolerance(0.0, 0.0), top_k=0)
    similarity = difference.similarity
    if difference.mismatch or (similarity and similarity.unmatched):
        return -math.inf
    if not difference.wrong:
        return math.inf
    if similarity and _holds_floats(wanted):
        return similarity.sqnr_db
    return 10 * math.log10(difference.elements / difference.wrong)


def _holds_floats(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_floats, value.values() if isinstance(value, dict) else value))
    dtype = np.asarray(value).dtype
    return is_float(dtype) or dtype.kind == "c"
