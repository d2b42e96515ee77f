"""What a device narrows at each operator.

It narrows the operands and the results, and nothing between them: on the simulator of Qualcomm's NPU, the sums inside
a MatMul, a Conv, a reduction or a norm are wide. `approximations.py` has the exceptions.
"""

from collections.abc import Mapping

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.formal_parameters import data_positions
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo

SELECTING = frozenset(
    {"Gather", "GatherElements", "GatherND", "MaxPool", "Neg", "Relu", "Slice", "Split", "Where"}
    | {"Concat", "DepthToSpace", "Expand", "SpaceToDepth", "Tile", "Transpose"}
    | {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
)
"""The operators that only pick values, so narrowing their results is as good as narrowing their operands."""
# A compiler folds a batch norm's statistics into one factor, and keeps a quantizer's scale apart from the data.
_ONLY_FIRST_OPERAND = frozenset({"BatchNormalization", *QUANTIZE, *DEQUANTIZE})


def narrowed_reads(node: ir.Node, opsets: Mapping[str, int], infos: Mapping[str, TensorInfo]) -> set[str]:
    """Return the tensors that are narrowed as the node reads them.

    An integer that isn't data stays whole, since compilers understand a Slice that ends at the largest int64.
    """
    if node.op in _ONLY_FIRST_OPERAND:
        return set(node.inputs[:1])
    positions = () if node.bodies else data_positions(node, opsets) or ()
    names = {node.inputs[position] for position in positions}
    if node.bodies or not positions:
        names.update(name for name in node.reads if infos.get(name, UNKNOWN).dtype in FLOATS)
    return names
