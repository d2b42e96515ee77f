"""Finds misspelt operators, which would otherwise send nodes to the fallback in silence."""

from collections.abc import Iterator
from functools import cache

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.devices.presets import preset_operators
from partita.devices.spec import MAX_CAVEATS, PRESET_NAMES, Device, DeviceList
from partita.runtime.operator_schemas import runtime_schemas

_ONNX_DOMAINS = frozenset({"", "ai.onnx.ml"})
_RUNTIME_DOMAIN = "com.microsoft"
# More names would show more of a long list, and might not fit in a caveat.
_NAMES_SHOWN = 12


def check_operators(devices: DeviceList, known: frozenset[str]) -> None:
    """Refuses an operator that is not in `known`, in onnxruntime or in a preset, unless it came from an `ops_file`.

    A vendor's domain may have operators that none of them knows, so there only a wrong letter case is refused.
    """
    folded = {name.casefold() for name in known}
    for device in devices.devices:
        excused = known.union(device.ops_from_file)
        for op in device.named_operators:
            if op not in excused and _is_misspelt(op, folded):
                choices = known | _runtime_operators()
                with_domain = [name for name in sorted(choices) if name.rpartition(":")[2] == op]
                hint = did_you_mean(with_domain[0] if with_domain else op, choices)
                fix = hint or " Use ONNX's operator names, and DOMAIN:Name for others."
                message = f"Device {quoted(device.name)} lists the unknown operator {quoted(op)}.{fix}"
                raise InputError("unknown-operator", message, "devices")


def with_files_checked(devices: DeviceList, known: frozenset[str] | None) -> DeviceList:
    """The devices, each with one caveat for the unknown names of its `ops_file`, which no node can match.

    If `known` is None, any name will do.
    """

    def checked(device: Device) -> Device:
        caveats = [*_unknown_names(device.ops_from_file, known), *device.caveats] if known else device.caveats
        return device.model_copy(update={"ops_from_file": [], "caveats": caveats[:MAX_CAVEATS]})

    return devices.model_copy(update={"devices": list(map(checked, devices.devices))})


def _unknown_names(names: list[str], known: frozenset[str]) -> Iterator[str]:
    folded = {name.casefold() for name in known}
    if unknown := [op for op in dict.fromkeys(names) if op not in known and _is_misspelt(op, folded)]:
        yield f"Its ops_file has names that ONNX lacks, which give no support: {listed(unknown, _NAMES_SHOWN)}."


def _is_misspelt(op: str, folded: set[str]) -> bool:
    domain = op.rpartition(":")[0]
    if domain not in _ONNX_DOMAINS and domain != _RUNTIME_DOMAIN:
        return op.casefold() in folded
    if _is_in_a_preset(op) or op in _runtime_operators():
        return False
    return domain in _ONNX_DOMAINS or bool(_runtime_operators())


def _is_in_a_preset(op: str) -> bool:
    return any(op in preset_operators(name) for name in PRESET_NAMES)


@cache
def _runtime_operators() -> frozenset[str]:
    schemas = [schema for schema in runtime_schemas() if schema.domain in ("", _RUNTIME_DOMAIN)]
    return frozenset(f"{schema.domain}:{schema.name}".removeprefix(":") for schema in schemas)
