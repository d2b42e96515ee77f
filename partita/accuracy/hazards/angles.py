"""Finds the sines and cosines of positions, as in a rotary embedding.

An angle's rounding error grows with the position, so samples from the start of a sequence prove nothing about its end.
"""

from collections.abc import Iterator

from partita.accuracy.hazards.bounds import Bounds
from partita.accuracy.hazards.dataflow import Dataflow, Flag, Value, reach
from partita.accuracy.hazards.operators import CASTS, CHEAP

_PERIODIC = frozenset({"Sin", "Cos"})
_SCALING = (CHEAP | {"Einsum", "MatMul"}) - _PERIODIC
# How many floats a radian must span at the last position. More would keep shorter sequences' angles off the device.
_STEPS_PER_RADIAN = 32


def large_angles(flow: Dataflow, bounds: Bounds, from_integers: set[Value], largest_whole: int) -> Iterator[Flag]:
    """Yield each Sin or Cos of integers that may be large, and the operations that make its angle of them."""
    large: set[Value] = set()
    for operation in flow.operations:
        floats = operation.float_reads
        if operation.op in CASTS and not floats:
            intervals = filter(None, map(bounds.of, operation.reads))
            is_large = any(each.magnitude > largest_whole / _STEPS_PER_RADIAN for each in intervals)
        else:
            is_scaling = operation.op in _SCALING and all(each in large or each in from_integers for each in floats)
            is_large = is_scaling and not large.isdisjoint(floats)
        if is_large:
            large.update(value for value in operation.writes if value.is_float)
    angles = [value for each in flow.operations if each.op in _PERIODIC for value in each.reads if value in large]
    for angle in angles:
        yield from ((reader, angle) for reader in angle.readers if reader.op in _PERIODIC)

    # The work on the integers leaves too, or it would need a piece of its own before the cut.
    def is_made_of_integers(value: Value) -> bool:
        is_scaled = value.writer is not None and value.writer.op in _SCALING
        return is_scaled and (value in large or value in from_integers or not value.is_float)

    def sources(value: Value) -> Iterator[Value]:
        return filter(is_made_of_integers, value.writer.reads if value.writer else ())

    yield from ((value.writer, angle) for value, angle in reach(angles, sources).items() if value.writer)
