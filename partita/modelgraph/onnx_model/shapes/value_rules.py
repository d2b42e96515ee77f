"""Follows shape arithmetic whose operands are only partly numbers: the rest are `Size` objects.

These rules only move elements about, and do exact arithmetic on sizes. Numbers alone are computed by onnxruntime.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes import symbolic
from partita.modelgraph.onnx_model.shapes.symbolic import Size, at_least, subtract
from partita.modelgraph.onnx_model.shapes.tensor_info import MAX_VALUE_SIZE, VALUE_TYPES, Array, TensorInfo

_SIZE_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_MAX_SYMBOLIC_SIZE = 64
"""The most elements of a symbolic value. Each is a Python object, and a shape has only a few."""


class InferenceContext:
    """A node and its operands, as a rule sees them. Asking for what isn't known raises LookupError."""

    def __init__(self, node: ir.Node, operands: Sequence[TensorInfo | None]) -> None:
        self.node = node
        self.operands = operands

    def info(self, position: int) -> TensorInfo:
        info = self.operands[position]
        if info is None:
            raise LookupError
        return info

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def shape(self, position: int) -> tuple[Size, ...]:
        shape = self.info(position).shape
        if shape is None:
            raise LookupError
        return shape

    def value(self, position: int) -> Array:
        """Return an operand's value. A few integers that are not known count as an array full of None."""
        info = self.info(position)
        if info.value is not None:
            return info.value
        shape = info.static_shape
        if shape is None or info.dtype not in _SIZE_TYPES or math.prod(shape) > _MAX_SYMBOLIC_SIZE:
            raise LookupError
        return np.full(shape, None, object)

    def sizes(self, position: int, attribute: str = "") -> list[Any]:
        """Return a list that is an input in newer opsets and an attribute in older ones. Empty if absent."""
        return self.value(position).ravel().tolist() if self.has(position) else self.node.attribute(attribute, [])

    def numbers(self, position: int, attribute: str = "") -> list[Any]:
        """Return the list that `sizes` gives, if all of its elements are numbers."""
        if self.has(position) and self.info(position).numbers is None:
            raise LookupError
        return self.sizes(position, attribute)

    def slices(self) -> dict[int, tuple[Size, Size, Size]]:
        """Return a Slice's start, end and step, by axis."""
        starts, ends = self.sizes(1, "starts"), self.sizes(2, "ends")
        axes, steps = self.numbers(3, "axes") or range(len(starts)), self.sizes(4) or [1] * len(starts)
        rank = len(self.shape(0))
        return {range(rank)[axis]: (a, b, c) for axis, a, b, c in zip(axes, starts, ends, steps, strict=True)}


def slice_range(size: int, start: Any, end: Any, step: Any) -> range:
    """Return the indexes that a Slice takes. Going backwards, ONNX clamps a start to 0, unlike Python."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        end = -size - 1  # onnxruntime reads these as "to the end", in either direction.
    return range(size)[max(start, -size) : end : step]


def _slice(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    data = context.value(0)
    for axis, bounds in context.slices().items():
        data = data.take(slice_range(data.shape[axis], *bounds), axis)
    return data


def _shape(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    return np.array(context.shape(0)[context.node.attribute("start", 0) : context.node.attribute("end")], object)


def _cast(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    if context.info(0).dtype == TensorProto.BOOL or context.node.attribute("to") not in _SIZE_TYPES[:2]:
        raise LookupError
    return context.value(0)


def _reduce_product(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    if context.info(0).dtype != TensorProto.INT64 or math.prod(shape) != 1:
        raise LookupError
    return np.array(symbolic.product(context.sizes(0)), object).reshape(shape)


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


Rule = Callable[[InferenceContext, tuple[int, ...]], Array]


def _elementwise(function: Callable[..., Size], is_variadic: bool = False) -> Rule:
    def rule(context: InferenceContext, shape: tuple[int, ...]) -> Array:
        values = [context.value(position) for position in range(len(context.operands))]
        if any(value.dtype.kind == "f" for value in values):
            raise LookupError
        on_arrays = np.frompyfunc(function, 2 if is_variadic else len(values), 1)
        values = [value.astype(object) for value in values]
        return np.asarray(reduce(on_arrays, values) if is_variadic else on_arrays(*values), object)

    return rule


def _reshaped(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    return context.value(0).reshape(shape)


def _concat(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    return np.concatenate([context.value(p) for p in range(len(context.operands))], context.node.attribute("axis", 1))


def _gather(context: InferenceContext, shape: tuple[int, ...]) -> Array:
    indexes = np.array(context.numbers(1), np.int64)
    return context.value(0).take(indexes, context.node.attribute("axis", 0)).reshape(shape)


_RULES: dict[str, Rule] = {
    "Shape": _shape,
    "Size": lambda context, shape: np.array(symbolic.product(context.shape(0)), object),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), _reshaped),
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Transpose": lambda context, shape: context.value(0).transpose(context.node.attribute("perm")),
    "Expand": lambda context, shape: np.broadcast_to(context.value(0), shape),
    "Tile": lambda context, shape: np.tile(context.value(0), context.numbers(1)),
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


def with_symbolic_values(
    node: ir.Node, operands: Sequence[TensorInfo | None], results: list[TensorInfo]
) -> list[TensorInfo]:
    """Return the results with their values, where a rule can work those out."""
    if (node.op not in _RULES and node.op != "Split") or not results or results[0].dtype not in VALUE_TYPES:
        return results
    if node.op not in ("Shape", "Size") and not any(info and info.value is not None for info in operands):
        return results
    shapes = [shape for info in results if (shape := info.static_shape) is not None]
    # Before opset 7, `broadcast` meant something other than NumPy's rule.
    if len(shapes) < len(results) or sum(map(math.prod, shapes)) > MAX_VALUE_SIZE or node.attribute("broadcast"):
        return results
    context = InferenceContext(node, operands)
    try:
        if node.op == "Split":
            axis = node.attribute("axis", 0)
            values = np.split(context.value(0), np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int), axis)
        else:
            values = [_RULES[node.op](context, shapes[0])]
        return [_with_value(info, value) for info, value in zip(results, values, strict=True)]
    except (LookupError, ArithmeticError, ValueError, TypeError):
        return results  # Unknown, or a fault that is onnxruntime's to report.


def _with_value(info: TensorInfo, value: Array) -> TensorInfo:
    if value.shape != info.shape:
        return info
    if value.dtype == object and not all(isinstance(item, int) for item in value.flat):
        is_useful = info.dtype in _SIZE_TYPES and value.size <= _MAX_SYMBOLIC_SIZE
        return info._replace(value=value) if is_useful else info
    return info._replace(value=value.astype(helper.tensor_dtype_to_np_dtype(info.dtype)))
