"""Asks onnxruntime about one node: its values, its sizes, and its types where ONNX has no schema."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from partita.modelgraph.onnx_model.dtypes import SCHEMA_CODES
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.node_runner import RunError
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.program import Step, domain_of, qualified
from partita.modelgraph.onnx_model.shapes.facts import MAX_VALUE_SIZE, VALUE_TYPES, Fact, Operands, rank_only
from partita.modelgraph.onnx_model.shapes.lone_node import MAX_TRIED_ELEMENTS, LoneNode, is_random, made_up
from partita.modelgraph.onnx_model.shapes.runtime_operators import with_fixed_shapes
from partita.runtime.operator_schemas import runtime_schemas
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session

_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft", "com.microsoft.nchwc")


@cache
def _schemas() -> dict[str, Any]:
    return {qualified(schema.domain, schema.name): schema for schema in runtime_schemas()}


def has_kernel(node: NodeProto, facts: Mapping[str, Fact], opset: int) -> bool:
    """Whether onnxruntime loads this node, which has no bodies, with its inputs' types. `opset` is its domain's."""
    try:
        LoneNode(node, [facts[name] if name else None for name in node.input], {domain_of(node.domain): opset})
    except RunError:
        return False
    return True


def has_known_operands(step: Step, operands: Operands) -> bool:
    """Of its second, CastLike needs only the type."""
    return all(fact.numbers is not None for fact in (operands[:1] if step.op == "CastLike" else operands) if fact)


def computed(step: Step, operands: Operands, results: list[Fact], opsets: Mapping[str, int]) -> list[Fact] | None:
    """The results of a node with known operands, if they are small. Quantized values stay so."""
    wanted = [fact for name, fact in zip(step.outputs, results, strict=True) if name]
    is_followed = all(fact.dtype in VALUE_TYPES for fact in wanted) and _elements(wanted) <= MAX_VALUE_SIZE
    if not is_followed or step.op in QUANTIZE + DEQUANTIZE or step.bodies or is_random(step.proto, operands):
        return None
    try:
        values = LoneNode(step.proto, operands, opsets).run([fact and _known_value(fact) for fact in operands])
    except RunError:
        return None  # The fault is onnxruntime's to report, when the piece runs.
    return [f if value is None else Fact(f.dtype, value.shape, value) for f, value in zip(results, values, strict=True)]


def measured(step: Step, operands: Operands, claimed: list[Fact], opsets: Mapping[str, int]) -> list[Fact] | None:
    """The results' shapes in a run on made-up values, if the operands' are fixed and not too large.

    Only the sizes that inference claimed to know are taken, since the others depend on the values.
    """
    sized = [fact._replace(shape=tuple(s for s in fact.shape or () if isinstance(s, int))) for fact in claimed]
    if step.bodies or _elements([*filter(None, operands), *sized]) > MAX_TRIED_ELEMENTS:
        return None
    try:
        node = LoneNode(step.proto, operands, opsets)
        values = node.run([fact and _tried_value(fact, seed) for seed, fact in enumerate(operands)])
    except RunError:
        return None
    return [_as_measured(fact, value) for fact, value in zip(claimed, values, strict=True)]


def _elements(facts: Sequence[Fact]) -> float:
    return sum(math.inf if (shape := fact.static_shape) is None else math.prod(shape) for fact in facts)


def _known_value(fact: Fact) -> Any:
    return made_up(fact.dtype, (), (0,), 0) if fact.numbers is None else fact.numbers


def _tried_value(fact: Fact, seed: int) -> Any:
    return made_up(fact.dtype, fact.static_shape or (), (0,), seed) if fact.numbers is None else fact.numbers


def _as_measured(claim: Fact, value: Any) -> Fact:
    if claim.shape is None or not isinstance(value, np.ndarray):
        return rank_only(claim)
    if claim.static_shape is not None:
        return Fact(claim.dtype, value.shape)
    if len(claim.shape) != value.ndim:
        return Fact(claim.dtype)
    return Fact(claim.dtype, tuple(s if s is None else real for s, real in zip(claim.shape, value.shape, strict=True)))


def infer_by_runtime(model: ModelProto) -> dict[str, TypeProto]:
    """The types of the outputs of a model's one node, as far as onnxruntime knows them."""
    node = model.graph.node[0]
    schema = _schemas().get(qualified(node.domain, node.op_type)) if node.domain in _RUNTIME_DOMAINS else None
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
    """For an operator that has no kernel on the CPU: element types alone."""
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
