"""Finds misspelt operators, which would otherwise send nodes to the fallback in silence."""

from functools import cache

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.devices.presets import preset_operators
from partita.devices.spec import PRESET_NAMES, DeviceList
from partita.runtime.operator_schemas import runtime_schemas

_ONNX_DOMAINS = frozenset({"", "ai.onnx.ml"})
_RUNTIME_DOMAIN = "com.microsoft"


def check_operators(devices: DeviceList, known: frozenset[str]) -> None:
    """Refuses an operator that is not in `known`, in onnxruntime or in a preset.

    A vendor's domain may have operators that none of them knows, so there only a wrong letter case is refused.
    """
    folded = {name.casefold() for name in known}
    for device in devices.devices:
        for op in device.named_operators:
            if op not in known and _is_misspelt(op, folded):
                choices = known | _runtime_operators()
                with_domain = [name for name in sorted(choices) if name.rpartition(":")[2] == op]
                hint = did_you_mean(with_domain[0] if with_domain else op, choices)
                fix = hint or " Use ONNX's operator names, and DOMAIN:Name for others."
                message = f"Device {quoted(device.name)} lists the unknown operator {quoted(op)}.{fix}"
                raise InputError("unknown-operator", message, "devices")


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
