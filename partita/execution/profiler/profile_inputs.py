"""The inputs that a model is timed on. A table is keyed by shapes, so they must have the shapes that the graph has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from partita.basics.errors import InputError, PartitaError
from partita.execution.feeds import FeedChecker
from partita.execution.loaded_piece import load_fault
from partita.execution.profiler.trial_bundles import CustomOps, TrialBundle
from partita.execution.verification.made_up_inputs import inputs_of, working_inputs
from partita.modelgraph.graph import Graph
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import cause_of, open_session, run_options
from partita.runtime.values import Caller, for_session


def open_shapes(graph: Graph, feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes that `feed` gives to the inputs whose shapes the graph leaves open."""
    tensors = [graph.tensors[name] for name in graph.inputs]
    return {
        tensor.name: value.shape
        for tensor in tensors
        if tensor.kind == "tensor" and not tensor.is_static and isinstance(value := feed.get(tensor.name), np.ndarray)
    }


def working_feed(
    graph: Graph, uncut: TrialBundle, runtime: Runtime, custom_ops: CustomOps, given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`given`, checked, or else made-up inputs. The model has run on them."""
    (subgraph,) = uncut.plan.subgraphs
    try:
        session = open_session(uncut.folder / str(subgraph.file), runtime, custom_ops)
    except PartitaError:
        raise
    except Exception as error:
        raise InputError("bad-model", f"onnxruntime can't load the model: {load_fault(error)}", "model") from None
    call = Caller(session)

    def attempt(feed: Mapping[str, Any]) -> None:
        call({name: for_session(feed[name]) for name in subgraph.input_names}, run_options())

    if given is None:
        shapes = {name: graph.tensors[name].assumed_shape for name in graph.inputs}
        try:
            return working_inputs(inputs_of(session, shapes), attempt, graph.fixed_values)
        except InputError as error:
            if not graph.assumed_dimensions:
                raise
            message = f"{error} Or fix its open dimensions with --shape or --dim."
            raise InputError(error.code, message, error.field) from None
    unread = set(graph.inputs) - set(uncut.plan.inputs)
    values = FeedChecker(uncut.plan).checked({name: value for name, value in given.items() if name not in unread})
    feed = dict(zip(uncut.plan.inputs, values, strict=True))
    try:
        attempt(feed)
    except Exception as error:
        message = f"The model fails on these inputs: {cause_of(error)} Give inputs that it runs on."
        raise InputError("bad-input", message, "inputs") from None
    return feed
