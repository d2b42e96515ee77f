"""The least version of onnxruntime that runs an exported model.

The tables come from the releases' own wheels: the IR versions and opsets that each loads, and its list of CPU kernels.
They don't cover faults that later releases mended, which the original model would meet too.
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto, defs, shape_inference

from partita.execution.context_nodes import CONTEXT_OP
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES
from partita.modelgraph.onnx_model.protos import all_nodes, graphs_of, nested_nodes
from partita.modelgraph.onnx_model.shapes.schema_inference import ONNX_ERRORS

Version = tuple[int, int]

OLDEST = (1, 21)
"""Older releases lack the kernels of many operators for small integers."""
NEWEST = (1, 32)
"""The last release that the tables cover. A later one may have kernels that they don't know to be new."""
WITH_PROVIDERS = (1, 25)
"""Older releases ignore layer annotations, and say nothing."""
_SCALES_OF_ANY_TYPE = 23
# Each release, with the newest IR version and opset that it loads.
_FORMATS = {(1, 21): (10, 22), (1, 23): (11, 23), (1, 24): (13, 25), (1, 25): (13, 26), (1, 32): (14, 28)}
# The kernels that came later than their opset did: by release and operator, the types. None stands for all.
_LATE_KERNELS: dict[Version, dict[str, tuple[str, ...] | None]] = {
    (1, 23): {"Cast": ("int4", "uint4"), "SplitToSequence": None},
    (1, 24): {"ConvInteger": ("int8",), "MatMulInteger": ("int8",), "Max": ("int8", "uint8"), "Min": ("int8", "uint8")},
    (1, 25): {"DeformConv": None, "TensorScatter": None},
    (1, 26): {"TopK": ("int8", "uint8", "int16")},
    (1, 27): {"Cast": ("float8_e8m0",)},
    (1, 28): {"DepthToSpace": ("int8",), "SpaceToDepth": ("int8", "uint8")},
    (1, 29): {"Cos": ("float64",), "Trilu": ("int32",)},
    (1, 30): {"LayerNormalization": ("bfloat16",)},
    (1, 31): {"Where": ("int8", "uint32")},
    (1, 32): {"BitShift": ("uint16",), "Pad": ("bfloat16",)},
}


def least_version(model: ModelProto, has_providers: bool, installed: str) -> Version:
    """`installed` is the version that checks the export. It is the answer wherever the tables can't tell."""
    major, minor = map(int, installed.split(".")[:2])
    nodes = list(all_nodes(model))
    opset = ir.opsets_of(model).get("", 0)
    loading = [version for version, most in _FORMATS.items() if model.ir_version <= most[0] and opset <= most[1]]
    if (major, minor) > NEWEST or not loading or any(_is_still_changing(node, opset) for node in nodes):
        return major, minor
    needed = [loading[0], WITH_PROVIDERS if has_providers else OLDEST, *_late_kernels(model)]
    return min(max(needed), (major, minor))


def _is_still_changing(node: NodeProto, opset: int) -> bool:
    """Whether releases differ in the forms of the operator that they run. onnxruntime's own keep their version."""
    if node.op_type == "QuantizeLinear" and opset >= _SCALES_OF_ANY_TYPE:
        return True
    if node.domain == "com.microsoft":
        return node.op_type != CONTEXT_OP
    return not node.domain and not defs.has(node.op_type)


def _late_kernels(model: ModelProto) -> Iterator[Version]:
    """The releases that brought a kernel which the model may need. An operand of unknown type may have any."""
    graph = _inferred(model).graph
    graphs = [graph, *(body for node in nested_nodes(graph.node) for body in graphs_of(node))]
    types = {weight.name: weight.data_type for each in graphs for weight in each.initializer}
    for each in graphs:
        for value in (*each.input, *each.output, *each.value_info):
            if value.type.tensor_type.elem_type:
                types[value.name] = value.type.tensor_type.elem_type
    in_functions = list(nested_nodes(node for function in model.functions for node in function.node))
    operands = [(node.op_type, None) for node in in_functions] + [
        (node.op_type, NAMES.get(types.get(name, 0)))
        for node in nested_nodes(graph.node)
        for name in (*node.input[: 2 if node.op_type == "ConvInteger" else 1], *node.output[:1])
    ]
    for op, dtype in set(operands):
        for version, kernels in _LATE_KERNELS.items():
            if op in kernels and ((late := kernels[op]) is None or dtype is None or dtype in late):
                yield version


def _inferred(model: ModelProto) -> ModelProto:
    try:
        return shape_inference.infer_shapes(model)
    except ONNX_ERRORS:
        return model
