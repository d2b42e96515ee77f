"""Reads a model of either kind. Its content tells which, since an upload has no file name to go by."""

import json
import stat
from pathlib import Path

from partita.basics.errors import InputError, quoted
from partita.basics.progress import Progress
from partita.modelgraph.json_graph import json_graph_digest, read_json_graph
from partita.modelgraph.model import Model, ReadOptions

_SNIFFED_BYTES = 4096


def read_model(path: Path, options: ReadOptions, progress: Progress) -> Model:
    if is_json_graph(path):
        return read_json_graph(path, options)
    from partita.modelgraph.onnx_model.onnx_reader import read_onnx

    return read_onnx(path, options, progress)


def model_digest(path: Path, follow_links: bool) -> str:
    """`Model.digest`, without building the graph."""
    if is_json_graph(path):
        return json_graph_digest(path)
    from partita.modelgraph.onnx_model.onnx_reader import onnx_digest

    return onnx_digest(path, follow_links)


def is_json_graph(path: Path) -> bool:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            message = f"The model {quoted(str(path))} is not a plain file. Give the path of a .onnx or .json file."
            raise InputError("unreadable-file", message, "model")
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
    except OSError as error:
        message = f"Can't read the model file {quoted(str(path))}: {error.strerror}. Check the path."
        raise InputError("unreadable-file", message, "model") from None
    # No ONNX file starts so: it opens with its IR version, a byte of 8.
    return start.decode(json.detect_encoding(start), "replace").lstrip("\ufeff \t\r\n\u00a0")[:1] in ("{", "[")
