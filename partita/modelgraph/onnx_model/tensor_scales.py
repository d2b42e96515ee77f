"""Gives each quantized tensor the scale and zero point that the operators around it state."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.planning_graph import Describer
from partita.modelgraph.onnx_model.program import Program, Step
from partita.modelgraph.onnx_model.shapes.facts import Array, Fact
from partita.modelgraph.onnx_model.signatures import Quantized, signature_of

_MAX_SCALES = 1 << 16


def annotate_scales(
    program: Program, facts: Mapping[str, Fact], value_of: Callable[[str], Array | None], describer: Describer
) -> None:
    """A tensor takes its writer's, or else its first reader's."""

    def parameter(name: str, convert: Callable[[Any], Any]) -> Any:
        shape = facts[name].static_shape
        if shape is None or len(shape) > 1 or sum(shape) > _MAX_SCALES:
            return None
        array = value_of(name)
        if array is None or array.dtype.kind in "OcU" or not (abs(array.astype(float)) < float("inf")).all():
            return None
        values = tuple(map(convert, array.astype(float).ravel()))
        return values[0] if len(values) == 1 else values

    for step in program.main.steps:
        signature = signature_of(step, program.opsets)
        for place in signature.quantized if signature else ():
            name = "".join((step.outputs if place.is_output else step.inputs)[place.position :][:1])
            scale, zero_point = step.inputs[place.scale], step.inputs[place.zero_point] if place.zero_point else ""
            is_fixed = name and scale and all(facts[each].constant for each in (scale, zero_point) if each)
            if not is_fixed or step.attribute("block_size") or (tensor := describer.tensor(name)).scale is not None:
                continue
            if (scales := parameter(scale, float)) is not None:
                axis = _axis(step, place) if isinstance(scales, tuple) else None
                describer.tensors[name] = replace(
                    tensor,
                    scale=scales,
                    zero_point=parameter(zero_point, int) if zero_point else 0,
                    quantized_axis=axis % len(tensor.shape) if axis and tensor.shape else axis,
                )


def _axis(step: Step, place: Quantized) -> int:
    """Where an operator doesn't say: a kernel's output channels, a left matrix's rows, a right one's columns."""
    if step.op in QUANTIZE + DEQUANTIZE:
        return int(step.attribute("axis", 1))
    if "Conv" in step.op:
        return 0
    return -2 if place.position == 0 or step.attribute("transB") else -1
