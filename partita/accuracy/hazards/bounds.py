"""Interval analysis: bounds every integer of a model, and every float that holds whole numbers.

A forward pass bounds each result by its operands. A backward pass adds what a tensor's use tells: a run would fail if
an index lay outside its table. Inputs that are masks, positions or lengths are then taken to be small, and a second
forward pass spreads all of that. What a Loop carries is known only as far as those passes get, so the time is linear.
"""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper

from partita.accuracy.hazards import intervals
from partita.accuracy.hazards.dataflow import Dataflow, Operation, Value, is_constant
from partita.accuracy.hazards.intervals import LONGEST, MASK, Interval, around_zero
from partita.accuracy.hazards.operators import CASTS, CLAMPED, COPIES, JOINS, KEEP_ALL, LOOKUPS, MERGE
from partita.accuracy.hazards.small_inputs import small_inputs
from partita.modelgraph.onnx_model.dtypes import CODES, INTEGERS
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic

WHOLE_FLOATS = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
"""Each float type holds every whole number up to this one."""

_RANGES = {
    TensorProto.BOOL: MASK,
    **{
        dtype: Interval(limits.min, limits.max)
        for dtype in INTEGERS
        for limits in [np.iinfo(helper.tensor_dtype_to_np_dtype(dtype))]
    },
}
_FLOAT_RANGES = {CODES[name]: around_zero(limit) for name, limit in WHOLE_FLOATS.items()}


class Bounds:
    """The interval of each value of a model."""

    def __init__(self, flow: Dataflow) -> None:
        self._known: dict[Value, Interval | None] = {}
        self._forward(flow)
        for operation in reversed(flow.operations):
            for value, interval in self._demands(operation):
                self._narrow(value, interval)
        for value, interval in small_inputs(flow):
            if self.of(value) == _RANGES[value.info.dtype]:
                self._narrow(value, interval)
        self._forward(flow)

    def of(self, value: Value) -> Interval | None:
        """Return the value's interval. It is None for what may hold other than whole numbers."""
        if value not in self._known:
            self._known[value] = _fitted(_inferred(value), value)
        return self._known[value]

    def _narrow(self, value: Value, interval: Interval | None) -> None:
        if interval is not None:
            known = self.of(value)
            self._known[value] = known.intersect(interval) if known else interval

    def _forward(self, flow: Dataflow) -> None:
        for operation in flow.operations:
            for position, value in enumerate(operation.outputs):
                if value:
                    self._narrow(value, _fitted(intervals.result_interval(operation, position, self.of), value))

    def _demands(self, operation: Operation) -> Iterator[tuple[Value, Interval]]:
        """Yield the intervals that an operation's integer inputs must be in, given its use of them and its result."""
        if operation.op not in CLAMPED:
            limit = _table_size(operation) if operation.op in LOOKUPS else LONGEST
            for value in operation.sizes:
                if value.info.dtype in INTEGERS and not value.is_weight and _is_limited(value, operation):
                    yield value, around_zero(limit)
        result = operation.outputs[0] if operation.outputs else None
        if result is None or result.info.dtype != TensorProto.INT64 or (wanted := self.of(result)) is None:
            return
        # Only a result that is known to be small tells anything: one that wrapped around could be any number.
        if wanted == _RANGES[TensorProto.INT64]:
            return
        for position, operand in enumerate(operation.inputs):
            is_open = operand and operand.info.dtype in INTEGERS and not operand.is_weight
            if operand and is_open and (interval := self._operand_interval(operation, position, wanted)):
                yield operand, interval

    def _operand_interval(self, operation: Operation, position: int, result: Interval) -> Interval | None:
        """Return what an operand must be in for the result to be in its interval, where every element counts."""
        if operation.op in KEEP_ALL | CASTS:
            return result if position == 0 else None
        if operation.op in JOINS:
            return result if operation.op != MERGE or len(operation.inputs) == 1 else None
        partner = operation.input(1 - position) if operation.op in ("Add", "Sub", "Mul") else None
        if partner is None or (other := self.of(partner)) is None:
            return None
        if operation.op == "Mul":
            # A factor this large is a hash's, whose product wraps around.
            return around_zero(result.magnitude // other.low) if other.within(Interval(1, LONGEST)) else None
        if operation.op == "Add":
            return intervals.subtract(result, other)
        return intervals.add(result, other) if position == 0 else intervals.subtract(other, result)


def _is_limited(value: Value, operation: Operation) -> bool:
    """Whether a run needs the value to be small. A Range may count from anywhere, and a OneHot ignores bad indices."""
    if operation.op == "Range":
        return is_constant(operation.input(0), 0) and is_constant(operation.input(2), 1)
    return operation.op != "OneHot" or value is not operation.input(0)


def _table_size(lookup: Operation) -> int:
    """Return a bound on the size of the axes that are looked up."""
    table = lookup.input(0)
    sizes = (table.info.shape if table else None) or [None]
    axis = lookup.node.attribute("axis", 0)
    if lookup.op != "GatherND" and -len(sizes) <= axis < len(sizes):
        sizes = [sizes[axis]]
    return max(size if isinstance(size, int) else LONGEST for size in sizes)


def _fitted(interval: Interval | None, value: Value) -> Interval | None:
    """Return what is left of an interval in the value's type, in which integers wrap around and floats round."""
    limits = _RANGES.get(value.info.dtype) or _FLOAT_RANGES.get(value.info.dtype)
    return interval if interval and limits and interval.within(limits) else _RANGES.get(value.info.dtype)


def _inferred(value: Value) -> Interval | None:
    """Return the interval of a weight's elements, or of those that shape inference followed."""
    if value.info.numbers is not None:
        return intervals.of_array(value.info.numbers)
    if value.read_weight and value.info.dtype in (TensorProto.INT64, TensorProto.UINT64, TensorProto.INT32):
        array = value.read_weight() if _is_computed_with(value) else None
        return None if array is None else intervals.of_array(array)
    return intervals.hull(map(_size_interval, value.known_sizes)) if value.known_sizes else None


def _is_computed_with(weight: Value) -> bool:
    """Whether its elements matter. An int32 weight is mostly a quantized bias, which isn't worth reading."""
    return weight.info.dtype != TensorProto.INT32 or any(reader.op in COPIES for reader in weight.readers)


def _size_interval(size: Size) -> Interval:
    """Bound a polynomial of open sizes. A product of sizes counts elements, so it is a size itself."""
    low = high = 0
    for symbols, factor in size.terms if isinstance(size, Symbolic) else [((), size or 0)]:
        low += min(factor, 0) * LONGEST if symbols else factor
        high += max(factor, 0) * LONGEST if symbols else factor
    return Interval(low, high)
