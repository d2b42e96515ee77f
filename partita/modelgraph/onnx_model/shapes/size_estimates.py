"""Estimates sizes that the data decides, from an operator's other inputs. They serve costs alone."""

from collections.abc import Mapping

import numpy as np

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.formal_parameters import formals_of
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo


def estimated_size(
    node: ir.Node, operands: list[TensorInfo | None], opsets: Mapping[str, int], output: str, axis: int
) -> int | None:
    """Estimate an output's size along an axis, from the operands' assumed shapes. None if nothing hints at one."""
    formals = formals_of(node, opsets)
    if formals is None or not formals.outputs:
        return None
    given = {name: info for name, info in zip(formals.input_names, operands, strict=False) if info}
    result = formals.outputs[min(node.outputs.index(output), len(formals.outputs) - 1)].name
    try:
        if node.op == "NonMaxSuppression":
            batches, classes, boxes = _shape(given["scores"])
            most = given["max_output_boxes_per_class"].numbers if "max_output_boxes_per_class" in given else np.zeros(1)
            return batches * classes * (boxes if most is None else min(boxes, max(0, int(most.item()))))
        if node.op in ("Compress", "NonZero"):
            mask = given["condition" if node.op == "Compress" else "x"]
            return int(np.prod(_shape(mask)) if mask.numbers is None else np.count_nonzero(mask.numbers))
        if "Attention" in node.op and result.startswith("present"):
            return _cache_size(given, result.replace("present", "past"), axis)
    except (LookupError, ValueError):
        pass  # A shape is unknown, or the node is malformed.
    return None


def _cache_size(given: Mapping[str, TensorInfo], past_name: str, axis: int) -> int | None:
    """Estimate a cache's size: its past plus the new tokens, or the past's own buffer if the total fits in that."""
    if past_name not in given:
        return None
    past = _shape(given[past_name])
    if axis != len(past) - 2:
        return past[axis]
    if "total_sequence_length" in given and (total := given["total_sequence_length"].numbers) is not None:
        return max(past[axis], int(total.item()))
    return past[axis] + new_tokens(_shape(given.get("key") or next(iter(given.values()))))


def new_tokens(key: tuple[int, ...]) -> int:
    """Return the length of a key or a query, with or without an axis for the heads."""
    return key[2 if len(key) == 4 else 1]


def _shape(info: TensorInfo) -> tuple[int, ...]:
    if (shape := info.static_shape) is None:
        raise LookupError
    return shape
