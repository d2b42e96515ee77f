"""Gives each quantized tensor the scale and zero point that the operators around it state."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.formal_parameters import QuantizedPositions, formals_of
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.planning_nodes import NodeBuilder
from partita.modelgraph.onnx_model.shapes.tensor_info import Array, TensorInfo

_MAX_SCALES = 1 << 16
"""A tensor with more scales gets none, since the planning graph keeps them as Python numbers."""


def annotate_scales(
    model: ir.Model,
    infos: Mapping[str, TensorInfo],
    value_of: Callable[[str], Array | None],
    builder: NodeBuilder,
) -> None:
    """Set the scales of the builder's tensors. Each takes its writer's, or else its first reader's."""

    def parameter(name: str, convert: Callable[[Any], Any]) -> Any:
        shape = infos[name].static_shape
        if shape is None or len(shape) > 1 or sum(shape) > _MAX_SCALES:
            return None
        array = value_of(name)
        if array is None or array.dtype.kind in "OcU" or not (abs(array.astype(float)) < float("inf")).all():
            return None
        values = tuple(map(convert, array.astype(float).ravel()))
        return values[0] if len(values) == 1 else values

    for node in model.graph.nodes:
        formals = formals_of(node, model.opsets)
        for place in formals.quantized if formals else ():
            name = "".join((node.outputs if place.is_output else node.inputs)[place.position :][:1])
            scale, zero_point = node.inputs[place.scale], node.inputs[place.zero_point] if place.zero_point else ""
            is_fixed = name and scale and all(infos[each].constant for each in (scale, zero_point) if each)
            if not is_fixed or node.attribute("block_size") or (tensor := builder.tensor(name)).scale is not None:
                continue
            if (scales := parameter(scale, float)) is not None:
                axis = _axis(node, place) if isinstance(scales, tuple) else None
                builder.tensors[name] = replace(
                    tensor,
                    scale=scales,
                    zero_point=parameter(zero_point, int) if zero_point else 0,
                    quantized_axis=axis % len(tensor.shape) if axis and tensor.shape else axis,
                )


def _axis(node: ir.Node, place: QuantizedPositions) -> int:
    """Return the axis that per-channel scales lie along.

    Where the operator has no attribute for it, that is a kernel's output channels, a left matrix's rows, or a right
    matrix's columns.
    """
    if node.op in QUANTIZE + DEQUANTIZE:
        return int(node.attribute("axis", 1))
    if "Conv" in node.op:
        return 0
    return -2 if place.position == 0 or node.attribute("transB") else -1
