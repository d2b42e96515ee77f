"""Asks onnxruntime about one node: its values, its sizes, and its types where ONNX has no schema."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import SCHEMA_CODES
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.shapes.lone_node import MAX_TRIED_ELEMENTS, LoneNode, is_random, made_up
from partita.modelgraph.onnx_model.shapes.runtime_operators import with_fixed_shapes
from partita.modelgraph.onnx_model.shapes.tensor_info import (
    MAX_VALUE_SIZE,
    VALUE_TYPES,
    Operands,
    TensorInfo,
    rank_only,
)
from partita.runtime.operator_schemas import runtime_schemas
from partita.runtime.reference import SessionError
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session

_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft", "com.microsoft.nchwc")


@cache
def _schemas() -> dict[str, Any]:
    return {ir.qualified(schema.domain, schema.name): schema for schema in runtime_schemas()}


def is_runtime_operator(op: str) -> bool:
    return op in _schemas()


def has_kernel(node: NodeProto, infos: Mapping[str, TensorInfo], opset: int) -> bool:
    """Whether onnxruntime loads this node, which has no bodies, with its inputs' types. `opset` is its domain's."""
    try:
        LoneNode(node, [infos[name] if name else None for name in node.input], {ir.domain_of(node.domain): opset})
    except SessionError:
        return False
    return True


def has_known_operands(node: ir.Node, operands: Operands) -> bool:
    """Whether the values of all the operands are known. CastLike needs only the type of its second."""
    return all(info.numbers is not None for info in (operands[:1] if node.op == "CastLike" else operands) if info)


def computed(
    node: ir.Node, operands: Operands, results: list[TensorInfo], opsets: Mapping[str, int]
) -> list[TensorInfo] | None:
    """Return the results of a node with known operands, with their values, if they are small.

    QuantizeLinear and DequantizeLinear are never computed, so that quantized values stay quantized.
    """
    wanted = [info for name, info in zip(node.outputs, results, strict=True) if name]
    is_followed = all(info.dtype in VALUE_TYPES for info in wanted) and _elements(wanted) <= MAX_VALUE_SIZE
    if not is_followed or node.op in QUANTIZE + DEQUANTIZE or node.bodies or is_random(node.proto, operands):
        return None
    try:
        values = LoneNode(node.proto, operands, opsets).run([info and _known_value(info) for info in operands])
    except SessionError:
        return None  # The fault is onnxruntime's to report, when the piece runs.
    return [
        each if value is None else TensorInfo(each.dtype, value.shape, value)
        for each, value in zip(results, values, strict=True)
    ]


def measured(
    node: ir.Node, operands: Operands, claimed: list[TensorInfo], opsets: Mapping[str, int]
) -> list[TensorInfo] | None:
    """Return the results' shapes in a run on made-up values, if the operands' shapes are fixed and not too large.

    Only the sizes that inference claimed to know are taken, since the others depend on the values.
    """
    sized = [info._replace(shape=tuple(s for s in info.shape or () if isinstance(s, int))) for info in claimed]
    if node.bodies or _elements([*filter(None, operands), *sized]) > MAX_TRIED_ELEMENTS:
        return None
    try:
        session = LoneNode(node.proto, operands, opsets)
        values = session.run([info and _tried_value(info, seed) for seed, info in enumerate(operands)])
    except SessionError:
        return None
    return [_as_measured(info, value) for info, value in zip(claimed, values, strict=True)]


def _elements(infos: Sequence[TensorInfo]) -> float:
    return sum(math.inf if (shape := info.static_shape) is None else math.prod(shape) for info in infos)


def _known_value(info: TensorInfo) -> Any:
    return made_up(info.dtype, (), (0,), 0) if info.numbers is None else info.numbers


def _tried_value(info: TensorInfo, seed: int) -> Any:
    return made_up(info.dtype, info.static_shape or (), (0,), seed) if info.numbers is None else info.numbers


def _as_measured(claim: TensorInfo, value: Any) -> TensorInfo:
    if claim.shape is None or not isinstance(value, np.ndarray):
        return rank_only(claim)
    if claim.static_shape is not None:
        return TensorInfo(claim.dtype, value.shape)
    if len(claim.shape) != value.ndim:
        return TensorInfo(claim.dtype)
    return TensorInfo(
        claim.dtype, tuple(s if s is None else real for s, real in zip(claim.shape, value.shape, strict=True))
    )


def infer_by_runtime(model: ModelProto) -> dict[str, TypeProto]:
    """Return the types of the outputs of a model's one node, as far as onnxruntime knows them."""
    node = model.graph.node[0]
    schema = _schemas().get(ir.qualified(node.domain, node.op_type)) if node.domain in _RUNTIME_DOMAINS else None
    if schema is None:
        return {}
    # With external data, onnxruntime would look for files.
    is_whole = not any(isinstance(tensor, TensorProto) and is_stored(tensor) for tensor in tensors_in(model))
    loaded = _by_loading(model) if is_whole else {}
    found = _by_constraints(model, schema) | loaded
    return with_fixed_shapes(model, found) if is_whole else found


def _by_loading(model: ModelProto) -> dict[str, TypeProto]:
    for name in filter(None, model.graph.node[0].output):
        model.graph.output.add(name=name)
    try:
        session = open_session(model.SerializeToString(), Runtime(threads=1, fuser="none"))
    except Exception:  # onnxruntime's errors share no narrower class.
        return {}
    # It shows an unknown rank and a scalar alike.
    return {
        output.name: helper.make_tensor_type_proto(SCHEMA_CODES[output.type], output.shape or None)
        for output in session.get_outputs()
        if output.type in SCHEMA_CODES
    }


def _by_constraints(model: ModelProto, schema: Any) -> dict[str, TypeProto]:
    """Find the element types from the schema alone, which works for operators without a CPU kernel too."""
    graph = model.graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    bound = {
        formal.typeStr: dtypes[name] for formal, name in zip(schema.inputs, graph.node[0].input, strict=False) if name
    }
    found = {}
    for formal, name in zip(schema.outputs, graph.node[0].output, strict=False):
        dtype = SCHEMA_CODES.get(next(iter(formal.types))) if len(formal.types) == 1 else bound.get(formal.typeStr)
        if dtype:
            found[name] = helper.make_tensor_type_proto(dtype, None)
    return found
