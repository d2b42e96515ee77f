"""The ways to merge, split and add axes around those that an operator works on."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from partita.modelgraph.graph import Dimension
from partita.rewrites.forms.form import Shape, product

USUAL_RANK = 4
"""The rank of an image, which devices take if they take any. It is tried first."""
_MAX_RANK = 5
"""Axes are added up to this rank. A higher one would try many more layouts, which no known device needs."""


class Axis(NamedTuple):
    """An axis of a layout."""

    sources: tuple[int, ...] = ()
    """The old axes that it merges. An added axis has none."""
    size: int | None = None
    """Its size, if it is only a part of those."""

    def size_in(self, shape: Shape) -> Dimension:
        whole = product(shape[axis] for axis in self.sources)
        return self.size if self.size and whole != 1 else whole


Layout: TypeAlias = tuple[Axis, ...]


def laid_out(shape: Shape, layout: Layout) -> Shape:
    return tuple(axis.size_in(shape) for axis in layout)


def position_in(layout: Layout, old_axis: int) -> int:
    return next(at for at, axis in enumerate(layout) if old_axis in axis.sources)


def layouts(shapes: Sequence[Shape], kinds: Sequence[Hashable | None]) -> list[Layout]:
    """Return layouts for tensors of one rank: those nearest `USUAL_RANK` first, and among them the least changed.

    `kinds` has an entry for each axis. Neighbours of one kind may merge, and None marks an axis that must stay. Axes
    that have size 1 throughout are dropped, and the others are merged a pair at a time, the smallest first. Sizes of 1
    are added at either end of each result. That makes a few dozen layouts at most.
    """
    sizes = [next((shape[at] for shape in shapes if shape[at] != 1), 1) for at in range(len(kinds))]
    axes = tuple(Axis((at,)) for at, kind in enumerate(kinds) if kind is None or sizes[at] != 1)
    cores = list(_merged(axes, tuple(sizes), kinds))
    cores += _split(cores[-1], tuple(sizes), kinds)
    found = [
        (Axis(),) * (added - after) + core + (Axis(),) * after
        for core in cores
        for added in range(max(_MAX_RANK - len(core), 0) + 1)
        for after in range(added + 1)
    ]
    return sorted(found, key=lambda layout: abs(len(layout) - USUAL_RANK))


def _merged(layout: Layout, sizes: Shape, kinds: Sequence[Hashable | None]) -> Iterator[Layout]:
    while True:
        yield layout
        pairs = [
            (at, Axis(first.sources + second.sources))
            for at, (first, second) in enumerate(pairwise(layout))
            if kinds[first.sources[0]] is not None and kinds[first.sources[0]] == kinds[second.sources[0]]
        ]
        if not pairs:
            return
        at, merged = min(pairs, key=lambda pair: size if isinstance(size := pair[1].size_in(sizes), int) else math.inf)
        layout = (*layout[:at], merged, *layout[at + 2 :])


def _split(layout: Layout, sizes: Shape, kinds: Sequence[Hashable | None]) -> list[Layout]:
    """Return the layout with its longest free axis in two parts of like size, for a device that limits sizes."""
    free = {at: axis.size_in(sizes) for at, axis in enumerate(layout) if kinds[axis.sources[0]] is not None}
    size, at = max(((size, at) for at, size in free.items() if isinstance(size, int)), default=(1, 0))
    # The limit keeps the search for a factor short, whatever size a model declares.
    first = next((factor for factor in range(min(math.isqrt(size), 2**16), 1, -1) if size % factor == 0), None)
    if first is None:
        return []
    sources = layout[at].sources
    return [(*layout[:at], Axis(sources, first), Axis(sources, size // first), *layout[at + 1 :])]
