"""Intervals of whole numbers, and what each operator makes of its inputs' intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from onnx import TensorProto, numpy_helper

from partita.accuracy.hazards import operators
from partita.accuracy.hazards.dataflow import Operation, Value
from partita.modelgraph.onnx_model.shapes.tensor_info import Array

LONGEST = 2**24
"""What an open size is taken to stay within.

A higher number would cover longer axes, but less arithmetic on sizes would be known to fit 32 bits.
"""


class Interval(NamedTuple):
    """The whole numbers from `low` to `high`, both included."""

    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def intersect(self, other: "Interval") -> "Interval":
        """Return the numbers that are in both. If there are none, the model can't run, and this one stays."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Interval(low, high) if low <= high else self


ZERO, MASK, SIZE = Interval(0, 0), Interval(0, 1), Interval(0, LONGEST)


def around_zero(magnitude: int) -> Interval:
    return Interval(-magnitude, magnitude)


def of_array(array: Array) -> Interval | None:
    """Return the interval of the elements, if all are whole numbers."""
    if not array.size:
        return ZERO
    if array.dtype.kind not in "biuf":
        return None
    low, high = array.min().item(), array.max().item()
    if array.dtype.kind == "f" and not (math.isfinite(high - low) and (array == array.round()).all()):
        return None
    return Interval(int(low), int(high))


def hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return Interval(min(lows), max(highs))


def add(left: Interval, right: Interval) -> Interval:
    return Interval(left.low + right.low, left.high + right.high)


def subtract(left: Interval, right: Interval) -> Interval:
    return Interval(left.low - right.high, left.high - right.low)


def _multiply(left: Interval, right: Interval) -> Interval:
    products = [a * b for a in left for b in right]
    return Interval(min(products), max(products))


def _larger(left: Interval, right: Interval) -> Interval:
    return Interval(max(left.low, right.low), max(left.high, right.high))


def _smaller(left: Interval, right: Interval) -> Interval:
    return Interval(min(left.low, right.low), min(left.high, right.high))


class _Operands:
    """An operation as a rule sees it. Asking for an interval that isn't known raises LookupError."""

    def __init__(self, operation: Operation, interval_of: Callable[[Value], Interval | None]) -> None:
        self.operation = operation
        self._interval_of = interval_of

    def __getitem__(self, position: int) -> Interval:
        value = self.operation.input(position)
        if value is None or (interval := self._interval_of(value)) is None:
            raise LookupError
        return interval

    def get(self, position: int, default: Interval) -> Interval:
        return self[position] if self.operation.input(position) else default

    def all(self) -> list[Interval]:
        if not (given := [self[position] for position, value in enumerate(self.operation.inputs) if value]):
            raise LookupError
        return given

    def count(self, position: int = 0) -> int:
        """Return the most elements that an input has."""
        value = self.operation.input(position)
        shape = value.info.shape if value else None
        known = math.prod(size for size in shape or () if isinstance(size, int))
        return known if value and value.info.static_shape is not None else max(known, LONGEST)

    def require_integers(self) -> None:
        if any(value.is_float for value in self.operation.writes):
            raise LookupError


def _divide(x: _Operands) -> Interval:
    x.require_integers()
    if x[1].low > 0:
        return Interval(-(max(-x[0].low, 0) // x[1].low), max(x[0].high, 0) // x[1].low)
    return around_zero(x[0].magnitude)


def _remainder(x: _Operands) -> Interval:
    """Without `fmod`, the result has the divisor's sign."""
    x.require_integers()
    is_positive = x[0].low >= 0 if x.operation.node.attribute("fmod", 0) else True
    return Interval(0, x[1].high - 1) if is_positive and x[1].low > 0 else around_zero(x[1].magnitude)


def _power(x: _Operands) -> Interval:
    x.require_integers()
    if not x[1].within(Interval(0, 64)):
        raise LookupError
    largest = max(x[0].magnitude, 1) ** x[1].high
    return Interval(0 if x[0].low >= 0 else -largest, largest)


def _product(x: _Operands) -> Interval:
    largest = max(x[0].magnitude, 1) ** min(x.count(), 64)
    return Interval(0 if x[0].low >= 0 else -largest, largest)


def _sum(x: _Operands) -> Interval:
    return _multiply(x[0], Interval(0, x.count()))


def _bitwise(x: _Operands) -> Interval:
    """No result has a higher bit than its operands have. An And has only the bits of each."""
    positive = [each.high for each in x.all() if each.low >= 0]
    if x.operation.op == "BitwiseAnd" and positive:
        return Interval(0, min(positive))
    limit = 1 << hull(x.all()).magnitude.bit_length()
    return Interval(0 if len(positive) == len(x.all()) else -limit, limit - 1)


def _clip(x: _Operands) -> Interval:
    if x.operation.node.proto.attribute:  # Before opset 11 the bounds are attributes, and floats.
        raise LookupError
    raised = _larger(x[0], x.get(1, x[0]))
    return _smaller(raised, x.get(2, raised))


def _pad(x: _Operands) -> Interval:
    if len(x.operation.inputs) == 1:  # Before opset 11 the value is an attribute, and a float.
        raise LookupError
    return hull([x[0], x.get(2, ZERO)])


def _scatter(x: _Operands) -> Interval:
    reduction = x.operation.node.attribute("reduction", "none")
    if reduction == "mul":
        raise LookupError
    return add(x[0], _multiply(x[2], Interval(0, x.count(2)))) if reduction == "add" else hull([x[0], x[2]])


def _filled(x: _Operands) -> Interval | None:
    value = x.operation.node.attribute("value")
    return of_array(numpy_helper.to_array(value)) if isinstance(value, TensorProto) else ZERO


def _range(x: _Operands) -> Interval:
    """With floats, only a whole step gives whole numbers."""
    start, limit, _ = x[0], x[1], x[2]
    return hull([start, limit])


def _position(x: _Operands) -> Interval:
    return Interval(0, x.count())


def _shape(x: _Operands) -> Interval:
    value = x.operation.input(0)
    sizes = (value.info.shape if value else None) or [None]
    return Interval(0, max(size if isinstance(size, int) else LONGEST for size in sizes))


def _first(x: _Operands) -> Interval:
    return x[0]


_Rule: TypeAlias = Callable[[_Operands], Interval | None]
_RULES: dict[str, _Rule | Sequence[_Rule]] = {
    **dict.fromkeys(operators.KEEP_ALL | operators.KEEP_SOME | operators.CASTS | operators.ROUNDINGS, _first),
    **dict.fromkeys(operators.JOINS, lambda x: hull(x.all())),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Size"), _position),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), _bitwise),
    **dict.fromkeys(("ScatterElements", "ScatterND", "Scatter"), _scatter),
    **dict.fromkeys(("ReduceSum", "CumSum"), _sum),
    **dict.fromkeys(("Add", "Sum"), lambda x: reduce(add, x.all())),
    **dict.fromkeys(("Loop", "SequenceLength"), lambda x: SIZE),
    **dict.fromkeys(("EyeLike", "Hardmax"), lambda x: MASK),
    "Abs": lambda x: Interval(0, x[0].magnitude),
    "Clip": _clip,
    "ConstantOfShape": _filled,
    "Div": _divide,
    "MatMul": lambda x: _multiply(_sum(x), x[1]),
    "Max": lambda x: reduce(_larger, x.all()),
    "MaxPool": (_first, _position),
    "Min": lambda x: reduce(_smaller, x.all()),
    "Mod": _remainder,
    "Mul": lambda x: _multiply(x[0], x[1]),
    "Neg": lambda x: subtract(ZERO, x[0]),
    "NonMaxSuppression": lambda x: Interval(0, x.count(1)),
    "OneHot": lambda x: x[2],
    "Pad": _pad,
    "Pow": _power,
    "Range": _range,
    "ReduceProd": _product,
    "Relu": lambda x: _larger(x[0], ZERO),
    "SequenceInsert": lambda x: hull([x[0], x[1]]),
    "SequenceEmpty": lambda x: ZERO,
    "Shape": _shape,
    "Sign": lambda x: around_zero(1),
    "Sub": lambda x: subtract(x[0], x[1]),
    "TopK": (_first, _position),
    "Trilu": lambda x: hull([x[0], ZERO]),
    "Unique": (_first, _position, _position, _position),
    "Where": lambda x: hull([x[1], x[2]]),
}
"""One rule for all of an operator's results, or one for each."""


def result_interval(
    operation: Operation, position: int, interval_of: Callable[[Value], Interval | None]
) -> Interval | None:
    """Return the interval of one result, as if its type could hold any number. None if it isn't known."""
    try:
        rule = _RULES[operation.op]
        return (rule if callable(rule) else rule[position])(_Operands(operation, interval_of))
    except LookupError:
        return None
