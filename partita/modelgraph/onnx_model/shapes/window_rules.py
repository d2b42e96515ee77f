"""The lengths that convolutions and pools give, as onnxruntime computes them. ONNX's inference differs at the edges."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from partita.modelgraph.onnx_model.shapes.symbolic import Size, add, multiply, subtract
from partita.modelgraph.onnx_model.shapes.value_rules import InferenceContext

POOLS = ("MaxPool", "AveragePool", "LpPool")


class _Window(NamedTuple):
    """A kernel's window along one spatial axis."""

    length: Size
    """The operand's size along the axis."""
    kernel: int
    reach: int
    """The distance from the window's first element to its last, once dilated."""
    stride: int
    before: int
    after: int


def _windows(context: InferenceContext, kernel: Sequence[Size]) -> Iterator[_Window]:
    node, count = context.node, len(kernel)
    strides, dilations = node.attribute("strides", [1] * count), node.attribute("dilations", [1] * count)
    pads = node.attribute("pads", []) if node.attribute("auto_pad", "NOTSET") == "NOTSET" else []
    pads = pads or [0] * 2 * count
    for axis, (length, size) in enumerate(zip(context.shape(0)[2:], kernel, strict=True)):
        if not isinstance(size, int):
            raise LookupError
        yield _Window(length, size, (size - 1) * dilations[axis], strides[axis], pads[axis], pads[axis + count])


def _has_same_padding(context: InferenceContext) -> bool:
    return str(context.node.attribute("auto_pad", "")).startswith("SAME")


def convolved(context: InferenceContext, kernel_position: int) -> list[Size]:
    """Return a convolution's spatial sizes where they stay polynomials, which takes a stride of 1."""
    lengths = (
        None
        if w.stride != 1
        else w.length
        if _has_same_padding(context)
        else add(w.length, w.before + w.after - w.reach)
        for w in _windows(context, context.shape(kernel_position)[2:])
    )
    return [None, None, *lengths]


def transposed(context: InferenceContext) -> list[Size]:
    """Return a ConvTranspose's output shape."""
    node, kernel = context.node, context.shape(1)[2:]
    sizes = [context.shape(0)[0], multiply(context.shape(1)[1], node.attribute("group", 1))]
    if wanted := node.attribute("output_shape", []):
        return [*sizes, *wanted[-len(kernel) :]]
    for window, extra in zip(
        _windows(context, kernel), node.attribute("output_padding", [0] * len(kernel)), strict=True
    ):
        excess = window.reach + 1 + extra - window.stride
        cropped = max(excess, 0) if _has_same_padding(context) else window.before + window.after
        sizes.append(add(multiply(window.length, window.stride), excess - cropped))
    return sizes


def pooled(context: InferenceContext) -> list[Size]:
    """Return a pool's output shape."""
    windows = _windows(context, context.node.attribute("kernel_shape", []))
    return [*context.shape(0)[:2], *(_pooled(context, window) for window in windows)]


def _pooled(context: InferenceContext, window: _Window) -> Size:
    length, stride, padding = window.length, window.stride, window.before + window.after
    if not isinstance(length, int):
        return None if stride != 1 or _has_same_padding(context) else subtract(length, window.reach - padding)
    before = window.before
    if _has_same_padding(context):
        # It pads as if the window were not dilated.
        padding = (-(-length // stride) - 1) * stride + window.kernel - length
        before = int((padding + (context.node.attribute("auto_pad") == "SAME_LOWER")) / 2)
    room = length + padding - window.reach - 1
    if not context.node.attribute("ceil_mode"):
        return int(room / stride) + 1
    count = -(-room // stride) + 1
    # Schemas before opset 22 count a last window that starts in the padding.
    return count - ((count - 1) * stride >= length + before)
