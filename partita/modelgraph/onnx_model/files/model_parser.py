"""Turns a file into a ModelProto whose large weights stay on disk. The content tells the format, never the name."""

import copy
import json
import re
from itertools import accumulate
from pathlib import Path

import onnx.parser
from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto

from partita.basics import text_files
from partita.basics.errors import InputError, printable, quoted
from partita.modelgraph.onnx_model.files import weight_store, wire

MAX_TEXT_BYTES = 256 << 20

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*', re.DOTALL)
_PROTOBUF_TEXT = re.compile(r"\s*(?:ir_version|producer_name|graph|opset_import)\s*[:{]")
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"),
    (0, b"\x1f\x8b", "a gzip archive"),
    (0, b"\x89HDF", "an HDF5 file"),
    (0, b"GGUF", "a GGUF file"),
    (0, b"\x80\x02", "a Python pickle"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (4, b"ORTM", "in onnxruntime's ORT format"),
    (8, b'{"', "a safetensors file"),
)


def load(path: Path, follow_links: bool) -> tuple[ModelProto, weight_store.WeightStore]:
    """Parse a model file, and check every weight against the file that holds it."""
    store = weight_store.WeightStore(path, follow_links)
    try:
        model = _parse(path)
    except OSError as error:
        raise weight_store.unreadable(path, error) from None
    if not model.HasField("graph") or not model.opset_import or not model.ir_version:
        lacks = "graph" if not model.HasField("graph") else "opset_import" if model.ir_version else "ir_version"
        message = f"The model has no {lacks}. The file is truncated, or not ONNX: copy or export it again."
        raise InputError("not-onnx", message, "model")
    for tensor in weight_store.tensors_in(model):
        store.adopt(tensor)
    return model, store


def save_copy(model: object, path: Path) -> None:
    """Save a caller's ModelProto without changing it."""
    if not isinstance(model, ModelProto):
        message = (
            f"The model should be a path, an onnx.ModelProto or a JSON graph's dict, not a {type(model).__name__}."
        )
        raise InputError("bad-model", message, "model")
    if any(
        isinstance(tensor, TensorProto) and weight_store.is_stored(tensor) for tensor in weight_store.tensors_in(model)
    ):
        message = "The model's external data is not loaded, and a ModelProto doesn't say where it is. Give its path."
        raise InputError("missing-external-data", message, "model")
    try:
        fits = model.ByteSize() <= onnx.checker.MAXIMUM_PROTOBUF
    except EncodeError:
        fits = False
    # Moving the weights to external data changes the model that is saved.
    onnx.save_model(
        model if fits else copy.copy(model), path, "protobuf", save_as_external_data=not fits, location="data"
    )


def _parse(path: Path) -> ModelProto:
    with path.open("rb") as file:
        head, size = file.read(512), file.seek(0, 2)
        if not head:
            raise _not_onnx(path, "it is empty")
        if head.startswith(weight_store.LFS_POINTER):
            raise weight_store.lfs_pointer("The model file")
        for offset, mark, what in _OTHER_FORMATS:
            if head.startswith(mark, offset) and head[0] != 8:
                raise _not_onnx(path, f"it is {what}")
        if head[0] != 8 and not _CONTROL.search(head.decode(json.detect_encoding(head), "replace")):
            return _parse_text(path, text_files.decode(text_files.read_bytes(path, "model", MAX_TEXT_BYTES), "model"))
        try:
            return ModelProto.FromString(wire.without_weights(file, size))
        except (wire.MalformedError, DecodeError) as error:
            if isinstance(error, wire.TooDeepError) or "depth" in str(error).lower():
                raise _too_deep() from None
            # ONNX files start with their IR version, which is field 1.
            if isinstance(error, wire.TruncatedError) and head[0] == 8:
                message = (
                    f"The model file is truncated: it ends early, after {size:,} bytes. Copy or download it again."
                )
                raise InputError("truncated-model", message, "model") from None
            raise _not_onnx(path, "it is damaged, nested over 30 graphs deep, or in another format") from None


def _parse_text(path: Path, source: str) -> ModelProto:
    code = _STRINGS_AND_COMMENTS.sub('""', source)
    # ONNX's parser recurses without a limit.
    depths = accumulate(1 if bracket in "({[" else -1 for bracket in re.findall(r"[(){}\[\]]", code))
    if max(depths, default=0) > text_files.MAX_NESTING:
        raise _too_deep()
    is_protobuf = _PROTOBUF_TEXT.match(code.lstrip('"\n '))
    if not is_protobuf and "=>" not in code:
        is_page = code.lstrip()[:9].lower().startswith(("<!doctype", "<html"))
        raise _not_onnx(
            path, "it is a web page" if is_page else "it is text, but neither ONNX's text form nor a JSON graph"
        )
    try:
        return text_format.Parse(source, ModelProto()) if is_protobuf else onnx.parser.parse_model(source)
    except (onnx.parser.ParseError, text_format.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        lines = (line if len(line) < 200 else f"{line[:200]}..." for line in detail.splitlines())
        message = f"The model's ONNX text is malformed. {printable(' '.join(lines)[:600])}"
        raise InputError("bad-onnx-text", message, "model") from None


def _not_onnx(path: Path, why: str) -> InputError:
    message = f"{quoted(path.name)} is not an ONNX model: {why}. Give an .onnx file, ONNX's text form or a JSON graph."
    return InputError("not-onnx", message, "model")


def _too_deep() -> InputError:
    return InputError("too-deep", "The model nests graphs or types over 30 levels deep. Flatten it.", "model")
