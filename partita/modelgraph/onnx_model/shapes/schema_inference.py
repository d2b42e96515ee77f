"""Infers one node's results by ONNX's own inference, or by onnxruntime's for the operators that only it has."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

import onnx
from onnx import TypeProto, defs, helper, numpy_helper, shape_inference

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import SCHEMA_CODES
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.modelgraph.onnx_model.shapes.runtime_inference import infer_by_runtime
from partita.modelgraph.onnx_model.shapes.symbolic import Symbolic, symbol
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, Array, Operands, TensorInfo, from_type, to_type

_Run: TypeAlias = Callable[[ir.Node, Operands, list[TensorInfo], Mapping[str, int]], list[TensorInfo] | None]
ONNX_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError, IndexError)

# No result's shape depends on these operators' values, so nodes that differ only in values share an answer.
_SHAPES_IGNORE_VALUES = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Equal", "Where", "Cast", "Concat", "Gather", "Conv", "MatMul", "Gemm"}
    | {"QuantizeLinear", "DequantizeLinear", "Clip", "Transpose", "Neg", "Identity"}
)
_PROBE_SIZE = 5040  # Divisible by most strides and head counts.


class SchemaInference:
    """Infers single nodes, and caches by operator, attributes and operands: real models repeat their layers."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[list[TensorInfo], str | None]] = {}
        self._runs: dict[Hashable, list[TensorInfo] | None] = {}

    def by_running(
        self, run: _Run, node: ir.Node, operands: Operands, claimed: list[TensorInfo], opsets: Mapping[str, int]
    ) -> list[TensorInfo] | None:
        """Return what `run` finds out on onnxruntime. Equal nodes are run once."""
        key = (run, node_key(node, operands, opsets))
        if key not in self._runs:
            self._runs[key] = run(node, operands, claimed, opsets)
        return self._runs[key]

    def infer(
        self, node: ir.Node, operands: Operands, opsets: Mapping[str, int], captured: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], str | None]:
        """Return the node's results, and what is wrong with the node, if anything."""
        symbols: dict[Symbolic, Symbolic] = {}
        values = node.op not in _SHAPES_IGNORE_VALUES
        plain = [info and _with_stand_ins(info, symbols, values) for info in operands]
        if node.bodies:
            results, failure = _infer(node, plain, opsets, captured)
        else:
            key = node_key(node, plain, opsets)
            if (answer := self._answers.get(key)) is None:
                answer = self._answers[key] = _infer_checked(node, plain, opsets)
            results, failure = answer
        if not symbols:
            return results, failure
        back = {stand_in: size for size, stand_in in symbols.items()}
        return [
            TensorInfo(each.dtype, tuple([back[s] if isinstance(s, Symbolic) else s for s in each.shape]))
            if each.shape
            else each
            for each in results
        ], failure


def node_key(node: ir.Node, operands: Operands, opsets: Mapping[str, int]) -> Hashable:
    """Return a key that is equal for nodes that differ only in their names."""
    return (
        node.op,
        opsets.get(node.op.rpartition(":")[0]),
        tuple([attribute.SerializeToString() for attribute in node.proto.attribute]),
        tuple(map(bool, node.outputs)),
        *[
            info and (info.dtype, info.shape, info.container, None if info.value is None else _items(info.value))
            for info in operands
        ],
    )


def _items(value: Array) -> Hashable:
    return tuple(value.flat) if value.dtype.hasobject else value.tobytes()


def as_runtime_reads(node: ir.Node, operands: Operands) -> list[TensorInfo | None] | None:
    """Return the standard form of operands that ONNX refuses and onnxruntime takes. Exporters write these."""
    infos = list(operands)
    if node.op == "Range":
        return [
            TensorInfo(info.dtype, (), None if info.value is None else info.value.reshape(()))
            if info and info.shape == (1,)
            else info
            for info in infos
        ]
    if node.op == "STFT" and infos and infos[0] and infos[0].shape and len(infos[0].shape) == 2:
        return [TensorInfo(infos[0].dtype, (*infos[0].shape, 1)), *infos[1:]]
    if node.op == "Pad" and len(infos) == 4 and infos[3] and infos[3].numbers is not None:
        return [*infos[:3], TensorInfo(onnx.TensorProto.INT64, infos[3].shape, infos[3].numbers.astype("int64"))]
    return None


_STAND_INS = [symbol(f"s{index}", True) for index in range(64)]


def _with_stand_ins(info: TensorInfo, symbols: dict[Symbolic, Symbolic], keep_value: bool) -> TensorInfo:
    """Replace each symbolic size by a plain name, numbered in order of appearance, which ONNX can carry."""
    shape = info.shape
    if shape:
        sizes = list(shape)
        for axis, size in enumerate(shape):
            if isinstance(size, Symbolic):
                if size not in symbols and len(symbols) < len(_STAND_INS):
                    symbols[size] = _STAND_INS[len(symbols)]
                sizes[axis] = symbols.get(size)
        shape = tuple(sizes)
    return TensorInfo(info.dtype, shape, info.numbers if keep_value else None, info.container)


def _infer_checked(node: ir.Node, operands: Operands, opsets: Mapping[str, int]) -> tuple[list[TensorInfo], str | None]:
    """Infer a node, and keep a number only if it also comes out with the unknown sizes set to something else.

    Some inference functions, such as Attention's, read an unknown size as 0 and compute on.
    """
    results, failure = _infer(node, operands, opsets, {})
    if node.op == "com.microsoft:GroupQueryAttention":
        results[1:3] = [_kv_cache_info(info, operands) for info in results[1:3]]
    shapes = [info.shape for info in operands if info and info.shape]
    if failure or node.op in _SHAPES_IGNORE_VALUES or all(isinstance(size, int) for shape in shapes for size in shape):
        return results, failure
    numeric = [
        each._replace(shape=tuple(s if isinstance(s, int) else _PROBE_SIZE for s in each.shape))
        if each and each.shape
        else each
        for each in operands
    ]
    checked = []
    for info, probed in zip(results, _infer(node, numeric, opsets, {})[0], strict=True):
        others = dict(enumerate(probed.shape or ()))
        sizes = (
            None if isinstance(size, int) and size != others.get(axis, size or None) else size
            for axis, size in enumerate(info.shape or ())
        )
        checked.append(info._replace(shape=tuple(sizes)) if info.shape else info)
    return checked, None


def _kv_cache_info(claim: TensorInfo, operands: Operands) -> TensorInfo:
    """Leave the length of a GroupQueryAttention's cache open, unless its past's and the total are numbers.

    The length is the greater of the two. Before 1.32, onnxruntime claims the past's. A run can't refute that, since the
    operator takes no made-up lengths.
    """
    match claim.shape, operands:
        case (_, _, int(), _), (_, _, _, _, _, _, TensorInfo() as total, *_) if total.numbers is not None:
            return claim
        case (batch, heads, _, width), _:
            return claim._replace(shape=(batch, heads, None, width))
    return claim


def _infer(
    node: ir.Node, operands: Operands, opsets: Mapping[str, int], captured: Mapping[str, TensorInfo]
) -> tuple[list[TensorInfo], str | None]:
    schema = schema_of(node.op, opsets)
    if not all(info.is_typed for info in operands if info):
        return _by_constraints(node, operands, schema), None
    types = {name: to_type(info, lambda size: None) for name, info in captured.items()}
    types |= {name: to_type(info) for name, info in zip(node.inputs, operands, strict=True) if info}
    values = {
        name: each.value for name, each in zip(node.inputs, operands, strict=True) if each and each.value is not None
    }
    try:
        found = infer_types(node.proto, schema, types, values, opsets)
    except ONNX_ERRORS as error:
        return _by_constraints(node, operands, schema), str(error)
    stand_ins = {
        str(size): size for each in operands if each for size in each.shape or () if isinstance(size, Symbolic)
    }
    results = [from_type(found[name], stand_ins.get) if name in found else UNKNOWN for name in node.outputs]
    if all(info.is_typed for info in results):
        return results, None
    fallbacks = _by_constraints(node, operands, schema)
    return [info if info.is_typed else fallback for info, fallback in zip(results, fallbacks, strict=True)], None


def infer_types(
    node: onnx.NodeProto,
    schema: defs.OpSchema | None,
    types: dict[str, TypeProto],
    values: Mapping[str, Array],
    opsets: Mapping[str, int],
) -> dict[str, TypeProto]:
    """Return the types of the node's outputs. Raises one of `ONNX_ERRORS` if the node breaks its schema."""
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    data = {name: numpy_helper.from_array(value, name) for name, value in values.items()}
    if schema is not None and schema.has_type_and_shape_inference_function:
        return shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    inputs = [helper.make_value_info(name, proto) for name, proto in types.items() if name not in data]
    graph = helper.make_graph([node], "node", inputs, [], list(data.values()))
    model = onnx.ModelProto(ir_version=10, graph=graph, opset_import=imports)
    if schema is None:
        return infer_by_runtime(model)
    # Inference on a whole model goes through the operator's function body.
    return {value.name: value.type for value in shape_inference.infer_shapes(model).graph.value_info}


def _by_constraints(node: ir.Node, operands: Operands, schema: defs.OpSchema | None) -> list[TensorInfo]:
    """Find the element types alone: a result has the type of any operand with the same type variable."""
    if schema is None or not schema.outputs:
        return [UNKNOWN] * len(node.outputs)
    if node.op == "Cast" and isinstance(wanted := node.attribute("to"), int):
        return [TensorInfo(wanted)] * len(node.outputs)
    inputs, outputs = schema.inputs, schema.outputs
    bound = {
        formal.type_str: info.dtype
        for position, info in enumerate(operands if inputs else ())
        if info
        and info.dtype
        and not info.container
        and (formal := inputs[min(position, len(inputs) - 1)]).is_homogeneous
    }
    formals = (outputs[min(position, len(outputs) - 1)] for position in range(len(node.outputs)))
    return [
        TensorInfo(
            SCHEMA_CODES.get(next(iter(formal.types)), 0) if len(formal.types) == 1 else bound.get(formal.type_str, 0)
        )
        for formal in formals
    ]
