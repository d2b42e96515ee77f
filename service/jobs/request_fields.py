"""The fields of a partition request, from a form or from JSON. Options and gates bring their own names."""

import hashlib
import json
import typing
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel

from partita.analysis.gates.gate_checks import Gates
from partita.analysis.sweeps.grid import SweepOptions
from partita.api.client.upload_names import bare_digest, upload_digest
from partita.api.options import Options
from partita.basics.errors import InputError, did_you_mean, quoted
from partita.basics.text_files import FILE_NAME, decode, parse_json
from partita.basics.validation import validated
from partita.bundles.plan_file import parse_plan
from partita.devices.cost_tables import CostLayers, CostTable, cost_table_from, parse_cost_table
from partita.devices.devices_file import devices_from, parse_devices
from partita.devices.spec import DeviceList
from partita.planning.plan import Plan
from partita.service.jobs.upload import MAX_PARTS, Part, Upload

_Model = TypeVar("_Model", bound=BaseModel)
_SETTINGS = {**Options.model_fields, **Gates.model_fields, **SweepOptions.model_fields}
_FILES = ("devices", "costs", "preferred_costs", "fallback_costs", "baseline")
FIELD_NAMES = ("model", *_FILES, *_SETTINGS)
_HINTS = {
    "graph": " In a form, send a JSON graph as the model: -F model=@graph.json.",
    **dict.fromkeys(("inputs", "outputs", "nodes"), ' A graph goes inside the body: {"graph": ..., "devices": ...}.'),
}
_REPEATED = {"costs", *(name for name, field in _SETTINGS.items() if typing.get_origin(field.annotation) is list)}


class Fields:
    """A form's values are bytes, and JSON's are whatever was parsed. Blank text and null count as absent."""

    def __init__(self, upload: Upload, folder: Path) -> None:
        self._model_files = upload.model_files
        values = _json_body(upload, folder) if upload.encoding == "json" else _form_values(upload, folder)
        self._values = {name: value for name, value in values.items() if value is not None}
        known = [*FIELD_NAMES, "graph" if upload.encoding == "json" else "data"]
        for name in self._values:
            if name not in known:
                hint = _HINTS.get(name) or did_you_mean(name, known) or " /docs lists the fields."
                raise InputError("unknown-field", f"There is no field {quoted(name)}.{hint}", name[:200])
        for name in (*_FILES, "partition_config"):
            _refuse_file_names(self._values.get(name), name)
        self.graph: dict[str, Any] | None = self._values.get("graph")
        if not isinstance(self.graph, dict | None):
            raise InputError("bad-graph", "The graph should be an object with inputs, outputs and nodes.", "graph")

    def stored_model(self) -> str | None:
        """The digest that names the model. None if its file came with the request."""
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
        return self._settings(Options, "The options")

    def gates(self) -> Gates:
        return self._settings(Gates, "The gates")

    def vary(self) -> list[str]:
        return self._settings(SweepOptions, "The options").vary

    def costs(self) -> CostLayers:
        tables = self._values.get("costs", [])
        preferred, fallback = (self._values.get(name) for name in ("preferred_costs", "fallback_costs"))
        return CostLayers(
            preferred=None if preferred is None else _cost_table(preferred, "preferred_costs"),
            tables=tuple(_cost_table(table, "costs") for table in (tables if isinstance(tables, list) else [tables])),
            fallback=None if fallback is None else _cost_table(fallback, "fallback_costs"),
        )

    def baseline(self) -> Plan | None:
        given = self._values.get("baseline")
        if given is None:
            return None
        return parse_plan(given if isinstance(given, bytes) else json.dumps(given).encode(), "baseline")

    def _settings(self, model: type[_Model], what: str) -> _Model:
        given = {name: _as_text(value, name) for name, value in self._values.items() if name in model.model_fields}
        return validated(model, given, None, what)


def _refuse_file_names(given: Any, field: str) -> None:
    for value in given if isinstance(given, list) and field == "costs" else [given]:
        text = value[:300].decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and FILE_NAME.fullmatch(text):
            message = f"{field} holds the name {quoted(text)}, and the server reads no path. Send the file's content."
            raise InputError("file-expected", f"{message} With curl: -F {field}=@FILE.", field)


def _as_text(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_as_text(item, name) for item in value]
    if not isinstance(value, bytes):
        return value
    # A file's blank lines count in the line numbers that errors give.
    return decode(value, name) if name == "partition_config" else decode(value, name).strip()


def _cost_table(given: Any, field: str) -> CostTable:
    return parse_cost_table(given, field) if isinstance(given, bytes) else cost_table_from(given, field)


def _json_body(upload: Upload, folder: Path) -> dict[str, Any]:
    body = parse_json(decode(upload.parts[0].read(folder), "request"), "request")
    if not isinstance(body, dict):
        raise InputError("bad-json", 'The body should be an object: {"graph": {...}, "devices": [...]}.')
    return body


def _form_values(upload: Upload, folder: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for part in upload.parts if upload.encoding == "multipart" else _urlencoded(upload.parts[0].read(folder)):
        if not part.size and not part.is_file:
            # A build's unset variable must not turn its gate off.
            if part.name in (*Gates.model_fields, "baseline"):
                raise InputError("bad-option", f"{part.name} is empty. Give it a value, or leave it out.", part.name)
            continue
        if part.name in _REPEATED:
            values.setdefault(part.name, []).append(part.read(folder))
        elif part.name in values:
            raise InputError("repeated-field", f"The field {quoted(part.name)} comes twice. Send it once.", part.name)
        else:
            values[part.name] = part.read(folder)
    return values


def _urlencoded(body: bytes) -> list[Part]:
    try:
        # Latin-1 keeps each byte as it is, for `decode` to judge.
        pairs = parse_qsl(body.decode("latin-1"), keep_blank_values=True, encoding="latin-1", max_num_fields=MAX_PARTS)
    except ValueError:
        raise InputError("too-large", f"The form has over {MAX_PARTS:,} fields. Send JSON.") from None
    return [Part(name=name, size=len(value), content=value.encode("latin-1")) for name, value in pairs]
