"""Forms in which a node's tensors have other ranks and sizes, but the same elements in the same order."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from partita.modelgraph.graph import Node
from partita.modelgraph.onnx_model.shapes.shape_rules import ELEMENTWISE
from partita.rewrites.forms.form import Shape, padded, product, shapes_of, with_shapes
from partita.rewrites.forms.layouts import USUAL_RANK, laid_out, layouts, position_in

_UNARY = frozenset(
    {"Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Clip", "Cast", "Not"}
    | {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "IsNaN", "IsInf"}
    | {"Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Selu", "Gelu", "Mish", "Swish", "Shrink", "Sigmoid"}
    | {"HardSigmoid", "HardSwish", "Softplus", "Softsign", "com.microsoft:Gelu", "com.microsoft:QuickGelu"}
)
_REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
)
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_PER_AXIS_SETTINGS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_shape": 1, "output_padding": 0}
"""A window's settings, each with its value for an added axis."""

SETTINGS: dict[str, dict[str, int]] = {
    **{op: {"axes": 1} for op in _REDUCTIONS},
    "Slice": {"starts": 1, "ends": 2, "axes": 3, "steps": 4},
    "Pad": {"pads": 1},
    "Tile": {"repeats": 1},
}
"""The settings that these forms read as attributes, each with its position in the opsets that make it an input."""


def in_other_ranks(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield the node with other shapes, the likeliest to be accepted first."""
    tensors = [tensor for tensor in (*node.operands, *node.results) if tensor]
    if node.op not in _FORMS or any(tensor.shape is None or 0 in tensor.shape for tensor in tensors):
        return
    seen = {(*shapes_of((*node.operands, *node.results)), node.attributes.get("keepdims"))}
    name = node.op.rpartition(":")[2].lower()
    for form in _FORMS[node.op](node):
        if (key := (*shapes_of((*form.operands, *form.results)), form.attributes.get("keepdims"))) not in seen:
            seen.add(key)
            rank = len(shapes_of(form.results)[0])
            yield f"{name}1d-by-{name}2d" if _FORMS[node.op] is _window else f"{name}-in-rank-{rank}", form


def _broadcast_kinds(shapes: Sequence[Shape]) -> list[Hashable | None]:
    """Tell the axes apart by which operands are broadcast along them."""
    kinds: list[Hashable | None] = []
    for sizes in zip(*shapes, strict=True):
        own = [size for size in sizes if size != 1]
        # An open size may turn out to be 1, and be broadcast.
        is_known = len(own) < 2 or all(isinstance(size, int) for size in own)
        kinds.append(tuple(size == 1 for size in sizes) if is_known else None)
    return kinds


def _elementwise(node: Node) -> Iterator[Node]:
    operands, [result] = (
        shapes_of(node.operands if node.op in ELEMENTWISE else node.operands[:1]),
        shapes_of(node.results),
    )
    # A scalar fits any layout.
    shapes = {at: padded(shape, len(result)) for at, shape in enumerate(operands) if shape or not result}
    for layout in layouts([result], _broadcast_kinds(list(shapes.values()))):
        yield with_shapes(node, {at: laid_out(each, layout) for at, each in shapes.items()}, [laid_out(result, layout)])


def _expand(node: Node) -> Iterator[Node]:
    [result] = shapes_of(node.results)
    data = padded(shapes_of(node.operands)[0], len(result))
    if all(isinstance(size, int) for size in (*data, *result)):
        for layout in layouts([result], _broadcast_kinds([data, result])):
            shape = laid_out(result, layout)
            yield with_shapes(node, {0: laid_out(data, layout)}, [shape], shape=shape)


def _around(
    node: Node, axes: Sequence[int], results: Sequence[Shape] = (), count: int = 1
) -> Iterator[tuple[Node, list[int], int]]:
    """Yield each form that keeps these axes of the first `count` operands, with their new positions and its rank.

    `results` has the results' shapes, if they must be given the operands' rank.
    """
    operands, results = shapes_of(node.operands[:count]), results or shapes_of(node.results)
    rank = len(operands[0])
    if not axes or not all(-rank <= axis < rank for axis in axes) or {len(each) for each in results} != {rank}:
        return
    kept = [axis % rank for axis in axes]
    for layout in layouts(operands, [None if axis in kept else "free" for axis in range(rank)]):
        shapes = {at: laid_out(shape, layout) for at, shape in enumerate(operands)}
        form = with_shapes(node, shapes, [laid_out(shape, layout) for shape in results])
        yield form, [position_in(layout, axis) for axis in kept], len(layout)


def _set(node: Node, **settings: Any) -> Node:
    return replace(node, attributes={**node.attributes, **settings})


def _numbers(node: Node, name: str) -> list[int]:
    value = node.attributes.get(name, ())
    return [each for each in (value if isinstance(value, tuple) else (value,)) if isinstance(each, int)]


def _along_one_axis(node: Node) -> Iterator[Node]:
    axes, rank = _numbers(node, "axis"), len(shapes_of(node.operands)[0])
    # These work on all the axes from theirs on.
    takes_the_rest = node.op == "LayerNormalization" or (node.op in _SOFTMAXES and (node.opset or 0) < 13)
    if takes_the_rest and axes not in ([-1], [rank - 1]):
        return
    if node.op == "LayerNormalization" and any(len(shape) > 1 for shape in shapes_of(node.operands[1:])):
        return
    for form, [axis], new_rank in _around(node, axes, count=len(node.operands) if node.op == "Concat" else 1):
        if axis == new_rank - 1 or not takes_the_rest:
            yield _set(form, axis=axis)


def _reduction(node: Node) -> Iterator[Node]:
    """Keep the reduced axes, whatever the node does. The Reshape after it drops them."""
    data, name = shapes_of(node.operands)[0], "axes" if node.op in _REDUCTIONS else "axis"
    axes = _numbers(node, name)
    result = tuple(1 if {axis, axis - len(data)} & set(axes) else size for axis, size in enumerate(data))
    for form, new_axes, _ in _around(node, axes, [result]):
        yield _set(form, keepdims=1, **{name: tuple(new_axes) if name == "axes" else new_axes[0]})


def _slice(node: Node) -> Iterator[Node]:
    has_axes = "axes" in node.attributes or any(node.operands[3:4])
    for form, axes, _ in _around(node, _numbers(node, "axes") if has_axes else range(len(_numbers(node, "starts")))):
        yield _set(form, axes=tuple(axes))


def _by_axis(node: Node) -> Iterator[Node]:
    """Forms of Pad and Tile, whose setting has rows of one number for each axis."""
    name, idle = ("pads", 0) if node.op == "Pad" else ("repeats", 1)
    values, rank = _numbers(node, name), len(shapes_of(node.operands)[0])
    if any(node.operands[3:]) or not rank:
        return
    rows = [values[start : start + rank] for start in range(0, len(values), rank)]
    axes = sorted({at % rank for at, value in enumerate(values) if value != idle})
    for form, new_axes, new_rank in _around(node, axes):
        old = dict(zip(new_axes, axes, strict=True))
        setting = tuple(row[old[axis]] if axis in old else idle for row in rows for axis in range(new_rank))
        yield _set(form, **{name: setting})


def _gather(node: Node) -> Iterator[Node]:
    """With a vector of indices, the result has the rank of the data."""
    (data, indices), axes = shapes_of(node.operands), _numbers(node, "axis")
    count = product(indices)
    result = tuple(count if {axis, axis - len(data)} & set(axes) else size for axis, size in enumerate(data))
    flat = with_shapes(node, {1: (count,)}, [result])
    yield flat
    for form, [axis], _ in _around(flat, axes):
        yield _set(form, axis=axis)


def _transpose(node: Node) -> Iterator[Node]:
    """Merge the axes that are neighbours both before and after."""
    data = shapes_of(node.operands)[0]
    order = [axis for axis in _numbers(node, "perm") or reversed(range(len(data))) if data[axis] != 1]
    # Two neighbours move together if they move equally far.
    moves = {axis: at - sorted(order).index(axis) for at, axis in enumerate(order)}
    for layout in layouts([data], [moves.get(axis, 0) for axis in range(len(data))]):
        moved = [at for at, axis in enumerate(layout) if axis.sources]
        targets = iter(sorted(moved, key=lambda at: order.index(layout[at].sources[0])))
        perm = tuple(next(targets) if axis.sources else at for at, axis in enumerate(layout))
        if shape := laid_out(data, layout):
            yield with_shapes(node, {0: shape}, [tuple(shape[at] for at in perm)], perm=perm)


def _matmul(node: Node) -> Iterator[Node]:
    left, right = shapes_of(node.operands)
    left, right = padded(left, 2), right if len(right) > 1 else (*right, 1)
    if product(right[:-2]) == 1:
        # Every row meets the same matrix, so the batch is only more rows.
        rows = product(left[:-1])
        for rank in range(2, USUAL_RANK + 1):
            shapes = {0: padded((rows, left[-1]), rank), 1: padded(right[-2:], rank)}
            yield with_shapes(node, shapes, [padded((rows, right[-1]), rank)])
    rank = max(len(left), len(right))
    batches = [padded(shape, rank)[:-2] for shape in (left, right)]
    whole = shapes_of(node.results)[0][: rank - 2]
    for layout in sorted(layouts([whole], _broadcast_kinds(batches)), key=lambda each: abs(len(each) + 2 - USUAL_RANK)):
        shapes = {0: laid_out(batches[0], layout) + left[-2:], 1: laid_out(batches[1], layout) + right[-2:]}
        yield with_shapes(node, shapes, [(*laid_out(whole, layout), left[-2], right[-1])])


def _window(node: Node) -> Iterator[Node]:
    """Give a one-dimensional convolution or pool a second axis of size 1, after its own or before it."""
    operands = shapes_of(node.operands[:2])
    if any(len(shape) != 3 for shape in operands):
        return
    for at in (1, 0):

        def added(values: Sequence[Any], value: int, at: int = at) -> tuple[Any, ...]:
            return (*values[:at], value, *values[at:])

        settings = {
            name: added(values, value) for name, value in _PER_AXIS_SETTINGS.items() if (values := _numbers(node, name))
        }
        if pads := _numbers(node, "pads"):
            settings["pads"] = added(pads[:1], 0) + added(pads[1:], 0)
        shapes = [shape[:2] + added(shape[2:], 1) for shape in (*operands, *shapes_of(node.results))]
        yield with_shapes(node, dict(enumerate(shapes[: len(operands)])), shapes[len(operands) :], **settings)


def _by_channel(node: Node) -> Iterator[Node]:
    """Forms of an operator that treats all the axes after the channels alike."""
    data, results = shapes_of(node.operands)[0], shapes_of(node.results)
    if len(data) > 1 and len(results) == 1 and node.attributes.get("spatial", 1):
        for ones in ((1,), ()):
            image, result = ((*shape[:2], product(shape[2:]), *ones) for shape in (data, results[0]))
            yield with_shapes(node, {0: image}, [result])


_FORMS: dict[str, Callable[[Node], Iterator[Node]]] = {
    **dict.fromkeys((*_UNARY, *ELEMENTWISE), _elementwise),
    **dict.fromkeys((*_SOFTMAXES, "Concat", "Split", "TopK", "LayerNormalization", "LpNormalization"), _along_one_axis),
    **dict.fromkeys((*_REDUCTIONS, "ArgMax", "ArgMin"), _reduction),
    **dict.fromkeys(("Pad", "Tile"), _by_axis),
    **dict.fromkeys(("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"), _window),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "LRN"), _by_channel),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), _by_channel),
    "Expand": _expand,
    "Gather": _gather,
    "MatMul": _matmul,
    "Slice": _slice,
    "Transpose": _transpose,
}
