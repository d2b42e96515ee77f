"""What a device narrows at each operator.

By default it narrows the operands and the results, and nothing between them: sums inside a MatMul, a Conv, a reduction
or a norm are wide. That, and each exception here, was measured on the simulator of Qualcomm's NPU.
"""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from partita.accuracy.emulation.rounding import NodeWriter, Precision
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.formal_parameters import data_positions
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo

SELECTING = frozenset(
    {
        "Concat",
        "DepthToSpace",
        "Expand",
        "Flatten",
        "Gather",
        "GatherElements",
        "GatherND",
        "Identity",
        "MaxPool",
        "Neg",
    }
    | {"Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)
"""The operators that only pick values, so narrowing their results is as good as narrowing their operands."""
IN_STEPS = frozenset({"Div", "Reciprocal", "ReduceL2"})
"""The operators that a device computes in steps, whose results are narrowed too."""
# A compiler folds a batch norm's statistics into one factor, and keeps a quantizer's scale apart from the data.
_ONLY_FIRST_OPERAND = frozenset({"BatchNormalization", *QUANTIZE, *DEQUANTIZE})
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def narrowed_reads(node: ir.Node, opsets: Mapping[str, int], infos: Mapping[str, TensorInfo]) -> set[str]:
    """Return the tensors that are narrowed as the node reads them.

    An integer that isn't data stays whole, since compilers understand a Slice that ends at the largest int64.
    """
    if node.op in _ONLY_FIRST_OPERAND:
        return set(node.inputs[:1])
    positions = () if node.bodies else data_positions(node, opsets) or ()
    names = {node.inputs[position] for position in positions}
    if node.bodies or not positions or node.op in ("Clip", "Pad"):
        names.update(name for name in node.reads if infos.get(name, UNKNOWN).dtype in FLOATS)
    return names


def write_in_steps(
    node: ir.Node, inputs: list[str], infos: Mapping[str, TensorInfo], precision: Precision, writer: NodeWriter
) -> str | None:
    """Write a float operator of `IN_STEPS` on these inputs, and return its result. Return None for any other node."""
    if node.op not in IN_STEPS or precision.floats != "float16":
        return None
    dtype = infos.get(node.inputs[0], UNKNOWN).dtype
    if dtype not in FLOATS:
        return None
    first = writer.cast(inputs[0], dtype, TensorProto.FLOAT)
    if node.op == "ReduceL2":
        total = writer.op("ReduceSumSquare", first, *inputs[1:])
        writer.nodes[-1].attribute.extend(node.proto.attribute)
        result = writer.op("Sqrt", writer.narrowed(total, TensorProto.FLOAT, precision))
    elif node.op == "Reciprocal":
        result = _reciprocal(first, precision, writer, flushes=True)
    else:
        shape = infos.get(node.inputs[1], UNKNOWN).static_shape
        divisor = writer.cast(inputs[1], dtype, TensorProto.FLOAT)
        result = writer.op("Mul", first, _reciprocal(divisor, precision, writer, shape is None or math.prod(shape) > 1))
    return writer.cast(result, TensorProto.FLOAT, dtype)


def _reciprocal(tensor: str, precision: Precision, writer: NodeWriter, flushes: bool) -> str:
    """It saturates, so 0 / 0 is 0. If it `flushes` subnormals, a divisor over 16,384 gives 0."""
    result = writer.narrowed(writer.op("Reciprocal", tensor), TensorProto.FLOAT, precision)
    if not flushes:
        return result
    is_subnormal = writer.op("Less", writer.op("Abs", result), writer.number(_SMALLEST_NORMAL * precision.headroom))
    return writer.op("Mul", result, writer.op("Cast", writer.op("Not", is_subnormal), to=TensorProto.FLOAT))
