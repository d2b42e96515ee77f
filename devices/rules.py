"""Rules: the forms in which a device takes an operator. The fields' docstrings are in the published schema."""

from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field, FiniteFloat

from partita.basics.field_types import Count, Dtype, Name, NotBoolean, Operator, Positive, Spec


def _choices(value: Any) -> list[Any]:
    choices = value if isinstance(value, list) else [value]
    leaves = (leaf for choice in choices for leaf in (choice if isinstance(choice, list) else [choice]))
    if not choices or not all(isinstance(leaf, int | float | str | None) for leaf in leaves):
        raise ValueError("should list the allowed values: numbers, strings, lists of them, or null for absent.")
    return choices


_Dtypes = Annotated[list[Dtype], Field(min_length=1)]
_Counts = Annotated[list[Count], Field(min_length=1)]
_Values = Annotated[list[Annotated[FiniteFloat, NotBoolean] | None], Field(min_length=1)]
_Dimension = Annotated[int, Field(ge=1, lt=2**63), NotBoolean]
_Axis = Annotated[int, Field(ge=-64, lt=64), NotBoolean]


class OpRule(Spec):
    """Conditions on the nodes of one operator. A node must meet every condition."""

    op: Operator
    """The operator, after its domain unless that is ONNX's own: Conv, com.microsoft:Gelu. Under require, "*" is all."""
    dtypes: _Dtypes | None = None
    """The types that the node's data inputs may have.

    Indices, shapes, conditions and a quantized bias aren't tested.
    """
    max_rank: Count | None = None
    """The most dimensions that the node's data inputs and outputs may have."""
    attributes: dict[Name, Annotated[list[Any], BeforeValidator(_choices, json_schema_input_type=Any)]] = Field({})
    """The values that each attribute may have. null allows it to be absent."""
    constant_inputs: list[Count] = Field([])
    """The inputs, counted from 0, that must be weights or constants where they are given."""
    variable_inputs: list[Count] = Field([])
    """The inputs, counted from 0, that must not be weights or constants."""
    input_values: dict[Count, _Values] = Field({})
    """The values that single inputs may have, as small constants of one number. null allows one to be absent."""
    input_dtypes: dict[Count, _Dtypes] = Field({})
    """The types that single inputs may have, by position."""
    input_ranks: dict[Count, _Counts] = Field({})
    """The numbers of dimensions that single inputs may have, by position."""
    input_sizes: dict[Count, dict[_Axis, _Counts]] = Field({})
    """The sizes that single inputs may have, by position and then by axis."""
    output_dtypes: _Dtypes | None = None
    """The types that the node's outputs may have."""
    max_dim: _Dimension | None = None
    """The largest size of any dimension of the node's data inputs and outputs. An open dimension doesn't meet it."""
    max_fixed_dim: _Dimension | None = None
    """The same limit as max_dim, except that open dimensions aren't tested."""
    min_dim: _Dimension | None = None
    """The smallest size of any fixed dimension of the node's data inputs and outputs. 1 refuses empty tensors."""
    static_shapes: bool = False
    """Whether every size of the node's data inputs must be fixed."""
    axes: Annotated[list[_Axis], Field(min_length=1)] | None = None
    """The axes of the first input that the axis attribute may name, whichever end either is counted from."""
    input_counts: _Counts | None = None
    """How many inputs the node may have, up to the last that is given."""
    output_counts: _Counts | None = None
    """How many outputs the node may have, up to the last that is given."""
    quantized: bool | None = None
    """true for the operator between DequantizeLinear and QuantizeLinear, and false for the operator on its own."""
    min_opset: Positive | None = None
    """The oldest opset of the operator's domain. The device's own opset counts, where it has one."""
    max_opset: Positive | None = None
    """The newest opset of the operator's domain. The device's own opset counts, where it has one."""


OpEntry = str | OpRule


def operator_of(entry: OpEntry) -> str:
    return entry if isinstance(entry, str) else entry.op


def as_yaml(entry: OpEntry) -> str:
    """Writes an entry of `ops` as one line of YAML, for a devices file."""
    if isinstance(entry, str):
        return entry
    fields = entry.model_dump(exclude_defaults=True)
    return yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, allow_unicode=True, width=10_000).strip()
