"""A rule that makes a Pad out of Slice and Concat."""

import numpy as np

from partita.modelgraph.graph import Dimension
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.rules.shapes import TO_THE_END
from partita.rewrites.site import Site

_WIDEST_REPEAT = 64
"""The widest edge padding. Each repeat is one more input of the Concat."""


def _pad(s: Site) -> Value:
    """Pad one axis at a time, so that the corners are made from the sides that were padded before."""
    shape, pads = list(s.shape(s.x)), s.setting("pads", 1)
    axes = s.setting("axes", 3) or range(len(shape))
    result: Value = s.x
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size, at = shape[axis], axis % len(shape)
        if min(before, after) < 0:
            result = s.op("Slice", result, starts=[max(-before, 0)], ends=[min(after, 0) or TO_THE_END], axes=[at])
        shape[at] = size + min(before, 0) + min(after, 0) if isinstance(size, int) else None
        if max(before, after) > 0:
            fits = min(before, after) >= 0 or (isinstance(size, int) and size + min(before, after) > 0)
            s.require(fits, "it may crop all of an axis that it also pads")
            first, last = (_margin(s, result, shape, at, *side) for side in ((before, True), (after, False)))
            result = s.op("Concat", *first, result, *last, axis=at)
        shape[at] = size + before + after if isinstance(size, int) else None
    return result


def _margin(s: Site, x: Value, shape: list[Dimension], axis: int, width: int, is_first: bool) -> list[Value]:
    """Return the parts to concatenate before `x` along the axis if `is_first`, and else after it."""

    def part(start: int, end: int, **step: list[int]) -> Value:
        return s.op("Slice", x, starts=[start], ends=[end or TO_THE_END] if not step else [end], axes=[axis], **step)

    mode, size = s.attributes["mode"], shape[axis]
    if width <= 0:
        return []
    if mode == "constant":
        sizes = [width if at == axis else each for at, each in enumerate(shape)]
        s.require(all(isinstance(each, int) for each in sizes), "the size of what it adds is not fixed")
        return [s.filled(sizes, np.ravel(s.setting("value", 2) or 0)[0])]
    if mode == "edge":
        s.require(width <= _WIDEST_REPEAT, f"it repeats an edge over {_WIDEST_REPEAT} times")
        return [part(0, 1) if is_first else part(-1, 0)] * width
    if mode == "wrap":
        s.require(width <= (size if isinstance(size, int) else 1), "it may wrap around more than once")
        return [part(-width, 0) if is_first else part(0, width)]
    # onnxruntime refuses to reflect further than the axis is long.
    s.require(mode == "reflect" and (not isinstance(size, int) or width < size), "it reflects more than once")
    if width == 1 or s.opset < 10:
        return [part(at, at + 1) for at in (range(width, 0, -1) if is_first else range(-2, -2 - width, -1))]
    return [part(width, 0, steps=[-1]) if is_first else part(-2, -2 - width, steps=[-1])]


RULES = (built_in("pad-by-concat", "Pad", "Slice Concat", _pad),)
