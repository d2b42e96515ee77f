"""Follows shape arithmetic whose operands are only partly numbers: the rest are `Size` objects.

These rules only move elements about, and do exact arithmetic on sizes. Numbers alone are computed by onnxruntime.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from partita.modelgraph.onnx_model.program import Step
from partita.modelgraph.onnx_model.shapes import symbolic
from partita.modelgraph.onnx_model.shapes.facts import MAX_VALUE_SIZE, VALUE_TYPES, Array, Fact
from partita.modelgraph.onnx_model.shapes.symbolic import Size, at_least, subtract

_SIZE_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_MAX_SYMBOLIC_SIZE = 64


class Call:
    """A node's operands. Asking for a value that isn't known raises LookupError."""

    def __init__(self, step: Step, operands: Sequence[Fact | None]) -> None:
        self.step = step
        self.operands = operands

    def fact(self, position: int) -> Fact:
        fact = self.operands[position]
        if fact is None:
            raise LookupError
        return fact

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def shape(self, position: int) -> tuple[Size, ...]:
        shape = self.fact(position).shape
        if shape is None:
            raise LookupError
        return shape

    def value(self, position: int) -> Array:
        """A few integers that are not known count as a value, full of None."""
        fact = self.fact(position)
        if fact.value is not None:
            return fact.value
        shape = fact.static_shape
        if shape is None or fact.dtype not in _SIZE_TYPES or math.prod(shape) > _MAX_SYMBOLIC_SIZE:
            raise LookupError
        return np.full(shape, None, object)

    def sizes(self, position: int, attribute: str = "") -> list[Any]:
        """A list that newer opsets take as an input, and older ones as an attribute. Empty if it is left out."""
        return self.value(position).ravel().tolist() if self.has(position) else self.step.attribute(attribute, [])

    def numbers(self, position: int, attribute: str = "") -> list[Any]:
        if self.has(position) and self.fact(position).numbers is None:
            raise LookupError
        return self.sizes(position, attribute)

    def slices(self) -> dict[int, tuple[Size, Size, Size]]:
        """A Slice's start, end and step, by axis."""
        starts, ends = self.sizes(1, "starts"), self.sizes(2, "ends")
        axes, steps = self.numbers(3, "axes") or range(len(starts)), self.sizes(4) or [1] * len(starts)
        rank = len(self.shape(0))
        return {range(rank)[axis]: (a, b, c) for axis, a, b, c in zip(axes, starts, ends, steps, strict=True)}


def slice_range(size: int, start: Any, end: Any, step: Any) -> range:
    """The indexes that a Slice takes. Going backwards, ONNX clamps a start to 0, where Python would take nothing."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        end = -size - 1  # onnxruntime reads these as "to the end", in either direction.
    return range(size)[max(start, -size) : end : step]


def _slice(call: Call, shape: tuple[int, ...]) -> Array:
    data = call.value(0)
    for axis, bounds in call.slices().items():
        data = data.take(slice_range(data.shape[axis], *bounds), axis)
    return data


def _shape(call: Call, shape: tuple[int, ...]) -> Array:
    return np.array(call.shape(0)[call.step.attribute("start", 0) : call.step.attribute("end")], object)


def _cast(call: Call, shape: tuple[int, ...]) -> Array:
    if call.fact(0).dtype == TensorProto.BOOL or call.step.attribute("to") not in _SIZE_TYPES[:2]:
        raise LookupError
    return call.value(0)


def _reduce_product(call: Call, shape: tuple[int, ...]) -> Array:
    if call.fact(0).dtype != TensorProto.INT64 or math.prod(shape) != 1:
        raise LookupError
    return np.array(symbolic.product(call.sizes(0)), object).reshape(shape)


def _equal(left: Size, right: Size) -> bool | None:
    if subtract(left, right) == 0:
        return True
    return False if at_least(subtract(left, right), 1) or at_least(subtract(right, left), 1) else None


def _less(left: Size, right: Size) -> bool | None:
    return True if at_least(subtract(right, left), 1) else False if at_least(subtract(left, right), 0) else None


def _larger(left: Size, right: Size) -> Size:
    return left if at_least(subtract(left, right), 0) else right if at_least(subtract(right, left), 0) else None


def _smaller(left: Size, right: Size) -> Size:
    return subtract(symbolic.add(left, right), _larger(left, right))


def _choose(condition: Size, left: Size, right: Size) -> Size:
    return None if not isinstance(condition, int) else left if condition else right


Rule = Callable[[Call, tuple[int, ...]], Array]


def _elementwise(function: Callable[..., Size], is_variadic: bool = False) -> Rule:
    def rule(call: Call, shape: tuple[int, ...]) -> Array:
        values = [call.value(position) for position in range(len(call.operands))]
        if any(value.dtype.kind == "f" for value in values):
            raise LookupError
        on_arrays = np.frompyfunc(function, 2 if is_variadic else len(values), 1)
        values = [value.astype(object) for value in values]
        return np.asarray(reduce(on_arrays, values) if is_variadic else on_arrays(*values), object)

    return rule


def _reshaped(call: Call, shape: tuple[int, ...]) -> Array:
    return call.value(0).reshape(shape)


def _concat(call: Call, shape: tuple[int, ...]) -> Array:
    return np.concatenate([call.value(p) for p in range(len(call.operands))], call.step.attribute("axis", 1))


def _gather(call: Call, shape: tuple[int, ...]) -> Array:
    indexes = np.array(call.numbers(1), np.int64)
    return call.value(0).take(indexes, call.step.attribute("axis", 0)).reshape(shape)


_RULES: dict[str, Rule] = {
    "Shape": _shape,
    "Size": lambda call, shape: np.array(symbolic.product(call.shape(0)), object),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), _reshaped),
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Transpose": lambda call, shape: call.value(0).transpose(call.step.attribute("perm")),
    "Expand": lambda call, shape: np.broadcast_to(call.value(0), shape),
    "Tile": lambda call, shape: np.tile(call.value(0), call.numbers(1)),
    "Cast": _cast,
    "ReduceProd": _reduce_product,
    "Add": _elementwise(symbolic.add),
    "Sub": _elementwise(subtract),
    "Mul": _elementwise(symbolic.multiply),
    "Div": _elementwise(symbolic.divide),
    "Neg": _elementwise(lambda size: symbolic.multiply(size, -1)),
    "Max": _elementwise(_larger, is_variadic=True),
    "Min": _elementwise(_smaller, is_variadic=True),
    "Equal": _elementwise(_equal),
    "Less": _elementwise(_less),
    "Greater": _elementwise(lambda left, right: _less(right, left)),
    "LessOrEqual": _elementwise(lambda left, right: _less(left, symbolic.add(right, 1))),
    "GreaterOrEqual": _elementwise(lambda left, right: _less(right, symbolic.add(left, 1))),
    "Where": _elementwise(_choose),
}


def with_symbolic_values(step: Step, operands: Sequence[Fact | None], results: list[Fact]) -> list[Fact]:
    if (step.op not in _RULES and step.op != "Split") or not results or results[0].dtype not in VALUE_TYPES:
        return results
    if step.op not in ("Shape", "Size") and not any(fact and fact.value is not None for fact in operands):
        return results
    shapes = [shape for fact in results if (shape := fact.static_shape) is not None]
    # Before opset 7, `broadcast` meant something other than NumPy's rule.
    if len(shapes) < len(results) or sum(map(math.prod, shapes)) > MAX_VALUE_SIZE or step.attribute("broadcast"):
        return results
    call = Call(step, operands)
    try:
        if step.op == "Split":
            axis = step.attribute("axis", 0)
            values = np.split(call.value(0), np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int), axis)
        else:
            values = [_RULES[step.op](call, shapes[0])]
        return [_holding(fact, value) for fact, value in zip(results, values, strict=True)]
    except (LookupError, ArithmeticError, ValueError, TypeError):
        return results  # Unknown, or a fault that is onnxruntime's to report.


def _holding(fact: Fact, value: Array) -> Fact:
    if value.shape != fact.shape:
        return fact
    if value.dtype == object and not all(isinstance(item, int) for item in value.flat):
        is_useful = fact.dtype in _SIZE_TYPES and value.size <= _MAX_SYMBOLIC_SIZE
        return fact._replace(value=value) if is_useful else fact
    return fact._replace(value=value.astype(helper.tensor_dtype_to_np_dtype(fact.dtype)))
