"""Limits on how far an output as a whole may be from the reference."""

from dataclasses import dataclass

from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.comparison.similarity import Similarity


@dataclass(frozen=True)
class AccuracyGates:
    """A limit that is None is not checked."""

    max_error: float | None = None
    min_cosine: float | None = None
    min_sqnr_db: float | None = None
    min_top_k: float | None = None
    max_error_share: float | None = None
    """The largest error, as a share of the output's largest magnitude."""

    def apply_to(self, difference: ValueDifference) -> bool:
        """Whether any gate can measure the value. Text has no measures, and a short row has no top k."""
        unranked = {"min_top_k"} if difference.top_k is None else set()
        return difference.similarity is not None and bool(self._limits().keys() - unranked)

    def failed_by(self, difference: ValueDifference) -> tuple[str, ...]:
        """The names of the gates that it fails. A NaN or an infinity on one side alone always fails."""
        similarity = difference.similarity or Similarity()
        measured = {
            "max_error": difference.max_error,
            "min_cosine": similarity.cosine,
            "min_sqnr_db": similarity.sqnr_db,
            "min_top_k": similarity.top_k,
            "max_error_share": difference.max_error / difference.peak if difference.peak else None,
        }
        failed = [
            name
            for name, limit in self._limits().items()
            if (value := measured[name]) is not None and (value > limit if name.startswith("max") else value < limit)
        ]
        return (*failed, *["on NaN or infinity"] * bool(similarity.unmatched))

    def __str__(self) -> str:
        return ", ".join(f"{name} {limit:g}" for name, limit in self._limits().items())

    def _limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}
