"""The ways in: an ONNX file's model, digest and external data."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from modelgraph.model import ReadOptions
from modelgraph.onnx_model.loading import load
from modelgraph.onnx_model.model import OnnxModel
from modelgraph.onnx_model.program import read_program
from modelgraph.progress import Progress, no_progress


def read_onnx(path: Path, options: ReadOptions, progress: Progress = no_progress) -> OnnxModel:
    progress("reading", None)
    proto, store = load(path, options.follow_links)
    program = read_program(proto, store, options.max_nodes)
    return OnnxModel(program, options, _in_background(store.digest))


def onnx_digest(path: Path, follow_links: bool) -> str:
    return load(path, follow_links)[1].digest()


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
