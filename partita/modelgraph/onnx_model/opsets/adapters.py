"""Conversions across one version of an operator, where ONNX's converter has none or changes the result.

The tables are keyed by the operator and the version that changed it. Going down, attributes that the older version
lacks have been dropped already if they had their default, and are refused afterwards if they remain.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from partita.modelgraph.onnx_model.dtypes import FLOATS, NAMES
from partita.modelgraph.onnx_model.opsets.draft_node import DraftNode, ObstacleError, require
from partita.modelgraph.onnx_model.shapes.symbolic import at_least

Adapter = Callable[[DraftNode], None]

ADAPTERS_COMPLETE_UP_TO = 23
"""From opset 7 to this one, each version that changes an operator's meaning but not its signature has an adapter."""
OLDEST_OPSET = 7

_REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def _refused(reason: str) -> Adapter:
    return lambda draft: require(False, reason)


def _without(attribute: str, *values: object) -> Adapter:
    """Make an adapter that refuses these values of an attribute."""
    return lambda draft: require(draft.get(attribute) not in values, f"it has no {attribute} {draft.get(attribute)}")


def _to_attribute(name: str) -> Adapter:
    """Make an adapter that turns the second input into an attribute."""

    def adapt(draft: DraftNode) -> None:
        if values := draft.take(1):
            draft.set(name, values)
            draft.pop("noop_with_empty_axes")

    return adapt


def _to_input(name: str) -> Adapter:
    """Make an adapter that turns an attribute into the second input."""

    def adapt(draft: DraftNode) -> None:
        if values := draft.pop(name):
            draft.put(1, values)

    return adapt


def _positive_axes(draft: DraftNode) -> None:
    if (axis := draft.get("axis", 0)) < 0:
        draft.set("axis", axis + len(draft.shape()))
    axes = draft.get("axes", [])
    if min(axes, default=0) < 0:
        rank = len(draft.shape()) + len(axes) * (draft.node.op_type == "Unsqueeze")
        draft.set("axes", [axis % rank for axis in axes])


def _gather_down(draft: DraftNode) -> None:
    _positive_axes(draft)
    indexes = draft.info(1).numbers
    if indexes is not None and (indexes < 0).any():
        size = draft.shape()[draft.get("axis", 0)]
        if not isinstance(size, int):
            raise ObstacleError("it has no negative indices")
        draft.put(1, indexes % size, draft.info(1).dtype)


def _no_negative_indices(draft: DraftNode) -> None:
    indices = draft.info(0).numbers
    require(indices is not None and (indices >= 0).all(), "opset 11 changed what a negative index means")


def _softmax(default_axis: int) -> Adapter:
    """Keep a Softmax's meaning. Before opset 13 it covered all axes from `axis` on, and since then only that one."""

    def adapt(draft: DraftNode) -> None:
        axis = draft.get("axis", default_axis)
        is_last = axis == -1 or all(size == 1 for size in draft.shape()[axis:][1:])
        require(is_last, "it works along one axis from opset 13 on, and along several before")
        draft.set("axis", axis)

    return adapt


def _split_down(draft: DraftNode) -> None:
    count = draft.pop("num_outputs")
    if count is None:
        return
    size = draft.shape()[draft.get("axis", 0)]
    if not isinstance(size, int):
        raise ObstacleError("the length that it splits would have to be fixed")
    if size % count:
        part = -(-size // count)
        draft.put(1, [*[part] * (count - 1), size - part * (count - 1)])


def _split_up(draft: DraftNode) -> None:
    if not draft.has(1):
        draft.set("num_outputs", len(draft.node.output))


def _reshape_down(draft: DraftNode) -> None:
    if draft.pop("allowzero"):
        wanted, source = draft.info(1).value, dict(enumerate(draft.info(0).shape or ()))
        sizes = [None] if wanted is None else wanted.ravel().tolist()
        # Without allowzero, a zero copies the operand's size. That is harmless where it is the size asked for.
        is_safe = (size == -1 or at_least(size, 1) or size == source.get(axis, -1) for axis, size in enumerate(sizes))
        require(all(is_safe), "it has no allowzero, and a size may be 0")


def _pad_axes_down(draft: DraftNode) -> None:
    if axes := draft.take(3):
        pads = np.zeros((2, len(draft.shape())), np.int64)
        pads[:, axes] = np.reshape(draft.take(1), (2, -1))
        draft.put(1, pads.ravel())


def _pad_down(draft: DraftNode) -> None:
    if value := draft.take(2):
        draft.set("value", _single_precision(value[0]))
    draft.set("pads", draft.take(1))


def _pad_up(draft: DraftNode) -> None:
    draft.put(1, draft.pop("pads"))
    if value := draft.pop("value"):
        draft.put(2, value, draft.info(0).dtype)


def _single_precision(value: float) -> float:
    with np.errstate(over="ignore"):
        require(float(np.float32(value)) == value, f"an attribute can't hold {value}")
    return float(value)


def _clip_down(draft: DraftNode) -> None:
    largest = float(np.finfo(np.float32).max)
    (high,), (low,) = draft.take(2) or [largest], draft.take(1) or [-largest]
    draft.set("max", _single_precision(high))
    draft.set("min", _single_precision(min(low, high)))


def _clip_up(draft: DraftNode) -> None:
    for position, name in ((1, "min"), (2, "max")):
        if (value := draft.pop(name)) is not None:
            with np.errstate(over="ignore"):
                draft.put(position, value, draft.info(0).dtype)


def _slice_axes_down(draft: DraftNode) -> None:
    if draft.has(3):
        dtype, axes = draft.info(3).dtype, draft.take(3)
        draft.put(3, [axis + len(draft.shape()) if axis < 0 else axis for axis in axes], dtype)


def _slice_down(draft: DraftNode) -> None:
    require(set(draft.take(4)) <= {1}, "it has no steps")
    for position, name in ((3, "axes"), (2, "ends"), (1, "starts")):
        if values := draft.take(position):
            draft.set(name, values)


def _dropout_down(draft: DraftNode) -> None:
    require(not any(draft.take(2)), "it has no training mode")
    del draft.node.input[1:]
    draft.pop("seed")


def _per_tensor(draft: DraftNode) -> None:
    for position in filter(draft.has, (1, 2)):
        if draft.shape(position):
            require(draft.shape(position) == (1,), "it has one scale for a whole tensor")
            dtype = draft.info(position).dtype
            draft.put(position, draft.take(position)[0], dtype)
    draft.pop("axis")


def _gemm_down(draft: DraftNode) -> None:
    if not draft.has(2):
        draft.put(2, [0], draft.info(0).dtype)


def _resize_axes_down(draft: DraftNode) -> None:
    if axes := draft.pop("axes"):
        require(draft.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it has no axes")
        by_size = draft.has(3)
        full = list(draft.shape()) if by_size else [1] * len(draft.shape())
        for axis, value in zip(axes, draft.take(3 if by_size else 2), strict=True):
            full[axis] = value
        require(all(isinstance(value, int | float) for value in full), "it has no axes")
        draft.put(*((3, full) if by_size else (2, full, TensorProto.FLOAT)))


def _resize_optionals_down(draft: DraftNode) -> None:
    for position in (1, 2):
        if not draft.has(position):
            draft.put(position, [], TensorProto.FLOAT)


def _resize_optionals_up(draft: DraftNode) -> None:
    _without("coordinate_transformation_mode", "tf_half_pixel_for_nn")(draft)
    if draft.has(3):
        draft.node.input[2] = ""


def _resize_modes_down(draft: DraftNode) -> None:
    mode, nearest = draft.get("mode", "nearest"), draft.pop("nearest_mode")
    scales = draft.info(2).numbers
    is_enlarging = scales is not None and scales.size and (scales >= 1).all()
    is_same = mode == "linear" or (mode == "nearest" and nearest == "floor" and is_enlarging)
    is_asymmetric = draft.pop("coordinate_transformation_mode") == "asymmetric"
    require(is_same and is_asymmetric and not draft.has(3), "it has only scales, asymmetric coordinates and floor")
    del draft.node.input[1]


def _resize_modes_up(draft: DraftNode) -> None:
    """State the old behaviour. ONNX's converter leaves the new defaults, which sample other pixels."""
    if draft.get("mode", "nearest") == "nearest":
        scales = draft.info(1).numbers
        require(scales is not None and (scales >= 1).all(), "its rounding would depend on the scales")
        draft.set("nearest_mode", "floor")
    draft.set("coordinate_transformation_mode", "asymmetric")
    draft.node.input.append(draft.node.input[1])
    draft.put(1, [], TensorProto.FLOAT)


def _roi_align_down(draft: DraftNode) -> None:
    require(draft.pop("coordinate_transformation_mode") == "output_half_pixel", "it has no half_pixel coordinates")


def _grid_sample_down(draft: DraftNode) -> None:
    require(len(draft.shape()) == 4, "it takes only rank 4")
    mode = draft.get("mode", "linear")
    draft.set("mode", _GRID_MODES.get(mode, mode))


def _dft_down(draft: DraftNode) -> None:
    (axis,) = draft.take(2) or [-2]
    draft.set("axis", axis % len(draft.shape()))


def _same_shapes(draft: DraftNode) -> None:
    require(len({draft.shape(position) for position in range(len(draft.node.input))}) == 1, "it doesn't broadcast")


def _explicit_padding(draft: DraftNode) -> None:
    is_explicit = draft.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not draft.get("output_shape")
    require(is_explicit, "opset 11 changed how it pads")


def _gapless_windows(draft: DraftNode) -> None:
    """Refuse SAME padding with a stride over the window: onnxruntime crops there, but only from opset 19."""
    windows = zip(draft.get("kernel_shape", []), draft.get("strides", []), strict=False)
    is_same = "SAME" not in draft.get("auto_pad", "") or all(size >= stride for size, stride in windows)
    require(is_same, "opset 19 changed how it pads")


def _average_pool_down(draft: DraftNode) -> None:
    """Drop `count_include_pad` where nothing is padded: it would only change a window beyond the input."""
    _gapless_windows(draft)
    if not any(draft.get("pads", [])) and "SAME" not in draft.get("auto_pad", ""):
        draft.pop("count_include_pad")


def _inference_only(draft: DraftNode) -> None:
    require(len(draft.node.output) == 1, "opset 14 changed its training outputs")


def _no_float8(draft: DraftNode) -> None:
    require("fnuz" not in NAMES.get(draft.infos[draft.node.output[0]].dtype, ""), "opset 24 changed how it saturates")


def _float_modulo_down(draft: DraftNode) -> None:
    require(draft.get("fmod") or draft.info(0).dtype not in FLOATS, "it has no fmod 0 for floats")


def _scan_axes_down(draft: DraftNode) -> None:
    require(
        min(*draft.get("scan_input_axes", []), *draft.get("scan_output_axes", []), 0, 0) == 0, "it has no negative axes"
    )


def _each(ops: tuple[str, ...], version: int, adapter: Adapter) -> dict[tuple[str, int], Adapter]:
    return {(op, version): adapter for op in ops}


_BOTH_WAYS: dict[tuple[str, int], Adapter] = {
    **_each(("Cast", "CastLike"), 24, _no_float8),
    ("BatchNormalization", 14): _inference_only,
    ("ConvTranspose", 11): _explicit_padding,
    ("OneHot", 11): _no_negative_indices,
    ("Scan", 9): _refused("opset 9 took its batch axis away"),
    ("GroupNormalization", 21): _refused("opset 21 changed the meaning of its scale"),
}
DOWN: dict[tuple[str, int], Adapter] = {
    **_BOTH_WAYS,
    **_each(("ArgMax", "ArgMin", "Compress", "Concat", "Flatten", "ReduceSum", *_REDUCTIONS), 11, _positive_axes),
    **_each(("Split", "Squeeze", "Unsqueeze", "TopK", *_SOFTMAXES), 11, _positive_axes),
    **_each(("Max", "Mean", "Min", "Sum"), 8, _same_shapes),
    **_each(_SOFTMAXES, 13, _softmax(-1)),
    **_each(("ReduceSum", "Squeeze", "Unsqueeze"), 13, _to_attribute("axes")),
    **_each(("QuantizeLinear", "DequantizeLinear"), 13, _per_tensor),
    **_each(_REDUCTIONS, 18, _to_attribute("axes")),
    **_each(("ScatterElements", "ScatterND"), 18, _without("reduction", "max", "min")),
    ("AveragePool", 19): _average_pool_down,
    ("Clip", 11): _clip_down,
    ("DFT", 20): _dft_down,
    ("Dropout", 12): _dropout_down,
    ("Gather", 11): _gather_down,
    ("Gemm", 11): _gemm_down,
    ("GridSample", 20): _grid_sample_down,
    ("Mod", 28): _float_modulo_down,
    ("Pad", 11): _pad_down,
    ("Pad", 18): _pad_axes_down,
    ("Pad", 19): _without("mode", "wrap"),
    ("Reshape", 14): _reshape_down,
    ("Resize", 11): _resize_modes_down,
    ("Resize", 13): _resize_optionals_down,
    ("Resize", 18): _resize_axes_down,
    ("Resize", 19): _without("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("RoiAlign", 16): _roi_align_down,
    ("Scan", 11): _scan_axes_down,
    ("Slice", 10): _slice_down,
    ("Slice", 11): _slice_axes_down,
    ("Split", 13): _to_attribute("split"),
    ("Split", 18): _split_down,
}
UP: dict[tuple[str, int], Adapter] = {
    **_BOTH_WAYS,
    **_each(_SOFTMAXES, 13, _softmax(1)),
    **_each(("ReduceSum", "Squeeze", "Unsqueeze"), 13, _to_input("axes")),
    **_each(_REDUCTIONS, 18, _to_input("axes")),
    ("AveragePool", 19): _gapless_windows,
    ("Clip", 11): _clip_up,
    ("Pad", 11): _pad_up,
    ("Resize", 11): _resize_modes_up,
    ("Resize", 13): _resize_optionals_up,
    ("RoiAlign", 16): lambda draft: draft.set("coordinate_transformation_mode", "output_half_pixel"),
    ("Split", 13): _to_input("split"),
    ("Split", 18): _split_up,
}
