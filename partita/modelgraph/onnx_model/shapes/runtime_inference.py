"""Asks onnxruntime about the operators that ONNX has no schema for, such as those of `com.microsoft`."""

from functools import cache
from typing import Any

from onnx import ModelProto, TensorProto, TypeProto, helper

from partita.modelgraph.onnx_model.dtypes import SCHEMA_CODES
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.program import qualified

_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft", "com.microsoft.nchwc")
_NO_LAST = 2**31 - 1


@cache
def _runtime() -> Any:
    import onnxruntime

    return onnxruntime


@cache
def _schemas() -> dict[str, Any]:
    schemas = _runtime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {qualified(s.domain, s.name): s for s in sorted(schemas, key=lambda schema: schema.since_version)}


@cache
def _kernel_versions() -> dict[str, list[tuple[int, int]]]:
    versions: dict[str, list[tuple[int, int]]] = {}
    for kernel in _runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            versions.setdefault(qualified(kernel.domain, kernel.op_name), []).append(kernel.version_range)
    return versions


def has_kernel(op: str, version: int) -> bool:
    """On the CPU. A kernel with no last version serves only its first."""
    return any(first == version or first < version <= last < _NO_LAST for first, last in _kernel_versions().get(op, ()))


def infer_by_runtime(model: ModelProto) -> dict[str, TypeProto]:
    """The types of the outputs of a model's one node, as far as onnxruntime knows them."""
    node = model.graph.node[0]
    schema = _schemas().get(qualified(node.domain, node.op_type)) if node.domain in _RUNTIME_DOMAINS else None
    if schema is None:
        return {}
    # With external data, onnxruntime would look for files.
    is_whole = not any(isinstance(tensor, TensorProto) and is_stored(tensor) for tensor in tensors_in(model))
    loaded = _by_loading(model) if is_whole else {}
    return _by_constraints(model, schema) | loaded


def _by_loading(model: ModelProto) -> dict[str, TypeProto]:
    runtime = _runtime()
    for name in filter(None, model.graph.node[0].output):
        model.graph.output.add(name=name)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=0
        )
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
