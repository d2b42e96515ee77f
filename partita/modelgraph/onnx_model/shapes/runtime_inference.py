"""Asks onnxruntime about one node: whether it has a kernel, and its types where ONNX has no schema."""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from partita.modelgraph.onnx_model.dtypes import SCHEMA_CODES
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.program import qualified
from partita.modelgraph.onnx_model.shapes.facts import Fact, to_type
from partita.modelgraph.onnx_model.shapes.runtime_operators import with_fixed_shapes
from partita.runtime.operator_schemas import runtime_schemas
from partita.runtime.runtime_settings import Runtime

_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft", "com.microsoft.nchwc")


@cache
def _schemas() -> dict[str, Any]:
    return {qualified(schema.domain, schema.name): schema for schema in runtime_schemas()}


def _session(model: bytes) -> Any:
    """On the CPU, or None if the model doesn't load. Most plans never get here, and so never import onnxruntime."""
    from partita.runtime.sessions import open_session

    try:
        return open_session(model, Runtime(threads=1, fuser="none"))
    except Exception:  # onnxruntime's errors share no narrower class.
        return None


def has_kernel(node: NodeProto, facts: Mapping[str, Fact], opset: int) -> bool:
    """Whether onnxruntime loads this node, which has no bodies, with its inputs' types. `opset` is its domain's.

    The node is tried under stand-in names and without sizes, so that equal nodes share one session.
    """
    lone = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    lone.input.extend(name and f"in{position}" for position, name in enumerate(node.input))
    lone.output.extend(name and f"out{position}" for position, name in enumerate(node.output))
    inputs = [
        helper.make_value_info(stand_in, to_type(Fact(facts[name].dtype, container=facts[name].container)))
        for stand_in, name in zip(lone.input, node.input, strict=True)
        if name
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in lone.output if name]
    graph = helper.make_graph([lone], "node", inputs, outputs)
    model = ModelProto(ir_version=10, graph=graph, opset_import=[helper.make_opsetid(node.domain, opset)])
    return _loads(model.SerializeToString())


@lru_cache(maxsize=4096)
def _loads(model: bytes) -> bool:
    return _session(model) is not None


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
    session = _session(model.SerializeToString())
    if session is None:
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
