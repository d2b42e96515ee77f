"""Runs a few nodes on onnxruntime. Every constant is computed here, so that it is the one that the whole model has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto, helper

from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import cause_of, open_session, run_options
from partita.runtime.values import Array, Caller, for_python, for_session

IR_VERSION = 10

Runner: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]
_AS_WRITTEN = Runtime(threads=1, fuser="none")


class RunError(Exception):
    """Why onnxruntime can't load or run the nodes, as a sentence."""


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
    """The model on the CPU, with one thread and no optimization. Loading and running raise RunError."""
    try:
        caller = Caller(open_session(model.SerializeToString(), _AS_WRITTEN))
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower class.
        raise RunError(cause_of(error)) from None

    def run(feed: Mapping[str, Any]) -> list[Any]:
        try:
            return list(map(for_python, caller({name: for_session(value) for name, value in feed.items()}, quiet)))
        except MemoryError:
            raise
        except Exception as error:
            raise RunError(cause_of(error)) from None

    quiet = run_options()
    return run
