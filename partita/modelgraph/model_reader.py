"""Reads a model of either kind. Its content tells which, since an upload has no file name to go by."""

import json
import stat
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.basics.progress import Progress
from partita.modelgraph.json_graph import read_json_graph
from partita.modelgraph.model import Model, ReadOptions

_SNIFFED_BYTES = 4096


def read_model(source: Path | dict[str, Any], options: ReadOptions, progress: Progress) -> Model:
    """Read a model from a file, or from a JSON graph that is already parsed."""
    if isinstance(source, dict) or is_json_graph(source):
        return read_json_graph(source, options)
    from partita.modelgraph.onnx_model.onnx_reader import read_onnx

    return read_onnx(source, options, progress)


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
