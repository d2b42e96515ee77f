"""Reads devices from a path, an upload or parsed JSON, and expands presets and operator files into `ops`."""

import os
import re
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.basics.field_types import is_visible
from partita.basics.text_files import decode, parse_json, read_bytes
from partita.basics.validation import validated
from partita.devices.number_types import ComputesIn, provider_computes_in
from partita.devices.op_files.op_lists import OpList, parse_op_list
from partita.devices.plain_yaml import parse_yaml
from partita.devices.presets import preset_ops, preset_options, read_preset
from partita.devices.rules import OpEntry
from partita.devices.spec import MAX_CAVEATS, PRESET_NAMES, Device, DeviceList, preset_hint
from partita.runtime.runtime_settings import Runtime

MAX_FILE_BYTES = 16 * 2**20

_FIELD = "devices"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# A comment as editors allow it in JSON. A string is matched too, so that nothing in it is taken for one.
_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?<![^\s,\[\]{}"\d])(//[^\n]*|/\*[\s\S]*?(?:\*/|\Z))')


def load_devices(source: str) -> DeviceList:
    """Loads the devices that a command line names by a path or a preset. A preset wins: write ./nnapi for a file."""
    if source.strip().lower() in PRESET_NAMES:
        return devices_from(source)
    if not os.path.lexists(source) and re.fullmatch(r"[\w -]*", source):
        message = f"{quoted(source)} is neither a devices file nor a preset.{preset_hint(source)}"
        raise InputError("unknown-preset", message, _FIELD)
    path = Path(source)
    return _validate_and_expand(_parse_yaml_or_json(read_bytes(path, _FIELD, MAX_FILE_BYTES)), path.parent)


def parse_devices(data: bytes) -> DeviceList:
    """Parses the devices in an upload, which is YAML, JSON or a preset's name. It opens no file that they name."""
    if len(data) > MAX_FILE_BYTES:
        message = f"The devices file is over the limit of {MAX_FILE_BYTES:,} bytes. Is it the right file?"
        raise InputError("too-large", message, _FIELD)
    return _validate_and_expand(_parse_yaml_or_json(data), None)


def devices_from(data: Any) -> DeviceList:
    """Validates devices in parsed JSON: a list, an object with `devices`, or a preset's name. It opens no file."""
    return _validate_and_expand(data, None)


def _parse_yaml_or_json(data: bytes) -> Any:
    text = decode(data, _FIELD)
    uncommented = _STRING_OR_COMMENT.sub(_keep_string, text) if "//" in text or "/*" in text else text
    if not _JSON_START.match(uncommented):
        return parse_yaml(text, _FIELD)
    text = uncommented
    try:
        return parse_json(text, _FIELD)
    except InputError as json_fault:
        # YAML's flow style looks like JSON, and allows comments and trailing commas.
        try:
            return parse_yaml(text, _FIELD)
        except InputError:
            raise json_fault from None


def _keep_string(match: re.Match[str]) -> str:
    """A string as it is, or blanks in place of a comment, so that errors keep their lines and columns."""
    return re.sub(r"[^\n]", " ", match[1]) if match[1] else match[0]


def _validate_and_expand(data: Any, folder: Path | None) -> DeviceList:
    """`folder` is what an `ops_file` is relative to. Without one, no device may have an `ops_file`."""
    listed = validated(DeviceList, _in_full_form(data), _FIELD, "The devices file")
    return DeviceList(devices=[_expanded(device, folder) for device in listed.devices])


def _in_full_form(data: Any) -> Any:
    """Turns the short forms of a devices file, a bare list or a preset's name, into `{"devices": [...]}`."""
    if isinstance(data, dict) and isinstance(data.get("devices"), str) and len(data) == 1:
        data = data["devices"]
    if isinstance(data, str):
        name = data.strip().lower()
        if name not in PRESET_NAMES:
            message = f"{quoted(data, 60)} is neither a list of devices nor a preset.{preset_hint(data)}"
            raise InputError("unknown-preset", message, _FIELD)
        return {"devices": [{"name": name, "preset": name}, {"name": "cpu", "ops": "*"}]}
    if isinstance(data, list):
        return {"devices": data}
    if not isinstance(data, dict) or ("name" in data and "devices" not in data):
        found = "is empty" if data is None else "holds no list of devices"
        message = f'The devices file {found}. The shortest is: devices: [{{name: cpu, ops: "*"}}]'
        raise InputError("bad-devices", message, _FIELD)
    # Editors find the schema by "$schema"; "x-" keys hold YAML anchors, as in Compose files.
    return {key: value for key, value in data.items() if key != "$schema" and not str(key).startswith("x-")}


def _expanded(device: Device, folder: Path | None) -> Device:
    """The device with the operators of its preset and its `ops_file` moved into `ops`."""
    more: list[OpEntry] = []
    update: dict[str, Any] = {"preset": None, "ops_file": None}
    if device.preset:
        more += preset_ops(device.preset)
        if defaults := preset_options(device.preset, device.runtime.provider):
            update["runtime"] = device.runtime.model_copy(update={"options": defaults | device.runtime.options})
        for name in {"static_shapes_only", "max_ir_version"} - device.model_fields_set:
            update[name] = getattr(read_preset(device.preset), name)
    if device.ops_file is not None:
        listed = _ops_file(device.name, device.ops_file, folder)
        more += listed.entries
        update["ops_from_file"] = listed.entries
        update["caveats"] = [*listed.caveats(device.ops_file), *device.caveats][:MAX_CAVEATS]
    if device.is_answered and device.runtime.strict is None:
        update["runtime"] = device.runtime.model_copy(update={"strict": True})
    if device.computes_in is None:
        update["computes_in"] = _default_computes_in(device.preset, update.get("runtime", device.runtime))
    return device.model_copy(update={**update, "ops": "*" if device.ops == "*" else [*more, *device.ops]})


def _default_computes_in(preset: str | None, runtime: Runtime) -> ComputesIn | None:
    """A known provider has the say, since its options choose the processor. A preset speaks for any other."""
    known = provider_computes_in(runtime)
    if known is not None:
        return known or None
    return read_preset(preset).computes_in if preset else None


def _ops_file(device: str, name: str, folder: Path | None) -> OpList:
    if folder is None:
        message = f"Device {quoted(device)} has an ops_file, which works only on the command line."
        raise InputError("ops-file-refused", f"{message} List its operators under ops.", _FIELD)
    if not is_visible(name):
        raise InputError("bad-devices", f"The ops_file {quoted(name)} is not a path.", _FIELD)
    path = folder / name
    return parse_op_list(decode(read_bytes(path, "ops_file", MAX_FILE_BYTES), "ops_file"), str(path))
