"""The lengths that convolutions and pools give, as onnxruntime computes them. ONNX's inference differs at the edges."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from partita.modelgraph.onnx_model.shapes.symbolic import Size, add, multiply, subtract
from partita.modelgraph.onnx_model.shapes.value_rules import Call

POOLS = ("MaxPool", "AveragePool", "LpPool")


class _Window(NamedTuple):
    length: Size
    """The operand's, along this axis."""
    kernel: int
    reach: int
    """From its first element to its last, once dilated."""
    stride: int
    before: int
    after: int


def _windows(call: Call, kernel: Sequence[Size]) -> Iterator[_Window]:
    step, count = call.step, len(kernel)
    strides, dilations = step.attribute("strides", [1] * count), step.attribute("dilations", [1] * count)
    pads = step.attribute("pads", []) if step.attribute("auto_pad", "NOTSET") == "NOTSET" else []
    pads = pads or [0] * 2 * count
    for axis, (length, size) in enumerate(zip(call.shape(0)[2:], kernel, strict=True)):
        if not isinstance(size, int):
            raise LookupError
        yield _Window(length, size, (size - 1) * dilations[axis], strides[axis], pads[axis], pads[axis + count])


def _pads_itself(call: Call) -> bool:
    return str(call.step.attribute("auto_pad", "")).startswith("SAME")


def convolved(call: Call, kernel_position: int) -> list[Size]:
    """Lengths that stay whole polynomials, which takes a stride of 1."""
    lengths = (
        None if w.stride != 1 else w.length if _pads_itself(call) else add(w.length, w.before + w.after - w.reach)
        for w in _windows(call, call.shape(kernel_position)[2:])
    )
    return [None, None, *lengths]


def transposed(call: Call) -> list[Size]:
    step, kernel = call.step, call.shape(1)[2:]
    sizes = [call.shape(0)[0], multiply(call.shape(1)[1], step.attribute("group", 1))]
    if wanted := step.attribute("output_shape", []):
        return [*sizes, *wanted[-len(kernel) :]]
    for window, extra in zip(_windows(call, kernel), step.attribute("output_padding", [0] * len(kernel)), strict=True):
        excess = window.reach + 1 + extra - window.stride
        cropped = max(excess, 0) if _pads_itself(call) else window.before + window.after
        sizes.append(add(multiply(window.length, window.stride), excess - cropped))
    return sizes


def pooled(call: Call) -> list[Size]:
    windows = _windows(call, call.step.attribute("kernel_shape", []))
    return [*call.shape(0)[:2], *(_pooled(call, window) for window in windows)]


def _pooled(call: Call, window: _Window) -> Size:
    length, stride, padding = window.length, window.stride, window.before + window.after
    if not isinstance(length, int):
        return None if stride != 1 or _pads_itself(call) else subtract(length, window.reach - padding)
    before = window.before
    if _pads_itself(call):
        # It pads as if the window were not dilated.
        padding = (-(-length // stride) - 1) * stride + window.kernel - length
        before = int((padding + (call.step.attribute("auto_pad") == "SAME_LOWER")) / 2)
    room = length + padding - window.reach - 1
    if not call.step.attribute("ceil_mode"):
        return int(room / stride) + 1
    count = -(-room // stride) + 1
    # Schemas before opset 22 count a last window that starts in the padding.
    return count - ((count - 1) * stride >= length + before)
