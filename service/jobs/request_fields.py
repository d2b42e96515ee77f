"""The fields of a partition request, from a form or from JSON: the model, the devices and the declared options."""

import hashlib
import json
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from partita.analysis.gates.gate_options import Gates
from partita.analysis.sweeps.sweep_options import Axes, SweepOptions
from partita.api.client.upload_names import bare_digest, upload_digest
from partita.api.options import Options
from partita.api.sweep import sweep_defaults
from partita.basics.errors import InputError, did_you_mean, quoted
from partita.basics.options.declaration import declared_options
from partita.basics.options.parsing import parse_options
from partita.basics.options.syntax import File
from partita.basics.text_files import FILE_NAME, decode, parse_json
from partita.devices.devices_file import devices_from, parse_devices
from partita.devices.spec import DeviceList
from partita.service.jobs.upload import MAX_PARTS, Part, Upload

DECLARED_FIELDS = declared_options(Options) | declared_options(Gates) | declared_options(SweepOptions)
FIELD_NAMES = ("model", "devices", *DECLARED_FIELDS)
_FILES = ("devices", *(name for name, option in DECLARED_FIELDS.items() if option.syntax.is_file))
_HINTS = {
    "graph": " In a form, send a JSON graph as the model: -F model=@graph.json.",
    **dict.fromkeys(("inputs", "outputs", "nodes"), ' A graph goes inside the body: {"graph": ..., "devices": ...}.'),
}
_REPEATED = {name for name, option in DECLARED_FIELDS.items() if option.is_repeated}


class Fields:
    """The fields of one upload, each parsed when it is asked for. Blank text and null count as absent."""

    def __init__(self, upload: Upload, folder: Path) -> None:
        self._model_files = upload.model_files
        values = _json_body(upload, folder) if upload.encoding == "json" else _form_values(upload, folder)
        self._values = {name: value for name, value in values.items() if value is not None}
        known = [*FIELD_NAMES, "graph" if upload.encoding == "json" else "data"]
        for name in self._values:
            if name not in known:
                hint = _HINTS.get(name) or did_you_mean(name, known) or " /docs lists the fields."
                raise InputError("unknown-field", f"There is no field {quoted(name)}.{hint}", name[:200])
        for name in _FILES:
            _refuse_file_names(self._values.get(name), name)
        self.graph: dict[str, Any] | None = self._values.get("graph")
        if not isinstance(self.graph, dict | None):
            raise InputError("bad-graph", "The graph should be an object with inputs, outputs and nodes.", "graph")

    def stored_model(self) -> str | None:
        """The digest by which the request names a stored model, or None if the model came with the request."""
        named = self._values.get("model")
        if self._model_files or self.graph is not None:
            if named is None:
                return None
            raise InputError("bad-model", "The request has two models. Send a file or graph, or a digest.", "model")
        if named is None:
            message = "The request has no model. Send one with -F model=@m.onnx, or as `graph` in a JSON body."
            raise InputError("missing-field", message, "model")
        text = named[:200].decode(errors="replace") if isinstance(named, bytes) else str(named)
        digest = bare_digest(text)
        if digest is None:
            raise InputError(
                "bad-model",
                f"The model {quoted(text, 80)} is neither a file nor the digest of a stored model. "
                "With curl, a file takes an @: -F model=@m.onnx.",
                "model",
            )
        return digest

    def sent_model(self) -> str:
        """The digest of the files or the graph that came with the request."""
        if self._model_files:
            return upload_digest(self._model_files)
        return hashlib.sha256(json.dumps(self.graph).encode()).hexdigest()

    def devices(self) -> DeviceList:
        given = self._values.get("devices")
        if given is None:
            message = "The request has no devices. Send a file or a preset's name: -F devices=nnapi."
            raise InputError("missing-field", message, "devices")
        return parse_devices(given) if isinstance(given, bytes) else devices_from(given)

    def options(self) -> Options:
        defaults = sweep_defaults(self.gates()) if self.vary() else {}
        return parse_options(Options, defaults | self._values)

    def gates(self) -> Gates:
        return parse_options(Gates, self._values, "The gates")

    def vary(self) -> Axes:
        return parse_options(SweepOptions, self._values)["vary"]


def _refuse_file_names(given: Any, field: str) -> None:
    for value in given if isinstance(given, list) and field in _REPEATED else [given]:
        text = value[:300].decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and FILE_NAME.fullmatch(text):
            message = f"{field} holds the name {quoted(text)}, and the server reads no path. Send the file's content."
            raise InputError("file-expected", f"{message} With curl: -F {field}=@FILE.", field)


def _json_body(upload: Upload, folder: Path) -> dict[str, Any]:
    body = parse_json(decode(upload.parts[0].read(folder), "request"), "request")
    if not isinstance(body, dict):
        raise InputError("bad-json", 'The body should be an object: {"graph": {...}, "devices": [...]}.')
    return body


def _form_values(upload: Upload, folder: Path) -> dict[str, Any]:
    """Each field's text, or a file's bytes. A field that may be repeated has a list of them."""
    values: dict[str, Any] = {}
    for part in upload.parts if upload.encoding == "multipart" else _urlencoded(upload.parts[0].read(folder)):
        if not part.size and not part.is_file:
            # A build's unset variable must not turn its gate off.
            if part.name in declared_options(Gates):
                raise InputError("bad-option", f"{part.name} is empty. Give it a value, or leave it out.", part.name)
            continue
        content = part.read(folder)
        value = _form_value(part, content) if part.name in DECLARED_FIELDS else content
        if part.name in _REPEATED:
            values.setdefault(part.name, []).append(value)
        elif part.name in values:
            raise InputError("repeated-field", f"The field {quoted(part.name)} comes twice. Send it once.", part.name)
        else:
            values[part.name] = value
    return values


def _form_value(part: Part, content: bytes) -> Any:
    syntax = DECLARED_FIELDS[part.name].syntax
    return syntax.uploaded(part.file_name, content) if isinstance(syntax, File) else decode(content, part.name).strip()


def _urlencoded(body: bytes) -> list[Part]:
    try:
        # Latin-1 keeps each byte as it is, for `decode` to judge.
        pairs = parse_qsl(body.decode("latin-1"), keep_blank_values=True, encoding="latin-1", max_num_fields=MAX_PARTS)
    except ValueError:
        raise InputError("too-large", f"The form has over {MAX_PARTS:,} fields. Send JSON.") from None
    return [Part(name=name, size=len(value), content=value.encode("latin-1")) for name, value in pairs]
