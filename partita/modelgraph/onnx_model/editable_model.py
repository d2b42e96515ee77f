"""ONNX files that are changed in memory before they load, with any external weights left on disk."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import nodes_between
from partita.modelgraph.onnx_model.faulty_optimizers import faulty_optimizers
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.files.weight_store import WeightStore, extent_of, is_stored, tensors_in
from partita.modelgraph.onnx_model.files.wire import refer
from partita.modelgraph.onnx_model.protos import all_graphs, all_nodes
from partita.modelgraph.onnx_model.random_operators import give_seed, may_be_random
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session, path_text, read_data_from


class EditableModel:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.proto, store = load(path, follow_links=True)
        _make_loadable(self.proto)
        self.data_folder = _relocate_data(self.proto, store)

    def point_to_data(self, options: Any) -> None:
        """Tells a session that is made from bytes where the external data and compiled binaries are."""
        if any(node.op_type == "EPContext" for node in self.nodes()):
            options.add_session_config_entry("ep.context_file_path", path_text(self._path.absolute()))
        if self.data_folder:
            read_data_from(self.data_folder, options)

    def open(
        self,
        runtime: Runtime,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        adjust: Callable[[Any], None] | None = None,
        alone: bool = False,
        disabled_optimizers: Sequence[str] = (),
    ) -> Any:
        """A session, as `open_session` makes it, without the optimizers that would fail on this model."""

        def adjusted(options: Any) -> None:
            self.point_to_data(options)
            if adjust:
                adjust(options)

        disabled = [*disabled_optimizers, *faulty_optimizers(self.proto)]
        return open_session(self.proto.SerializeToString(), runtime, custom_ops, adjusted, alone, disabled)

    def nodes(self) -> Iterator[onnx.NodeProto]:
        """Every node, with those in bodies and functions."""
        return all_nodes(self.proto)

    def seed(self) -> list[str]:
        """Gives a seed to each random node that has none, and returns the random operators."""
        nodes = [node for node in self.nodes() if may_be_random(node)]
        for node in nodes:
            give_seed(node)
        return sorted({node.op_type for node in nodes})

    def hide_sizes(self) -> None:
        """Keeps onnxruntime from inferring sizes: no shape is declared, and no vector or scalar counts as constant."""
        graph = self.proto.graph
        weights = {weight.name for weight in graph.initializer}
        for each in all_graphs(self.proto):
            del each.value_info[:]
        for value in (*graph.input, *graph.output):
            if value.type.HasField("tensor_type") and value.name not in weights:
                value.type.tensor_type.ClearField("shape")
        inputs = {value.name for value in graph.input}
        graph.input.extend(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            for weight in graph.initializer
            if len(weight.dims) <= 1 and weight.name not in inputs
        )

    def expose(self, names: set[str]) -> None:
        """Makes outputs of those of these tensors that a node of the main graph makes."""
        graph = self.proto.graph
        made = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
        graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in sorted(names & made))


def keep_only(model: onnx.ModelProto, outputs: Collection[str], given: Sequence[onnx.ValueInfoProto] = ()) -> None:
    """Makes these tensors the only outputs, and removes the nodes, weights and inputs that they don't need.

    The tensors in `given` are inputs afterwards. One that is an input already stays as it is declared.
    """
    graph, inputs = model.graph, {each.name: each for each in given}
    nodes = nodes_between(ir.read_body(graph), inputs, outputs)
    needed = {*outputs, *(name for node in nodes for name in node.reads)}
    inputs |= {each.name: each for each in graph.input if each.name in needed or each.name in inputs}
    constants = [node for node in graph.node if node.op_type == "Constant" and node.output[0] in needed]
    declared = {each.name: each for each in (*graph.value_info, *graph.output)}
    parts = onnx.GraphProto(
        node=[*constants, *(node.proto for node in nodes)],
        input=inputs.values(),
        output=[declared.get(name) or onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        value_info=[each for each in graph.value_info if each.name not in inputs],
    )
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(parts)
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]


def _make_loadable(model: onnx.ModelProto) -> None:
    """Clears repeated node names, which onnxruntime refuses, and dimensions named "?", which it takes to be equal."""
    graphs = all_graphs(model)
    for body in [*(graph.node for graph in graphs), *(function.node for function in model.functions)]:
        seen = set()
        for node in body:
            if node.name in seen:
                node.ClearField("name")
            seen.add(node.name)
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info):
            declared = value.type
            while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
                declared = getattr(declared, kind).elem_type
            for dimension in declared.tensor_type.shape.dim:
                if dimension.dim_param in ("?", "-1"):
                    dimension.ClearField("dim_param")


def _relocate_data(model: onnx.ModelProto, store: WeightStore) -> str | None:
    """Reads in the weights of the model's own file, and points the others at their real files in the folder returned.

    onnxruntime refuses a link that leaves the model's folder, and Bazel and the Hugging Face cache make those.
    """
    real = {location: path.resolve() for location, path in store.data_files.items()}
    folder = os.path.commonpath([file.parent for file in real.values()]) if real else ""
    for tensor in tensors_in(model):
        if isinstance(tensor, onnx.TensorProto) and is_stored(tensor):
            location, offset, length = extent_of(tensor)
            if location in real:
                refer(tensor, real[location].relative_to(folder).as_posix(), offset, length)
            else:
                store.embed(tensor)
    return folder or None
