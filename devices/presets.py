"""Presets: what known devices support.

Each is one file in `preset_files`. docs/contributing/device-support.md describes the format.
"""

import importlib.util
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.basics.field_types import Spec
from partita.devices.op_files.op_lists import parse_op_list
from partita.devices.plain_yaml import parse_yaml
from partita.devices.rules import OpEntry, OpRule, as_yaml, operator_of
from partita.devices.spec import PRESET_FOLDER, PRESET_NAMES, Device, preset_hint

_FILE_TEMPLATE = """\
{about}
# Devices are in priority order, and the last is the fallback.
devices:
  - name: {name}
    # These depend on your hardware, so the preset leaves them out. The figures only show the form.
    # gflops: 2000
    # tops: 8
    # memory_gb_per_s: 50
    # launch_ms: 0.05
    # link: {{gb_per_s: 8, latency_ms: 0.01}}
    {unless_static}static_shapes_only: true
    ops:
{ops}
  - name: cpu
    ops: "*"
"""


class Preset(Spec):
    """The content of a preset's file."""

    summary: str
    source: str
    version: str
    not_modelled: list[str]
    static_shapes_only: bool = False
    onnxruntime_list: str | None = None
    """The file name of an operator list that the installed onnxruntime ships, which is used in place of `ops`."""
    every: dict[str, Any] = {}
    """Conditions that every rule has, unless it states the same condition itself."""
    ops: list[dict[str, Any]] = []
    """The rules. The `op` of each is a list of the operators that share its conditions."""


@cache
def read_preset(name: str) -> Preset:
    if name not in PRESET_NAMES:
        raise InputError("unknown-preset", f"There is no preset {quoted(name)}.{preset_hint(name)}", "devices")
    fields = parse_yaml((PRESET_FOLDER / f"{name}.yaml").read_text(encoding="utf-8"), "preset")
    return Preset.model_validate({key: value for key, value in fields.items() if not key.startswith("x-")})


@cache
def preset_ops(name: str) -> tuple[OpEntry, ...]:
    """A preset's entries for a device's `ops`."""
    preset = read_preset(name)
    if preset.onnxruntime_list:
        return _onnxruntime_list(name, preset.onnxruntime_list)
    rules = [OpRule.model_validate(preset.every | group | {"op": op}) for group in preset.ops for op in group["op"]]
    return tuple(rule.op if rule == OpRule(op=rule.op) else rule for rule in sorted(rules, key=lambda rule: rule.op))


@cache
def preset_operators(name: str) -> frozenset[str]:
    """The operators that a preset names. This is several times faster than `preset_ops`, since it builds no rules."""
    preset = read_preset(name)
    if preset.onnxruntime_list:
        return frozenset(map(operator_of, preset_ops(name)))
    return frozenset(op for group in preset.ops for op in group["op"])


def preset_file(name: str) -> str:
    """A preset as a YAML devices file to start from. Unedited, it means the same as the preset's name."""
    preset = read_preset(name)
    about = [f"The {name} preset: {preset.summary}", f"Source: {preset.source}", f"Version: {preset.version}"]
    about += ["Not modelled:", *(f"- {gap}" for gap in preset.not_modelled)]
    return _FILE_TEMPLATE.format(
        name=name,
        about="\n".join(textwrap.fill(line, 100, initial_indent="# ", subsequent_indent="#   ") for line in about),
        unless_static="" if preset.static_shapes_only else "# ",
        ops="\n".join(f"      - {as_yaml(entry)}" for entry in preset_ops(name)),
    )


def with_strict_preset(device: Device) -> tuple[str, Device] | None:
    """If a device starts from a lenient preset, returns the strict preset's name and the device with that instead.

    It compares the operators, so it also recognizes a preset that was written out as a file, or sent to a server.
    """
    for lenient, name in _lenient_lists() if device.ops != "*" else ():
        if tuple(device.ops[: len(lenient)]) == lenient:
            static = device.static_shapes_only or read_preset(name).static_shapes_only
            ops = [*preset_ops(name), *device.ops[len(lenient) :]]
            return name, device.model_copy(update={"ops": ops, "static_shapes_only": static})
    return None


@cache
def _lenient_lists() -> list[tuple[tuple[OpEntry, ...], str]]:
    """The entries of each preset that has a strict form, with the name of that form."""
    try:
        return [(preset_ops(name), f"{name}-strict") for name in PRESET_NAMES if f"{name}-strict" in PRESET_NAMES]
    except InputError:
        # This onnxruntime ships no lists, so no device was made from one.
        return []


def _onnxruntime_list(name: str, file: str) -> tuple[OpEntry, ...]:
    # Finding a top-level package doesn't import it.
    package = importlib.util.find_spec("onnxruntime")
    for folder in (package and package.submodule_search_locations) or []:
        path = Path(folder, "tools", "mobile_helpers", file)
        if path.is_file():
            return tuple(parse_op_list(path.read_text(encoding="utf-8"), file).entries)
    message = f"The {name} preset needs tools/mobile_helpers/{file}, which the installed onnxruntime lacks."
    raise InputError("missing-preset", f"{message} Install onnxruntime from PyPI, or list the ops.", "devices")
