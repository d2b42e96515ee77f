"""Tests a node against an operator rule, and words each condition that it fails."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from partita.basics.errors import did_you_mean, printable, quoted
from partita.devices.rules import OpRule
from partita.modelgraph.graph import Dimension, Node, Tensor

RefusalKind = Literal[
    "operator",
    "data-type",
    "rank",
    "size",
    "attribute",
    "constant-input",
    "dynamic-shape",
    "control-flow-body",
    "opset",
    "provider",
    "variant",
    "accuracy",
]
Fault = tuple[RefusalKind, str]
"""A failed condition: its kind, and a clause for the user."""


def faults(rule: OpRule, node: Node, converted_to: int | None) -> Iterator[Fault]:
    """Yields each condition of `rule` that `node` fails. A type or shape that is unknown fails a condition on it.

    `converted_to` is the ONNX opset that the device's pieces are converted to, or None if they keep the model's.
    """
    data = [*(tensor for _, tensor in _operands(node, node.data_operands)), *filter(None, node.results)]
    yield from _type_faults(rule, node)
    yield from _rank_faults(rule, node, data)
    yield from _size_faults(rule, node, data)
    yield from _attribute_faults(rule, node)
    yield from _constant_faults(rule, node)
    yield from _opset_faults(rule, node, converted_to)
    for _, tensor in _operands(node, node.data_operands if rule.static_shapes else ()):
        if not tensor.is_static:
            yield "dynamic-shape", f"it needs static shapes here, and {quoted(tensor.name)} has {shape_of(tensor)}"


def shape_of(tensor: Tensor) -> str:
    return "an unknown shape" if tensor.shape is None else f"the shape [{', '.join(map(_size, tensor.shape))}]"


def _type_faults(rule: OpRule, node: Node) -> Iterator[Fault]:
    if rule.dtypes is not None:
        for position, tensor in _operands(node, node.data_operands):
            if tensor.dtype not in rule.dtypes and not _is_quantized_bias(node, position, tensor):
                yield "data-type", f"it takes {_either(rule.dtypes)}, not {_type(tensor)}"
    for position, tensor in _operands(node, rule.input_dtypes):
        if tensor.dtype not in (dtypes := rule.input_dtypes[position]):
            yield "data-type", f"input {position} must be {_either(dtypes)}, not {_type(tensor)}"
    if rule.output_dtypes is not None:
        for tensor in filter(None, node.results):
            if tensor.dtype not in rule.output_dtypes:
                yield "data-type", f"it gives {_either(rule.output_dtypes)}, not {_type(tensor)}"
    if rule.quantized is not None and rule.quantized != bool(node.members):
        yield "data-type", f"it must {'' if rule.quantized else 'not '}be between DequantizeLinear and QuantizeLinear"


def _rank_faults(rule: OpRule, node: Node, data: list[Tensor]) -> Iterator[Fault]:
    if rule.max_rank is not None:
        for tensor in data:
            if tensor.shape is None or len(tensor.shape) > rule.max_rank:
                yield "rank", f"it takes ranks up to {rule.max_rank}, not {_rank(tensor)}"
    for position, tensor in _operands(node, rule.input_ranks):
        if tensor.shape is None or len(tensor.shape) not in rule.input_ranks[position]:
            yield "rank", f"input {position} must have rank {_either(rule.input_ranks[position])}, not {_rank(tensor)}"


def _size_faults(rule: OpRule, node: Node, data: list[Tensor]) -> Iterator[Fault]:
    for tensor in data if rule.max_dim or rule.max_fixed_dim or rule.min_dim else ():
        fixed = [size for size in tensor.shape or () if isinstance(size, int)]
        for limit in filter(None, (rule.max_dim, rule.max_fixed_dim)):
            if max(fixed, default=0) > limit:
                yield "size", f"it takes dimensions up to {limit:,}, not {max(fixed):,}"
        if rule.min_dim and fixed and min(fixed) < rule.min_dim:
            yield "size", f"it takes dimensions from {rule.min_dim:,}, not {min(fixed):,}"
        if rule.max_dim and not tensor.is_static:
            found = f"{quoted(tensor.name)} has {shape_of(tensor)}"
            yield "dynamic-shape", f"it takes dimensions up to {rule.max_dim:,}, and {found}"
    for position, tensor in _operands(node, rule.input_sizes):
        for axis, sizes in rule.input_sizes[position].items():
            if tensor.shape is not None and not -len(tensor.shape) <= axis < len(tensor.shape):
                continue
            if (size := None if tensor.shape is None else tensor.shape[axis]) not in sizes:
                yield "size", f"axis {axis} of input {position} must have size {_either(sizes)}, not {_size(size)}"


def _attribute_faults(rule: OpRule, node: Node) -> Iterator[Fault]:
    for name, allowed in rule.attributes.items():
        value = node.attributes.get(name)
        if not _is_allowed(value, allowed):
            hint = did_you_mean(name, node.attributes).strip() if value is None else ""
            wanted = _either([_shown(choice) for choice in allowed])
            yield "attribute", f"{name} must be {wanted}, not {_shown(value)}{f' ({hint})' if hint else ''}"
    if rule.axes is not None and isinstance(axis := node.attributes.get("axis"), int):
        rank = next((len(tensor.shape or ()) for _, tensor in _operands(node, [0])), 0)
        if axis not in rule.axes and (axis + rank if axis < 0 else axis - rank) not in rule.axes:
            yield "attribute", f"axis must be {_either(rule.axes)}, not {axis}"
    for what, counts, given in (("in", rule.input_counts, node.operands), ("out", rule.output_counts, node.results)):
        if counts is not None and (count := _count(given)) not in counts:
            yield "attribute", f"its number of {what}puts must be {_either(counts)}, not {count}"


def _constant_faults(rule: OpRule, node: Node) -> Iterator[Fault]:
    for position, tensor in _operands(node, rule.constant_inputs):
        if not tensor.constant:
            yield "constant-input", f"input {position} must be constant"
    for position, tensor in _operands(node, rule.variable_inputs):
        if tensor.constant:
            yield "constant-input", f"input {position} must not be constant"
    for position, allowed in rule.input_values.items():
        given = [tensor.value for _, tensor in _operands(node, [position])]
        if given == [None] or not _is_allowed(given[0] if given else None, allowed):
            wanted = _either(["absent" if choice is None else f"the constant {choice:g}" for choice in allowed])
            yield "attribute", f"input {position} must be {wanted}"


def _opset_faults(rule: OpRule, node: Node, converted_to: int | None) -> Iterator[Fault]:
    is_convertible = ":" not in node.op and node.opset is not None
    opset = converted_to if converted_to and is_convertible else node.opset
    for limit, words, sign in ((rule.min_opset, "from", -1), (rule.max_opset, "up to", 1)):
        if limit and (opset is None or sign * opset > sign * limit):
            fix = f" (opset: {limit} on the device converts it)" if is_convertible else ""
            yield "opset", f"it takes opsets {words} {limit}, not {opset or 'an unknown opset'}{fix}"


def _operands(node: Node, positions: Iterable[int]) -> list[tuple[int, Tensor]]:
    """The node's inputs at these positions, each with its position. Inputs that are left out are skipped."""
    count = len(node.operands)
    return [(at, tensor) for at in positions if at < count and (tensor := node.operands[at]) is not None]


def _count(tensors: Sequence[Tensor | None]) -> int:
    """The number of inputs or outputs, up to the last that is not left out."""
    return max((at + 1 for at, tensor in enumerate(tensors) if tensor), default=0)


def _is_quantized_bias(node: Node, position: int, tensor: Tensor) -> bool:
    """Whether this is the bias of an integer kernel, which is int32 whatever the type of the kernel's data."""
    return tensor.dtype == "int32" and position >= 2 and (bool(node.members) or node.op == "QLinearConv")


def _is_allowed(value: Any, allowed: list[Any]) -> bool:
    """Whether an attribute's value is one of the choices, or is a list of which every item is."""
    if any(_equal(value, choice) for choice in allowed):
        return True
    return isinstance(value, tuple) and all(any(_equal(item, choice) for choice in allowed) for item in value)


def _equal(value: Any, choice: Any) -> bool:
    if isinstance(value, tuple) and isinstance(choice, list):
        return len(value) == len(choice) and all(map(_equal, value, choice))
    if isinstance(value, float) and isinstance(choice, float):
        # ONNX stores 0.1 as the nearest float32.
        return math.isclose(value, choice, rel_tol=2**-23)
    return bool(value == choice)


def _type(tensor: Tensor) -> str:
    return tensor.dtype or "an unknown type"


def _rank(tensor: Tensor) -> str:
    return "an unknown rank" if tensor.shape is None else str(len(tensor.shape))


def _size(size: Dimension) -> str:
    return "?" if size is None else printable(str(size))


def _shown(value: Any) -> str:
    return "absent" if value is None else json.dumps(value)[:80]


def _either(choices: list[Any]) -> str:
    return " or ".join(map(str, choices[:8])) + (" or more" if len(choices) > 8 else "")
