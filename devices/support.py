"""Whether a device can run a node, and if not, why."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from partita.basics.errors import did_you_mean, printable, quoted
from partita.basics.field_types import operator_name
from partita.devices.spec import Device, OpRule
from partita.modelgraph.graph import Node, Tensor

RefusalKind = Literal[
    "operator", "data-type", "rank", "attribute", "constant-input", "dynamic-shape", "control-flow-body", "opset"
]


@dataclass(frozen=True, slots=True)
class Refusal:
    kind: RefusalKind
    message: str
    """A clause about the node, to follow the device's name: "not in its ops"."""
    op: str
    """The operator at fault: for a control-flow node, the one in its body."""


class Support:
    """One device's answers. It takes a resolved device, and time in proportion to a node's operands and body."""

    def __init__(self, device: Device) -> None:
        self._all_ops = device.ops == "*"
        self._nodes = frozenset(device.nodes)
        self._excepted = frozenset(device.except_ops)
        self._static_only = device.static_shapes_only
        self._target = device.target.key
        self._plain: set[str] = set()
        self._rules: dict[str, list[OpRule]] = {}
        for entry in [] if device.ops == "*" else device.ops:
            if isinstance(entry, str):
                self._plain.add(entry)
            else:
                self._rules.setdefault(entry.op, []).append(entry)
        self._verdicts: dict[str, Refusal | list[OpRule] | None] = {}

    def refusal(self, node: Node) -> Refusal | None:
        """None if the device supports the node. Of several reasons, the one that is hardest to lift."""
        if refusal := self._by_operator(node):
            return refusal
        for inner in node.body:
            if inner.op != "Constant" and (refusal := self._by_operator(inner)):
                message = f"{printable(inner.op)} in its body: {refusal.message}"
                return Refusal("control-flow-body", message, inner.op)
        if node.obstacles and self._target in node.obstacles:
            return Refusal("opset", node.obstacles[self._target], node.op)
        return _dynamic_shape(node) if self._static_only else None

    def judges_by_name(self, op: str) -> bool:
        """Whether all nodes of this operator get one answer, but for those with a body, members or obstacles."""
        return not (self._nodes or self._static_only or operator_name(op) in self._rules)

    def _by_operator(self, node: Node) -> Refusal | None:
        if self._nodes and (node.name in self._nodes or self._nodes.issuperset(node.user_names)):
            return None
        if node.members and (excepted := self._excepted.intersection(node.computed_ops[1:])):
            return Refusal("operator", f"the {min(excepted)} in its quantized unit is in its except_ops", min(excepted))
        try:
            verdict = self._verdicts[node.op]
        except KeyError:
            verdict = self._verdicts[node.op] = self._verdict(node.op)
        if not isinstance(verdict, list):
            return verdict
        # The rule that the node comes closest to meeting gives the most useful reason.
        missed = []
        for rule in verdict:
            if not (faults := list(_faults(rule, node))):
                return None
            missed.append(faults)
        kind, message = min(missed, key=len)[0]
        # Two rules that are each one step away offer two fixes.
        other = next((faults[0][1] for faults in missed if len(faults) == 1 and faults[0][0] != kind), None)
        return Refusal(kind, f"{message}, or else {other}" if other else message, node.op)

    def _verdict(self, op: str) -> Refusal | list[OpRule] | None:
        name = operator_name(op)
        if name in self._excepted:
            return Refusal("operator", "in its except_ops", op)
        if self._all_ops or name in self._plain:
            return None
        return self._rules.get(name) or Refusal("operator", "not in its ops", op)


def _dynamic_shape(node: Node) -> Refusal | None:
    for inner in (node, *node.body):
        for tensor in (*inner.operands, *inner.results):
            if tensor is not None and not tensor.is_static:
                shape = "an unknown shape"
                if tensor.shape is not None:
                    sizes = ", ".join("?" if size is None else printable(str(size)) for size in tensor.shape)
                    shape = f"the shape [{sizes}]"
                where = "" if inner is node else " in its body"
                message = f"it needs static shapes, and {quoted(tensor.name)}{where} has {shape}"
                return Refusal("dynamic-shape", message, inner.op)
    return None


def _faults(rule: OpRule, node: Node) -> Iterator[tuple[RefusalKind, str]]:
    """The conditions that the node doesn't meet. What isn't known doesn't meet one."""
    if rule.dtypes is not None:
        for position, tensor in _operands(node, node.data_operands):
            if tensor.dtype not in rule.dtypes and not _is_quantized_bias(node, position, tensor):
                yield "data-type", f"it takes {_either(rule.dtypes)}, not {tensor.dtype or 'an unknown type'}"
    for position, tensor in _operands(node, rule.input_dtypes):
        if tensor.dtype not in (dtypes := rule.input_dtypes[position]):
            yield "data-type", f"input {position} must be {_either(dtypes)}, not {tensor.dtype or 'an unknown type'}"
    yield from _rank_faults(rule, node)
    for name, allowed in rule.attributes.items():
        value = node.attributes.get(name)
        if not _is_allowed(value, allowed):
            hint = did_you_mean(name, node.attributes).strip() if value is None else ""
            wanted = _either([_shown(choice) for choice in allowed])
            yield "attribute", f"{name} must be {wanted}, not {_shown(value)}{f' ({hint})' if hint else ''}"
    for position, tensor in _operands(node, rule.constant_inputs):
        if not tensor.constant:
            yield "constant-input", f"input {position} must be constant"


def _rank_faults(rule: OpRule, node: Node) -> Iterator[tuple[RefusalKind, str]]:
    if rule.max_rank is not None:
        data = [tensor for _, tensor in _operands(node, node.data_operands)]
        for tensor in (*data, *filter(None, node.results)):
            if tensor.shape is None or len(tensor.shape) > rule.max_rank:
                yield "rank", f"it takes ranks up to {rule.max_rank}, not {_rank(tensor)}"
    for position, tensor in _operands(node, rule.input_ranks):
        if tensor.shape is None or len(tensor.shape) not in rule.input_ranks[position]:
            yield "rank", f"input {position} must have rank {_either(rule.input_ranks[position])}, not {_rank(tensor)}"


def _operands(node: Node, positions: Any) -> list[tuple[int, Tensor]]:
    count = len(node.operands)
    return [(at, tensor) for at in positions if at < count and (tensor := node.operands[at]) is not None]


def _is_quantized_bias(node: Node, position: int, tensor: Tensor) -> bool:
    """Integer kernels add their bias to an int32 accumulator, whatever the type of their data."""
    return tensor.dtype == "int32" and position >= 2 and (bool(node.members) or node.op == "QLinearConv")


def _is_allowed(value: Any, allowed: list[Any]) -> bool:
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


def _rank(tensor: Tensor) -> str:
    return "an unknown rank" if tensor.shape is None else str(len(tensor.shape))


def _shown(value: Any) -> str:
    return "absent" if value is None else json.dumps(value)[:80]


def _either(choices: list[Any]) -> str:
    return " or ".join(map(str, choices[:8])) + (" or more" if len(choices) > 8 else "")
