"""Finds what an operator's inputs mean, from the formal parameters of ONNX's schema or of onnxruntime's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.runtime.operator_schemas import runtime_schemas

# Inputs that hold settings, though neither their type nor their name says so.
_SETTINGS = {
    "Clip": (1, 2),
    "Dropout": (1, 2),
    "Pad": (1, 2, 3),
    "Pow": (1,),
    "Resize": (1, 2, 3),
    "Upsample": (1,),
    "OneHot": (0, 1),
    "If": (0,),
    "Attention": (3,),
}
_INDEXES = frozenset({"tensor(int32)", "tensor(int64)"})
_CONDITIONS = frozenset({"tensor(bool)"})
_BYTES = frozenset({"tensor(int8)", "tensor(uint8)"})
# A bare "scale", and a "norm_scale", is a normalization's gain.
_QUANTIZATION = re.compile(r"zero_point|absmax|(?<!norm)(?<!decay)_scale|^scale.")
_SCALE_OF = re.compile(r"(.+)_scale|scale_?(.+)")


class Formal(NamedTuple):
    """A formal parameter of a schema."""

    name: str
    """The parameter's name, in lower case."""
    types: frozenset[str]


class QuantizedPositions(NamedTuple):
    """Where a node has an integer tensor, among its inputs or outputs, and that tensor's scale and zero point."""

    is_output: bool
    position: int
    scale: int
    zero_point: int | None


@dataclass(frozen=True)
class Formals:
    """The formal parameters of an operator, with a variadic one repeated for each input of the node."""

    op_type: str
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(formal.name for formal in self.inputs)

    @cached_property
    def data(self) -> tuple[int, ...]:
        """The positions of the inputs that hold data, and not indices, shapes, conditions, scales or settings."""
        has_numbers = any(formal.types != _CONDITIONS for formal in self.inputs)
        reads_integers = bool(self.inputs) and self.inputs[0].types <= _BYTES
        return tuple(
            position
            for position, (name, types) in enumerate(self.inputs)
            if position not in _SETTINGS.get(self.op_type, ())
            and not (types <= _INDEXES or (types == _CONDITIONS and has_numbers) or _QUANTIZATION.search(name))
            and not (reads_integers and name == "bias")
        )

    @cached_property
    def quantized(self) -> tuple[QuantizedPositions, ...]:
        """The tensors whose scale is an input, found by the schema's names: `A_scale` is the scale of `A`."""
        found = []
        for scale, name in enumerate(self.input_names):
            if not (match := _SCALE_OF.fullmatch(name)):
                continue
            owner = match[1] or match[2]
            zero_point = next((at for at, each in enumerate(self.input_names) if each == f"{owner}_zero_point"), None)
            found += [
                QuantizedPositions(parameters is self.outputs, position, scale, zero_point)
                for parameters in (self.inputs, self.outputs)
                for position, formal in enumerate(parameters)
                if formal.name.removesuffix("_quant") == owner and formal.types & _BYTES
            ]
        return tuple(found)


def formals_of(node: ir.Node, opsets: Mapping[str, int]) -> Formals | None:
    """Return the node's formal parameters, or None for a custom operator."""
    return _formals(node.op, opsets.get(node.op.rpartition(":")[0], 0), len(node.inputs))


def data_positions(node: ir.Node, opsets: Mapping[str, int]) -> tuple[int, ...] | None:
    """Return the positions of the node's data inputs, or None for a custom operator."""
    formals = formals_of(node, opsets)
    if formals is None:
        return None
    return formals.data if all(node.inputs) else tuple(at for at in formals.data if node.inputs[at])


def runtime_schema_of(op: str, version: int) -> Any:
    """Return onnxruntime's schema at that version of the operator's domain, or None."""
    schema = next((each for each in reversed(_runtime_versions().get(op, ())) if each.since_version <= version), None)
    return None if schema is None or schema.deprecated else schema


@cache
def _runtime_versions() -> dict[str, list[Any]]:
    versions: dict[str, list[Any]] = {}
    for schema in runtime_schemas():
        versions.setdefault(ir.qualified(schema.domain, schema.name), []).append(schema)
    return versions


@lru_cache(maxsize=4096)
def _formals(op: str, version: int, count: int) -> Formals | None:
    schema = schema_of(op, {op.rpartition(":")[0]: version}) or runtime_schema_of(op, version)
    if schema is None:
        return None
    inputs, outputs = (
        [Formal(formal.name.lower(), frozenset(formal.types)) for formal in parameters]
        for parameters in (schema.inputs, schema.outputs)
    )
    if op == "com.microsoft:QLinearConcat":
        # Only its description says that the last input repeats as a tensor, a scale and a zero point.
        parts = ("", "_scale", "_zero_point")
        inputs[2:] = [Formal(f"x{at // 3}{parts[at % 3]}", inputs[2].types) for at in range(max(count - 2, 0))]
    return Formals(schema.name, tuple((inputs + inputs[-1:] * count)[:count]), tuple(outputs))
