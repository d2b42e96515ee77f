"""Picks the variant whose pieces take a feed's shapes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from partita.basics.errors import InputError, listed, printable, quoted
from partita.feeds.checker import FeedChecker, input_specs
from partita.planning.plan import Plan
from partita.runtime.sessions import ort
from partita.runtime.value_text import shape_text
from partita.runtime.values import fits

_MOST_SHOWN = 4


class VariantPicker:
    """Only the sizes in which the variants differ are looked at. The chosen variant's `FeedChecker` does the rest."""

    def __init__(self, plan: Plan, optional: Collection[str] = ()) -> None:
        """The inputs in `optional` may be left out."""
        plans = plan.by_variant().values()
        self._variants = [each.variant for each in plans]
        self.checkers = [FeedChecker(each, optional) for each in plans]
        specs = [input_specs(each) for each in plans]
        self._shapes = {
            name: shapes
            for name in plan.inputs
            for shapes in [[each[name].shape or [] for each in specs]]
            if name not in plan.fixed_values and any(shape != shapes[0] for shape in shapes)
        }

    def checked(self, feed: Mapping[str, Any], copy: bool = False) -> tuple[list[Any], int]:
        """The inputs, as `FeedChecker` gives them, and the position of their variant."""
        variant = self.pick(feed)
        return self.checkers[variant].checked(feed, copy), variant

    def pick(self, feed: Mapping[str, Any]) -> int:
        """The position in `Plan.by_variant` of the first variant that the feed fits."""
        if not self._shapes or not isinstance(feed, Mapping):
            return 0
        given = {name: shape for name in self._shapes if (shape := _shape_of(feed.get(name))) is not None}
        fitting = [
            number
            for number in range(len(self.checkers))
            if all(fits(shape, self._shapes[name][number]) for name, shape in given.items())
        ]
        # No piece reads an input of which only the shape is used, so the checker wouldn't miss it.
        if fitting[1:] and (missing := [name for name in self._shapes if feed.get(name) is None]):
            message = f"Missing input: {listed(missing)}. Without that, the feed fits more than one variant."
            raise InputError("bad-input", message, "inputs")
        if fitting:
            return fitting[0]
        names = list(given)[:_MOST_SHOWN]
        shown = ", ".join(f"{quoted(name)} {shape_text(given[name])}" for name in names)
        lines = [f"No variant takes {shown}. There are:"]
        for number, variant in enumerate(self._variants):
            shapes = ", ".join(shape_text(self._shapes[name][number]) for name in names)
            lines.append(f"  {printable(str(variant))}: {shapes}")
        lines.append("Pad the inputs to one of these, or partition again with another --variant.")
        raise InputError("bad-input", "\n".join(lines), "inputs")


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """The shape, or None for a value that is missing or is no array. `FeedChecker` reports those."""
    try:
        return None if value is None else tuple(value.shape()) if isinstance(value, ort.OrtValue) else np.shape(value)
    except (ValueError, TypeError):
        return None
