"""Presets: what known devices support.

Each is one file in `preset_files`. docs/contributing/device-support.md describes the format.
"""

import textwrap
from functools import cache
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.basics.field_types import Spec
from partita.devices.number_types import ComputesIn
from partita.devices.plain_yaml import parse_yaml
from partita.devices.rules import OpEntry, OpRule, as_yaml
from partita.devices.spec import PRESET_FOLDER, PRESET_NAMES, preset_hint
from partita.runtime.runtime_settings import Runtime, short_name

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
    {computes_in}
    {ir_version}{runtime}
    ops:
{ops}
  - name: cpu
    ops: "*"
"""
_RUNTIME_TEMPLATE = """
    # To run on the device, its provider needs these options.
    # runtime: {}"""


class Preset(Spec):
    """The content of a preset's file."""

    summary: str
    source: str
    version: str
    not_modelled: list[str]
    static_shapes_only: bool = False
    runtime: Runtime | None = None
    """The options that a provider needs to take what the preset lists. Only a device with that provider gets them."""
    max_ir_version: int | None = None
    computes_in: ComputesIn | None = None
    every: dict[str, Any] = {}
    """Conditions that every rule has, unless it states the same condition itself."""
    ops: list[dict[str, Any]]
    """The rules. The `op` of each is a list of the operators that share its conditions."""


@cache
def read_preset(name: str) -> Preset:
    if name not in PRESET_NAMES:
        raise InputError("unknown-preset", f"There is no preset {quoted(name)}.{preset_hint(name)}", "devices")
    path = PRESET_FOLDER / f"{name.removesuffix('-strict')}.yaml"
    fields = parse_yaml(path.read_text(encoding="utf-8"), "preset")
    return Preset.model_validate({key: value for key, value in fields.items() if not key.startswith("x-")})


@cache
def preset_ops(name: str) -> tuple[OpEntry, ...]:
    """A preset's entries for a device's `ops`."""
    preset = read_preset(name)
    rules = [OpRule.model_validate(preset.every | group | {"op": op}) for group in preset.ops for op in group["op"]]
    return tuple(rule.op if rule == OpRule(op=rule.op) else rule for rule in sorted(rules, key=lambda rule: rule.op))


@cache
def preset_operators(name: str) -> frozenset[str]:
    """The operators that a preset names. This is several times faster than `preset_ops`, since it builds no rules."""
    return frozenset(op for group in read_preset(name).ops for op in group["op"])


def preset_options(name: str, provider: str) -> dict[str, str]:
    """The default options of a device that has this preset and this provider."""
    runtime = read_preset(name).runtime
    return runtime.options if runtime and runtime.provider == short_name(provider) else {}


def preset_file(name: str) -> str:
    """A preset as a YAML devices file to start from. Unedited, it means the same as the preset's name."""
    preset = read_preset(name)
    about = [f"The {name} preset: {preset.summary}", f"Source: {preset.source}", f"Version: {preset.version}"]
    about += ["Not modelled:", *(f"- {gap}" for gap in preset.not_modelled)]
    runtime = preset.runtime and preset.runtime.model_dump_json(exclude_defaults=True)
    return _FILE_TEMPLATE.format(
        name=name,
        about="\n".join(textwrap.fill(line, 100, initial_indent="# ", subsequent_indent="#   ") for line in about),
        unless_static="" if preset.static_shapes_only else "# ",
        computes_in=f"computes_in: [{', '.join(types)}]"
        if (types := preset.computes_in)
        else "# computes_in: [float16]",
        runtime=_RUNTIME_TEMPLATE.format(runtime) if runtime else "",
        ir_version=f"max_ir_version: {preset.max_ir_version}" if preset.max_ir_version else "# max_ir_version: 10",
        ops="\n".join(f"      - {as_yaml(entry)}" for entry in preset_ops(name)),
    )
