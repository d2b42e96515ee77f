"""The changed copies of a piece that a diagnosis runs. Each function edits the model that it is given."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.editable_model import keep_only
from partita.modelgraph.onnx_model.protos import renamed
from partita.runtime.values import Array, is_float


class ErrorInputs(NamedTuple):
    """The inputs through which a tensor gets an error."""

    replaces: str
    """Booleans: where `values` takes the tensor's place. Elsewhere it is added."""
    values: str


def add_size_outputs(model: ModelProto, tensors: Collection[str]) -> dict[str, str]:
    """Gives out the number of elements of each tensor, and returns the new outputs' names."""
    names = _names(model)
    sizes = {name: names.fresh(f"{name}/size") for name in tensors}
    model.graph.node.extend(helper.make_node("Size", [name], [size]) for name, size in sizes.items())
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, sizes.values()))
    return sizes


def disconnect(model: ModelProto, values: Mapping[str, Array]) -> dict[str, Array]:
    """Makes these tensors the only outputs, and has their readers read new inputs. It returns the feed for those.

    Each output then holds the error of its own node, and of none before it.
    """
    graph, names = ir.read_body(model.graph), _names(model)
    read = {name for node in graph.nodes for name in node.reads}
    inputs = {name: names.fresh(f"{name}/given") for name in values if name in read}
    for node in graph.nodes:
        if own := {name: inputs[name] for name in node.reads if name in inputs}:
            node.proto.CopyFrom(renamed(node.proto, own))
    for name, given in inputs.items():
        dtype = helper.np_dtype_to_tensor_dtype(values[name].dtype)
        model.graph.input.append(helper.make_tensor_value_info(given, dtype, values[name].shape))
    keep_only(model, values)
    return {given: values[name] for name, given in inputs.items()}


def make_constant(model: ModelProto, values: Mapping[str, Array]) -> None:
    """Replaces the nodes that make these tensors by their values."""
    names = _names(model)
    for node in model.graph.node:
        if node.output and (name := node.output[0]) in values:
            constant = names.fresh(f"{name}/constant")
            model.graph.initializer.append(numpy_helper.from_array(values[name], constant))
            node.CopyFrom(helper.make_node("Identity", [constant], [name]))


def add_error_inputs(model: ModelProto, dtypes: Mapping[str, np.dtype[np.generic]]) -> dict[str, ErrorInputs]:
    """Lets a feed change each of these tensors before it is read. Scalars of False and 0 change nothing."""
    graph, names, inputs = model.graph, _names(model), {}
    added = []
    for node in graph.node:
        for position, name in enumerate(node.output):
            if name not in dtypes:
                continue
            computed, wide, summed, chosen = (names.fresh(f"{name}/{step}") for step in range(4))
            own = inputs[name] = ErrorInputs(names.fresh(f"{name}/replaces"), names.fresh(f"{name}/values"))
            node.output[position] = computed
            wide_type = helper.np_dtype_to_tensor_dtype(error_dtype(dtypes[name]))
            added += [
                helper.make_node("Cast", [computed], [wide], to=wide_type),
                helper.make_node("Add", [wide, own.values], [summed]),
                helper.make_node("Where", [own.replaces, own.values, summed], [chosen]),
                helper.make_node("Cast", [chosen], [name], to=helper.np_dtype_to_tensor_dtype(dtypes[name])),
            ]
            graph.input.append(helper.make_tensor_value_info(own.replaces, TensorProto.BOOL, None))
            graph.input.append(helper.make_tensor_value_info(own.values, wide_type, None))
    graph.node.extend(added)
    if added and "" not in ir.opsets_of(model):
        model.opset_import.append(helper.make_opsetid("", 13))
    return inputs


def error_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The type in which a tensor's error is given. onnxruntime's Where takes few."""
    return dtype if dtype == np.float64 else np.dtype(np.float32 if is_float(dtype) else np.int64)


def _names(model: ModelProto) -> ir.Names:
    return ir.Names(ir.tensor_names(ir.read_body(model.graph)))
