"""Runs a few nodes on onnxruntime. Every constant is computed here, so that it is the one that the whole model has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto, helper

from partita.runtime.reference import ReferenceModel
from partita.runtime.runtime_settings import AS_WRITTEN
from partita.runtime.sessions import open_session
from partita.runtime.values import Array

IR_VERSION = 10

Runner: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]


def run_nodes(
    nodes: Iterable[NodeProto],
    inputs: Mapping[str, Array],
    outputs: Sequence[str],
    opsets: Mapping[str, int],
    functions: Iterable[FunctionProto] = (),
) -> list[Any]:
    """The values of `outputs`. The inputs are fed, not copied into a model, so they may be of any size."""
    graph = helper.make_graph(list(nodes), "nodes", [], [helper.make_empty_tensor_value_info(name) for name in outputs])
    for name, value in inputs.items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None))
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    return loaded(ModelProto(ir_version=IR_VERSION, graph=graph, opset_import=imports, functions=functions))(inputs)


def loaded(model: ModelProto) -> Runner:
    """Loads the model on the CPU, with one thread and no optimization. Loading and running raise SessionError."""
    reference = ReferenceModel(lambda: open_session(model.SerializeToString(), AS_WRITTEN))
    return lambda feed: list(reference.run(feed).values())
