"""Where the figures of a sweep go in its plot: in percent, so that it fits any width with its text unscaled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from partita.analysis.sweeps.grid import settings_text, value_text
from partita.analysis.sweeps.sweep_results import Sweep, SweepRow, VariedField
from partita.basics.quantities import duration
from partita.planning.objective import Measure

# Okabe and Ito's, which people with a colour deficiency can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
# The scale is logarithmic once the largest time is this many times the smallest, which a linear one would flatten.
_LOGARITHMIC_FROM = 25
_MOST_TICKS = 6
# How many letters of labels fit under the narrowest panel. Labels are skipped to stay within it.
_LABEL_LETTERS = 36
# The share of the height, in percent, that stays free above the top tick for its label.
_HEADROOM = 6


class Mark(NamedTuple):
    x: float
    y: float | None
    """The distance from the top, or None where the point has no plan."""
    row: SweepRow


class Series(NamedTuple):
    label: str
    colour: str
    marks: list[Mark]

    @property
    def segments(self) -> list[tuple[Mark, Mark]]:
        return [(start, end) for start, end in pairwise(self.marks) if start.y is not None and end.y is not None]


@dataclass(frozen=True)
class Plot:
    figure: Measure
    across: str
    coloured: str | None
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool
    limit: tuple[float, str] | None
    panels: dict[str, list[Series]]
    """The lines of each panel, by its title. All panels share their scales."""


def plots_of(sweep: Sweep) -> list[Plot]:
    """A plot of the objective's time, and one of the other time if a gate limits it."""
    if all(row.error for row in sweep.rows):
        return []
    limits: dict[Measure, float | None] = {"latency": sweep.max_latency_ms, "period": sweep.max_period_ms}
    own, other = sweep.objective.measure, sweep.objective.other.measure
    return [_plot(sweep, each, limits[each]) for each in (own, other) if each == own or limits[each] is not None]


def _plot(sweep: Sweep, figure: Measure, limit: float | None) -> Plot:
    """The field with the most values is the x axis. The next has a line for each value, and the rest make panels."""
    across, *rest = sorted(sweep.varied, key=lambda field: -len(field.values))
    rest = [field for field in rest if len(field.values) > 1]
    coloured, split = rest[:1], rest[1:]
    times: list[float | None] = [getattr(row, f"{figure}_ms") for row in sweep.rows]
    y_of, ticks, is_logarithmic = _scale([ms for ms in (*times, limit) if ms is not None])
    xs = {value: round(100 * (at + 0.5) / len(across.values), 2) for at, value in enumerate(sorted(across.values))}
    marks = {
        tuple(row.settings[field.name] for field in (*split, *coloured, across)): Mark(
            xs[row.settings[across.name]], None if ms is None else y_of(ms), row
        )
        for row, ms in zip(sweep.rows, times, strict=True)
    }
    lines = _combinations(coloured)
    panels = {
        settings_text({field.name: value for field, value in zip(split, panel, strict=True)}): [
            Series(value_text(coloured[0].name, *line) if line else "", colour, [marks[*panel, *line, x] for x in xs])
            for line, colour in zip(lines, _colours(len(lines)), strict=True)
        ]
        for panel in _combinations(split)
    }
    labels = [(x, value_text(across.name, value)) for value, x in xs.items()]
    return Plot(
        figure=figure,
        across=across.name,
        coloured=coloured[0].name if coloured else None,
        x_ticks=labels[:: math.ceil(len(labels) * max(len(text) + 1 for _, text in labels) / _LABEL_LETTERS)],
        y_ticks=[(y_of(ms), duration(ms)) for ms in ticks],
        is_logarithmic=is_logarithmic,
        limit=None if limit is None else (y_of(limit), duration(limit)),
        panels=panels,
    )


def _combinations(fields: Sequence[VariedField]) -> list[tuple[int | float, ...]]:
    return list(product(*(sorted(field.values) for field in fields)))


def _colours(count: int) -> Sequence[str]:
    if count <= len(_COLOURS):
        return _COLOURS[:count]
    return [f"hsl({280 - 260 * at // (count - 1)} 70% 52%)" for at in range(count)]


def _scale(times: Sequence[float]) -> tuple[Callable[[float], float], list[float], bool]:
    """The y axis: a function from a time to its distance from the top, the ticks, and whether it is logarithmic.

    A linear axis starts at 0, and its step is 1, 2 or 5 times a power of ten.
    """
    low, high = min(times), max(times) or 1.0
    if is_logarithmic := low > 0 and high >= _LOGARITHMIC_FROM * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        ticks = [10.0**power for power in range(first, last + 1)]
    else:
        unit = 10.0 ** math.floor(math.log10(high / (_MOST_TICKS - 1)))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each * (_MOST_TICKS - 1) >= high * (1 - 1e-9))
        ticks = [step * count for count in range(math.ceil(high / step - 1e-9) + 1)]
    measure = math.log if is_logarithmic else float
    bottom, top = measure(ticks[0]), measure(ticks[-1])

    def y_of(ms: float) -> float:
        return round(100 - (100 - _HEADROOM) * (measure(ms) - bottom) / (top - bottom), 2)

    return y_of, ticks[:: math.ceil(len(ticks) / _MOST_TICKS)], is_logarithmic
