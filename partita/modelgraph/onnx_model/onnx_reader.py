"""The ways in: an ONNX file's model, digest and external data."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from partita.basics.progress import Progress, no_progress
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.body_names import without_shadowing
from partita.modelgraph.onnx_model.diagnoses import misfit
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.fixed_inputs import given_types, input_infos
from partita.modelgraph.onnx_model.loaded_model import Context, OnnxModel
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.open_sizes import check_stated_sizes


def read_onnx(path: Path, options: ReadOptions, progress: Progress = no_progress) -> OnnxModel:
    progress("reading", None)
    proto, store = load(path, options.follow_links)
    model = without_shadowing(ir.read_model(proto, store, options.max_nodes))
    return _read(model, _in_background(store.digest), options)


def _read(model: ir.Model, digest: Callable[[], str], options: ReadOptions) -> OnnxModel:
    inputs, values = input_infos(model, options)
    given = given_types(model, options.types)
    context = Context(options, inputs, given, SchemaInference(), digest, partial(_read, model, digest))
    loaded = OnnxModel(model.with_nodes(model.graph.nodes, model.graph.constants | values, {}), context)
    if loaded.failures and (options.shapes or options.dims or options.values):
        # A node that fails without the settings too is not their fault.
        unfixed = replace(context, options=ReadOptions(), inputs=input_infos(model, ReadOptions())[0])
        failing_anyway = unfixed.simplify(model)[1].failing_nodes()
        for name, failure in loaded.failures.items():
            if name not in failing_anyway:
                raise misfit(loaded.graph, name, failure, options)
    check_stated_sizes(loaded.graph, options)
    return loaded


def external_data_files(path: Path, follow_links: bool = True) -> dict[str, Path]:
    """The files that a model's weights are in, by their location relative to the model."""
    return load(path, follow_links)[1].data_files


def _in_background(work: Callable[[], str]) -> Callable[[], str]:
    # A daemon, so that a command that fails needn't wait for gigabytes to be hashed.
    future: Future[str] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hash-model", daemon=True).start()
    return future.result
