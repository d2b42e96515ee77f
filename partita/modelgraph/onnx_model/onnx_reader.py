"""Reads an ONNX file."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from partita.basics.progress import Progress, no_progress
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.body_names import without_shadowing
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.loaded_model import OnnxModel, load_model
from partita.modelgraph.onnx_model.typed_model import TypedModel


def read_onnx(path: Path, options: ReadOptions, progress: Progress = no_progress) -> OnnxModel:
    """Parse the file and run the passes, while a thread hashes the file."""
    progress("reading", None)
    proto, store = load(path, options.follow_links)
    model = without_shadowing(ir.read_model(proto, store, options.max_nodes))
    return load_model(TypedModel.of(model, options), _in_background(store.digest))


def external_data_files(path: Path, follow_links: bool = True) -> dict[str, Path]:
    """Return the files that a model's weights are in, by their location relative to the model."""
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
