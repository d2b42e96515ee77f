"""Every option of a partition request. Flags, form fields and JSON keys all have these names."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from partita.basics.errors import InputError, listed, quoted
from partita.basics.text_files import parse_json
from partita.devices.spec import DeviceList
from partita.modelgraph.model import ReadOptions
from partita.planning.inputs.plan_options import PlanOptions

_Value = TypeVar("_Value")
_LARGEST_DIMENSION = 2**40
MAX_VARIANTS = 64
_VARIANT_NAME = re.compile(r"[\w.-]{1,64}")


class Options(PlanOptions):
    shape: list[str] = []
    """NAME=1x3x48x320 fixes an input's shape."""
    dim: list[str] = []
    """NAME=1 fixes a named dimension."""
    assume: list[str] = []
    """NAME=128 prices the plan at this size of a dimension, which stays open."""
    up_to: list[str] = []
    """NAME=2048 is an open dimension's largest size. Memory limits hold up to it, and a larger input is refused."""
    variant: list[str] = []
    """NAME:DIM=N,DIM=N adds fixed pieces for these sizes. All variants share one copy of the weights."""
    value: list[str] = []
    """NAME=16000 fixes an input's value, written as JSON."""
    tensor_type: list[str] = []
    """NAME=float32 or NAME=float32[1x3] gives the type of a tensor that a custom operator makes."""

    def variant_dims(self) -> dict[str, dict[str, int]]:
        """Each variant's sizes, by its name."""
        if len(self.variant) > MAX_VARIANTS:
            raise InputError("bad-option", f"A bundle has at most {MAX_VARIANTS} variants. Give fewer.", "variant")
        example, found = "prompt:length=64,batch=1", dict[str, dict[str, int]]()
        fixed = _settings(self.dim, "dim", "batch_size=1", _size)
        for text in self.variant:
            name, _, sizes = (part.strip() for part in text.partition(":"))
            if not (_VARIANT_NAME.fullmatch(name) and sizes):
                message = (
                    f"Can't read the variant {quoted(text)}. Write it like {example}. "
                    "Its name may have up to 64 letters, digits, dots, dashes and underscores."
                )
                raise InputError("bad-option", message, "variant")
            dims = _settings(sizes.split(","), "variant", example, _size)
            if found.setdefault(name, dims) != dims:
                raise InputError("bad-option", f"Two variants are named {quoted(name)}. Rename one.", "variant")
            if both := [each for each, size in dims.items() if fixed.get(each, size) != size]:
                message = (
                    f"--dim fixes {listed(both)} for all variants, and {quoted(name)} has another size. Remove one."
                )
                raise InputError("bad-option", message, "variant")
        return found

    def for_reading(self, devices: DeviceList, max_nodes: int, follow_links: bool) -> ReadOptions:
        targets = (device.target for device in devices.devices if device.opset or device.max_ir_version)
        return ReadOptions(
            shapes=_settings(self.shape, "shape", "x=1x3x224x224", _shape),
            dims=_settings(self.dim, "dim", "batch_size=1", _size),
            assume=_settings(self.assume, "assume", "sequence_length=128", _size),
            up_to=_settings(self.up_to, "up_to", "sequence_length=2048", _size),
            values=_settings(self.value, "value", "sr=16000", _value),
            types=_settings(self.tensor_type, "tensor_type", "y=float32[1x3]", str),
            targets=tuple(dict.fromkeys(targets)),
            max_nodes=max_nodes,
            follow_links=follow_links,
            with_signatures=any(device.is_answered for device in devices.devices),
        )


def _settings(texts: Sequence[str], field: str, example: str, parse: Callable[[str], _Value]) -> dict[str, _Value]:
    found: dict[str, _Value] = {}
    for text in texts:
        name, _, written = (part.strip() for part in text.rpartition("="))
        try:
            if not name:
                raise ValueError(text)
            value = parse(written)
        except (ValueError, InputError):
            message = f"Can't read the {field} {quoted(text)}. Write it like {example}."
            raise InputError("bad-option", message, field) from None
        if found.setdefault(name, value) != value:
            message = f"Two different {field} settings name {quoted(name)}. Remove one."
            raise InputError("bad-option", message, field)
    return found


def _size(text: str) -> int:
    size = int(text)
    if not 0 <= size <= _LARGEST_DIMENSION:
        raise ValueError(text)
    return size


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("[]() ")
    return tuple(_size(size) for size in re.split("[xX,\u00d7]", sizes)) if sizes else ()


def _value(text: str) -> Any:
    return json.loads(text.lower()) if text.lower() in ("true", "false") else parse_json(text, "value")
