"""Rules for result shapes as onnxruntime computes them, from sizes and values that may be symbolic.

A rule returns None for a size that it can't tell, and raises LookupError if it can tell nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import zip_longest

import numpy as np

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.einsum import result_sizes
from partita.modelgraph.onnx_model.shapes.symbolic import (
    Size,
    Symbolic,
    add,
    at_least,
    capped,
    divide,
    is_capped,
    multiply,
    product,
    same_named_size,
    subtract,
)
from partita.modelgraph.onnx_model.shapes.tensor_info import Shape, TensorInfo
from partita.modelgraph.onnx_model.shapes.value_rules import InferenceContext, slice_range
from partita.modelgraph.onnx_model.shapes.window_rules import POOLS, convolved, pooled, transposed

_ENDLESS = 2**31 - 1
"""An index at least this far from 0 means "to the end", as exporters write it."""
ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "PRelu", "Max", "Min", "Mean", "Sum", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)


class _MismatchError(Exception):
    """The node's operands don't fit it."""


def _reshape(context: InferenceContext) -> list[Size]:
    source, wanted = context.info(0).shape, context.sizes(1, "shape")
    sizes: list[Size] = []
    for axis, size in enumerate(wanted):
        if size == 0 and not context.node.attribute("allowzero"):
            sizes.append(None if source is None else source[axis])
        elif at_least(size, 1) or context.node.attribute("allowzero"):
            sizes.append(size if at_least(size, 0) else None)
        else:
            sizes.append(_unless_zero(size, source, axis))
    if source is None:
        return sizes
    total = product(source)
    if sizes.count(None) == 1:
        known = product(size for size in sizes if size is not None)
        sizes[sizes.index(None)] = divide(total, known)
        fits = None not in sizes or not (isinstance(total, int) and isinstance(known, int) and known)
    else:
        fits = not (isinstance(total, int) and isinstance(product(sizes), int)) or total == product(sizes)
    if not fits:
        raise _MismatchError(f"{total} elements can't take the shape {wanted}")
    return sizes


def _unless_zero(size: Size, source: Shape | None, axis: int) -> Size:
    """Return the size that a Reshape gives for a computed `size`, which may be 0 and then copies the operand's."""
    if source is None or not at_least(size, 0):
        return None
    return (
        size if axis >= len(source) or divide(source[axis], size) is not None else same_named_size(size, source[axis])
    )


def _broadcast(left: Size, right: Size) -> Size:
    if left == 1 or right == 1:
        return right if left == 1 else left
    if isinstance(left, int) or isinstance(right, int):
        return left if isinstance(left, int) else right
    if left is None or right is None:
        return None
    # Position tables are sliced to min(length, limit). Past the limit, that no longer broadcasts with the length.
    if left == right or is_capped(right, left):
        return left
    return right if is_capped(left, right) else same_named_size(left, right)


def _broadcast_shapes(*shapes: Sequence[Size]) -> list[Size]:
    return [reduce(_broadcast, sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]


def _elementwise(context: InferenceContext) -> list[Size]:
    if context.node.attribute("broadcast"):
        return list(context.shape(0))  # Before opset 7, only the second operand was stretched.
    return _broadcast_shapes(*map(context.shape, range(len(context.operands))))


def _matrix_product(context: InferenceContext, other: int = 1) -> list[Size]:
    left, right = context.shape(0), context.shape(other)
    return [*_broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


def _einsum(context: InferenceContext) -> list[Size]:
    """Infer an Einsum. onnxruntime broadcasts a letter's sizes, where ONNX's inference takes the first."""
    shapes = map(context.shape, range(len(context.node.inputs)))
    letters = result_sizes(context.node.attribute("equation", ""), shapes)
    return [size for sizes in letters for size in _broadcast_shapes(*sizes)]


def _range(context: InferenceContext) -> list[Size]:
    (start,), (limit,), (step,) = context.sizes(0), context.sizes(1), context.numbers(2)
    if isinstance(step, float):
        raise LookupError
    if isinstance(start, int) and isinstance(limit, int):
        return [len(range(start, limit, step))]
    length = divide(subtract(limit, start), step)
    return [length if at_least(length, 0) else None]


def _sliced(size: Size, start: Size, end: Size, step: Size) -> Size:
    """Return the length of one axis after a Slice."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        return len(slice_range(size, start, end, step))
    if step == -1 and start == -1 and isinstance(end, int) and end <= -_ENDLESS:
        return size
    if step != 1:
        return None
    if (
        start == 0
        and isinstance(size, int)
        and size > 1
        and isinstance(end, Symbolic)
        and end.is_plain
        and end.is_named
    ):
        return capped(end, size)
    first, last = _clamped(start, size), _clamped(end, size)
    return subtract(last, first) if at_least(subtract(last, first), 0) else None


def _clamped(index: Size, size: Size) -> Size:
    """Return where an index falls between 0 and `size`, if that is sure."""
    if at_least(multiply(index, -1), 1):
        index = 0 if at_least(multiply(index, -1), _ENDLESS) else add(index, size)
    if at_least(index, _ENDLESS) or at_least(subtract(index, size), 0):
        return size
    return index if at_least(index, 0) and at_least(subtract(size, index), 0) else None


def _slice(context: InferenceContext) -> list[Size]:
    slices = context.slices()
    return [_sliced(size, *slices[axis]) if axis in slices else size for axis, size in enumerate(context.shape(0))]


def _concat(context: InferenceContext) -> list[Size]:
    """Infer a Concat. onnxruntime ignores the other sizes of an empty operand, like a cache before the first token."""
    shapes = [info.shape for info in context.operands if info and info.shape is not None]
    filled = [shape for shape in shapes if all(at_least(size, 1) for size in shape)]
    if filled:
        sizes = list(filled[0])
    elif len(shapes) == len(context.operands):
        sizes = [
            reduce(lambda a, b: a if a == b else same_named_size(a, b), column) for column in zip(*shapes, strict=True)
        ]
    else:
        sizes = [None] * len(shapes[0])
    axis = context.node.attribute("axis", 1)
    length: Size = 0 if len(shapes) == len(context.operands) else None
    for shape in shapes:
        length = add(length, shape[axis])
    sizes[axis] = length
    return sizes


def _pad(context: InferenceContext) -> list[Size]:
    sizes, pads = list(context.shape(0)), context.sizes(1, "pads")
    axes = context.numbers(3) or range(len(sizes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        sizes[axis] = add(sizes[axis], add(before, after))
    return sizes


def _resize(context: InferenceContext) -> list[Size]:
    sizes = list(context.shape(0))
    axes = context.node.attribute("axes") or range(len(sizes))
    if context.has(3) and context.sizes(3):
        if context.node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise LookupError
        for axis, size in zip(axes, context.sizes(3), strict=True):
            sizes[axis] = size
        return sizes
    for axis, scale in zip(axes, context.numbers(2 if context.has(2) else 1, "scales"), strict=True):
        size = sizes[axis]
        if isinstance(size, int):
            # onnxruntime multiplies in float32, which can round up to a whole number.
            sizes[axis] = int(np.float32(size) * np.float32(scale))
        else:
            sizes[axis] = multiply(size, int(scale)) if scale == int(scale) else None
    return sizes


def _flatten(context: InferenceContext) -> list[Size]:
    shape, axis = context.shape(0), context.node.attribute("axis", 1)
    return [product(shape[:axis]), product(shape[axis:])]


def _squeeze(context: InferenceContext) -> list[Size]:
    shape = context.shape(0)
    axes = () if squeezes_every_one(context.node, context.operands) else context.numbers(1, "axes")
    dropped = {range(len(shape))[axis] for axis in axes}
    return [size for axis, size in enumerate(shape) if (axis not in dropped if axes else size != 1)]


def _unsqueeze(context: InferenceContext) -> list[Size]:
    sizes, axes = list(context.shape(0)), context.numbers(1, "axes")
    for axis in sorted(range(len(sizes) + len(axes))[axis] for axis in axes):
        sizes.insert(axis, 1)
    return sizes


def _same_rank(context: InferenceContext) -> list[Size]:
    return [None] * len(context.shape(0))


def _rank_changed_by(sign: int) -> Callable[[InferenceContext], list[Size]]:
    return lambda context: [None] * (len(context.shape(0)) + sign * len(context.value(1).ravel()))


_RULES: dict[str, Callable[[InferenceContext], Sequence[Size]]] = {
    "Reshape": _reshape,
    "Expand": lambda context: _broadcast_shapes(context.shape(0), context.sizes(1)),
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matrix_product),
    "QLinearMatMul": lambda context: _matrix_product(context, 3),
    "Einsum": _einsum,
    "ConstantOfShape": lambda context: context.sizes(0),
    "Range": _range,
    "Slice": _slice,
    "Concat": _concat,
    "com.microsoft:QLinearConcat": lambda context: _concat(InferenceContext(context.node, context.operands[2::3])),
    "Pad": _pad,
    "Tile": lambda context: [multiply(*pair) for pair in zip(context.shape(0), context.sizes(1), strict=True)],
    "Resize": _resize,
    "Upsample": _resize,
    **dict.fromkeys(("Conv", "ConvInteger"), lambda context: convolved(context, 1)),
    "QLinearConv": lambda context: convolved(context, 3),
    "ConvTranspose": transposed,
    **dict.fromkeys(POOLS, pooled),
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "NonZero": lambda context: [len(context.shape(0)) or 1, None],
    "GroupNormalization": lambda context: context.shape(0),
}
# Where nothing else gives a rank: these hold whatever the values of the operands are.
_RANK_RULES: dict[str, Callable[[InferenceContext], Sequence[Size]]] = {
    **dict.fromkeys(("Slice", "Pad", "Tile", "Resize", "Upsample", "Split", "TopK", "CenterCropPad"), _same_rank),
    "Unsqueeze": _rank_changed_by(1),
    "Squeeze": _rank_changed_by(-1),
    **dict.fromkeys(("Conv", "ConvTranspose"), lambda context: [None] * len(context.shape(1))),
    **dict.fromkeys(("Gemm", "Flatten", "NonZero"), lambda context: [None, None]),
    **dict.fromkeys(("Range", "Shape"), lambda context: [None]),
}
RULED = frozenset(_RULES)


def refine_shapes(
    node: ir.Node, operands: Sequence[TensorInfo | None], results: list[TensorInfo]
) -> tuple[list[TensorInfo], str | None]:
    """Return the results with the sizes that our rules add, and what is wrong with the node, if anything."""
    if not results or (node.op not in RULED and results[0].shape is not None):
        return results, None
    context = InferenceContext(node, operands)
    if squeezes_every_one(node, operands) and context.info(0).static_shape is None:
        return [TensorInfo(results[0].dtype)], None
    # onnxruntime broadcasts the data to the slope too, so ONNX's claim of the data's rank may be false.
    if node.op == "PRelu" and any(info and info.shape is None for info in operands):
        return [TensorInfo(results[0].dtype)], None
    try:
        sizes = _apply(_RULES, context)
    except _MismatchError as error:
        return [TensorInfo(info.dtype) for info in results], str(error)
    shape = results[0].shape
    if sizes is not None:
        pairs = zip_longest(sizes, shape if shape and len(shape) == len(sizes) else ())
        merged = tuple(b if a is None or (isinstance(b, int) and not isinstance(a, int)) else a for a, b in pairs)
        return [TensorInfo(info.dtype, merged) for info in results], None
    if shape is None and (sizes := _apply(_RANK_RULES, context)) is not None:
        return [TensorInfo(info.dtype, tuple(sizes)) for info in results], None
    return results, None


def squeezes_every_one(node: ir.Node, operands: Sequence[TensorInfo | None]) -> bool:
    """Whether the node is a Squeeze of all axes of size 1.

    onnxruntime reads an empty list of axes as none given, where ONNX's inference squeezes nothing.
    """
    if node.op != "Squeeze" or not operands or not operands[0]:
        return False
    axes = operands[1] if len(operands) > 1 else None
    return axes.shape == (0,) if axes else not node.attribute("axes")


def _apply(
    rules: Mapping[str, Callable[[InferenceContext], Sequence[Size]]], context: InferenceContext
) -> Sequence[Size] | None:
    try:
        return rules[context.node.op](context) if context.node.op in rules else None
    except (LookupError, ArithmeticError, ValueError, TypeError):
        return None  # An operand is not known well enough.
