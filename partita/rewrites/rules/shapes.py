"""Rules for operators that only move, rename or pass on data."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from partita.modelgraph.graph import Dimension, Node, Tensor
from partita.rewrites.rule import built_in, has_constant
from partita.rewrites.rule_types import NotCoveredError, Value
from partita.rewrites.site import Site

TO_THE_END = 2**31 - 1


def _target(shape: Sequence[Dimension], copied: int) -> list[int] | None:
    """Return Reshape's input for `shape`, whose first `copied` sizes are the operand's own. None if none fits."""
    sizes = [size if isinstance(size, int) else 0 if axis < copied else -1 for axis, size in enumerate(shape)]
    return None if sizes.count(-1) > 1 or 0 in shape[copied:] else sizes


def reshaped_like(s: Site, value: Value, like: Tensor) -> Value:
    """Reshape `value` to the shape of `like`. The two must have the same first size."""
    sizes = _target(s.shape(like), 1)
    return s.op("Reshape", value, s.op("Shape", like)) if sizes is None else s.op("Reshape", value, shape=sizes)


def _flatten(s: Site) -> Value:
    shape, axis = s.shape(s.x), s.attributes["axis"]
    halves = (shape[:axis], shape[axis:])
    sizes = [int(np.prod(half)) if all(isinstance(size, int) for size in half) else None for half in halves]  # type: ignore[arg-type]
    # Copying the first size won't do: beside a 0, Reshape can't work out a -1.
    target = _target(sizes, 0)
    s.require(target, "neither size of its result is fixed")
    return s.op("Reshape", s.x, shape=target)


def _unit_axes(s: Site, longer: Sequence[Dimension]) -> list[int]:
    """Return the axes that a Squeeze drops or an Unsqueeze adds. `longer` is the shape that has them."""
    axes = s.setting("axes", 1)
    # onnxruntime takes an empty list of a Squeeze's axes for none, so each size of 1 goes.
    if axes is None or (not np.size(axes) and longer == s.shape(s.x)):
        s.require(all(isinstance(size, int) for size in longer), "its axes depend on sizes that are not fixed")
        return [axis for axis, size in enumerate(longer) if size == 1]
    return sorted({int(axis) % len(longer) for axis in np.ravel(axes)})


def _by_reshape(s: Site, longer: Tensor | None) -> Value:
    shape, axes = s.shape(s.results[0]), _unit_axes(s, s.shape(longer))
    sizes = _target(shape, min(axes, default=len(shape)))
    # Beside a size that is copied, and may be 0, -1 is ambiguous.
    s.require(sizes is not None and not {0, -1} <= set(sizes), "too many of its sizes are not fixed")
    return s.op("Reshape", s.x, shape=sizes)


def _squeeze_by_transpose(s: Site) -> Value:
    """Move the axes to the end, where Reshape can drop them whatever the other sizes are."""
    shape = s.shape(s.x)
    axes = _unit_axes(s, shape)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return s.op("Reshape", s.op("Transpose", s.x, perm=kept + axes), shape=[0] * len(kept))


def _unsqueeze_by_transpose(s: Site) -> Value:
    shape = s.shape(s.results[0])
    axes = _unit_axes(s, shape)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    longer = s.op("Reshape", s.x, shape=[0] * len(kept) + [1] * len(axes))
    return s.op("Transpose", longer, perm=np.argsort(kept + axes).tolist())


def _split(s: Site) -> list[Value | None]:
    axis, count = s.attributes["axis"], len(s.results)
    sizes = s.setting("split", 1)
    if not sizes:
        length = s.shape(s.x)[axis]
        if not isinstance(length, int):
            raise NotCoveredError("the length that it splits is not fixed")
        sizes = [-(-length // count)] * count
    axis = axis % len(s.x.shape) if s.x.shape else axis
    bounds = pairwise(accumulate(sizes, initial=0))
    return [
        s.op("Slice", s.x, starts=[start], ends=[end], axes=[axis]) if result else None
        for (start, end), result in zip(bounds, s.results, strict=True)
    ]


def _takes_one_index(node: Node) -> bool:
    return has_constant(1)(node) and any(tensor and tensor.shape in ((), (1,)) for tensor in node.operands[1:2])


def _gather(s: Site) -> Value:
    index, axis = int(np.ravel(s.setting("indices", 1))[0]), s.attributes["axis"] % len(s.shape(s.x))
    row = s.op("Slice", s.x, starts=[index], ends=[index + 1 or TO_THE_END], axes=[axis])
    return row if s.input(1).shape else s.op("Squeeze", row, axes=[axis])


def _dropout(s: Site) -> list[Value]:
    is_training = s.setting("training_mode", 2) or not s.attributes.get("is_test", 1)
    s.require(not np.any(is_training), "it is in training mode")
    mask = s.results[1] if len(s.results) > 1 else None
    # Before opset 12, the mask outside training is not defined.
    is_known = mask is not None and s.x.is_static and s.opset >= 12
    return [s.x, np.ones(s.x.assumed_shape or (), bool)] if is_known else [s.x]


def _keeps_type(node: Node) -> bool:
    types = {tensor and tensor.dtype for tensor in (*node.operands[:1], *node.results)}
    return len(types) == 1 and None not in types


def _keeps_shape(node: Node) -> bool:
    shapes = [tensor.shape if tensor else None for tensor in (*node.operands[:1], *node.results)]
    if len(shapes) != 2 or shapes[0] != shapes[1] or shapes[0] is None or None in shapes[0]:
        return False
    # Two sizes of one name may differ, unless constant settings can only have passed the operand's own on.
    open_sizes = sum(isinstance(size, str) for size in shapes[0])
    is_forced = open_sizes == 0 or (open_sizes == 1 and node.op == "Reshape" and 0 not in shapes[0])
    return is_forced or all(tensor.constant for tensor in node.operands[1:] if tensor)


def _whole_slice(s: Site) -> Value:
    s.require(all(step > 0 for step in s.setting("steps", 4) or ()), "it reverses an axis")
    return s.x


def _is_empty(tensor: Tensor | None) -> bool:
    return tensor is not None and 0 in (tensor.shape or ())


def _has_some_empty_operands(node: Node) -> bool:
    return 0 < sum(map(_is_empty, node.operands)) < len(node.operands)


def _concat_without_empty(s: Site) -> Value:
    """A decoder's first step appends to an empty past, and NPUs take no empty tensor."""
    first, *others = (tensor for tensor in s.inputs if tensor and not _is_empty(tensor))
    return s.op("Concat", first, *others, axis=s.attributes["axis"]) if others else first


def _keeps_order(node: Node) -> bool:
    order = node.attributes.get("perm")
    return isinstance(order, tuple) and order == tuple(range(len(order)))


# For each operator, a test of whether a node of it changes nothing.
_IDLE: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(("Cast", "CastLike"), _keeps_type),
    **dict.fromkeys(("Reshape", "Flatten", "Expand", "Tile"), _keeps_shape),
    "Transpose": _keeps_order,
    **dict.fromkeys(("Concat", "Max", "Min"), lambda node: len(node.operands) == 1),
}

RULES = (
    *(built_in(f"drop-idle-{op.lower()}", op, "", lambda s: s.x, is_idle) for op, is_idle in _IDLE.items()),
    built_in("drop-idle-slice", "Slice", "", _whole_slice, _keeps_shape),
    built_in("drop-empty-concat-inputs", "Concat", "", _concat_without_empty, _has_some_empty_operands),
    built_in("drop-identity", "Identity", "", lambda s: s.x),
    built_in("drop-dropout", "Dropout", "", _dropout),
    built_in("flatten-by-reshape", "Flatten", "Reshape", _flatten),
    built_in("squeeze-by-reshape", "Squeeze", "Reshape", lambda s: _by_reshape(s, s.x)),
    built_in("squeeze-by-transpose", "Squeeze", "Transpose Reshape", _squeeze_by_transpose),
    built_in("unsqueeze-by-reshape", "Unsqueeze", "Reshape", lambda s: _by_reshape(s, s.results[0])),
    built_in("unsqueeze-by-transpose", "Unsqueeze", "Reshape Transpose", _unsqueeze_by_transpose),
    built_in("split-by-slice", "Split", "Slice", _split),
    built_in("gather-by-slice", "Gather", "Slice Squeeze", _gather, _takes_one_index),
)
