"""The inputs that a model is timed on. A table is keyed by shapes, so they must have the shapes that the graph has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from partita.basics.errors import InputError
from partita.execution.profiler.profiling_bundles import CustomOps, ProfilingBundle
from partita.execution.verification.whole_model import WholeModel
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.runtime.runtime_settings import Runtime


def open_shapes(graph: Graph, feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes that `feed` gives to the inputs whose shapes the graph leaves open."""
    tensors = [graph.tensors[name] for name in graph.inputs]
    return {
        tensor.name: value.shape
        for tensor in tensors
        if tensor.kind == "tensor" and not tensor.is_static and isinstance(value := feed.get(tensor.name), np.ndarray)
    }


def working_feed(
    graph: Graph, uncut: ProfilingBundle, runtime: Runtime, custom_ops: CustomOps, given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The given inputs, checked, or else made-up ones. The model has run on them."""
    (subgraph,) = uncut.plan.subgraphs
    whole = WholeModel(EditableModel(uncut.folder / str(subgraph.file)), uncut.plan, runtime, custom_ops)
    if given is None:
        try:
            return whole.made_up({name: graph.tensors[name].assumed_shape for name in graph.inputs})
        except InputError as error:
            if not graph.assumed_dimensions:
                raise
            message = f"{error} Or fix its open dimensions with --shape or --dim."
            raise InputError(error.code, message, error.field) from None
    unread = set(graph.inputs) - set(uncut.plan.inputs)
    feed = whole.feed({name: value for name, value in given.items() if name not in unread})
    whole.run(feed)
    return feed
