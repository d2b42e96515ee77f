"""Whether a device can run a node, and if not, why."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from partita.basics.errors import printable, quoted
from partita.basics.field_types import operator_name
from partita.devices.conditions import Fault, RefusalKind, faults, shape_of
from partita.devices.findings import Finding
from partita.devices.rules import OpRule
from partita.devices.spec import Device
from partita.modelgraph.graph import Node

NOT_ASKED = "its provider was not asked about such a node: run partita probe again"
_ABOUT_SIZES = re.compile("get shape|dynamic shape|must be static", re.IGNORECASE)
_ABOUT_THE_OPERATOR = re.compile(r"Operators of type \S+ are not supported")


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a device can't run a node."""

    kind: RefusalKind
    message: str
    """A clause about the node, to follow the device's name: "not in its ops"."""
    op: str
    """The operator at fault. For a control-flow node, it is the one in its body."""
    conditions: frozenset[RefusalKind] = field(default=frozenset(), compare=False)
    """The kinds of all the conditions that the node fails, in any rule. Empty if no form of the operator would do."""


class Support:
    """Decides which nodes one device supports. The device's preset and `ops_file` must already be expanded.

    A node takes time in proportion to its operands, its body and the rules for its operator.
    """

    def __init__(self, device: Device) -> None:
        self._all_ops = device.ops == "*"
        self._nodes = frozenset(device.nodes)
        self._excepted = frozenset(device.except_ops)
        self._static_only = device.static_shapes_only
        self._target_key = device.target.key
        self._variant_key = variant_obstacle(device)
        self._unconditional_ops: set[str] = set()
        self._rules: dict[str, list[OpRule]] = {}
        for entry in [] if device.ops == "*" else device.ops:
            if isinstance(entry, str):
                self._unconditional_ops.add(entry)
            else:
                self._rules.setdefault(entry.op, []).append(entry)
        self._opset = device.opset
        self._required: dict[str, list[OpRule]] = {}
        for rule in device.require:
            self._required.setdefault(rule.op, []).append(rule)
        self._is_answered, self._answers = device.is_answered, device.answers
        self._accepted = frozenset(device.answers.accepted if device.answers else ())
        self._kept_off = device.findings.kept_off if device.findings else {}
        self._lookups: dict[str, Refusal | list[OpRule] | None] = {}

    def refusal(self, node: Node) -> Refusal | None:
        """Why the device can't run the node, or None if it can. Of several reasons, it gives the hardest to remove."""
        if refusal := self._by_operator(node) or self._by_requirements(node):
            return refusal
        for inner in node.body:
            if inner.op != "Constant" and (refusal := self._by_operator(inner) or self._by_requirements(inner)):
                message = f"{printable(inner.op)} in its body: {refusal.message}"
                return Refusal("control-flow-body", message, inner.op)
        if node.obstacles and self._target_key in node.obstacles:
            return Refusal("opset", node.obstacles[self._target_key], node.op)
        if self._static_only and (refusal := _dynamic_shape(node)):
            return refusal
        if node.obstacles and self._variant_key in node.obstacles:
            return Refusal("variant", node.obstacles[self._variant_key], node.op)
        if self._is_answered and (refusal := self._by_provider(node)):
            return refusal
        # It comes last, so that it is the reason only for nodes that the device would otherwise take.
        if finding := self.finding(node):
            return Refusal("accuracy", f"kept off for accuracy, since {finding.clause}", node.op)
        return None

    def finding(self, node: Node) -> Finding | None:
        """What the device would get wrong in the node, or in any of the user's nodes that it stands for."""
        if not self._kept_off:
            return None
        return next((self._kept_off[name] for name in node.user_names if name in self._kept_off), None)

    def judges_by_name(self, op: str) -> bool:
        """Whether all nodes of this operator get one answer, apart from those with a body, members or obstacles."""
        name = operator_name(op)
        is_ruled = name in self._rules or name in self._required or "*" in self._required
        return not (self._nodes or self._kept_off or self._static_only or self._is_answered or is_ruled)

    def unmet(self, node: Node) -> Iterator[tuple[OpRule, Fault]]:
        """The rules under `require` that the node itself breaks, each with its first fault."""
        for rule in (*self._required.get(operator_name(node.op), ()), *self._required.get("*", ())):
            if fault := next(faults(rule, node, self._opset), None):
                yield rule, fault

    def _by_requirements(self, node: Node) -> Refusal | None:
        for _, (kind, message) in self.unmet(node) if self._required else ():
            return Refusal(kind, f"{message} (under require)", node.op, frozenset([kind]))
        return None

    def _by_provider(self, node: Node) -> Refusal | None:
        # Only advice gives such a device ops or nodes, to see what they would gain.
        if self._all_ops or operator_name(node.op) in self._unconditional_ops or node.name in self._nodes:
            return None
        reason = self._answers.reason_against(node.signature, node.name) if self._answers else None
        if reason is None:
            return None if node.signature in self._accepted else Refusal("provider", NOT_ASKED, node.op)
        is_about_sizes = _ABOUT_SIZES.search(reason) and _dynamic_shape(node)
        message = f"its provider declines it{reason and ': '}{printable(reason)}"
        kind: RefusalKind = "dynamic-shape" if is_about_sizes else "provider"
        return Refusal(kind, message, node.op, frozenset(() if _ABOUT_THE_OPERATOR.match(reason) else [kind]))

    def _by_operator(self, node: Node) -> Refusal | None:
        if self._nodes and (node.name in self._nodes or self._nodes.issuperset(node.user_names)):
            return None
        if node.members and (excepted := self._excepted.intersection(node.computed_ops[1:])):
            return Refusal("operator", f"the {min(excepted)} in its quantized unit is in its except_ops", min(excepted))
        try:
            listed = self._lookups[node.op]
        except KeyError:
            listed = self._lookups[node.op] = self._look_up(node.op)
        if not isinstance(listed, list):
            return listed
        # The rule that the node comes closest to meeting gives the most useful reason.
        missed = []
        for rule in listed:
            if not (found := list(faults(rule, node, self._opset))):
                return None
            missed.append(found)
        kind, message = min(missed, key=len)[0]
        # Two rules that are each one step away offer two fixes.
        other = next((found[0][1] for found in missed if len(found) == 1 and found[0][0] != kind), None)
        conditions = frozenset(kind for found in missed for kind, _ in found)
        return Refusal(kind, f"{message}, or else {other}" if other else message, node.op, conditions)

    def _look_up(self, op: str) -> Refusal | list[OpRule] | None:
        """What the device's lists say of an operator: a refusal, rules of which one must hold, or None for yes."""
        name = operator_name(op)
        if name in self._excepted:
            return Refusal("operator", "in its except_ops", op)
        if self._all_ops or self._is_answered or name in self._unconditional_ops:
            return None
        return self._rules.get(name) or Refusal("operator", "not in its ops", op)


def variant_obstacle(device: Device) -> str:
    """The key in `Node.obstacles` for why the device refuses the node at another variant's sizes."""
    return f"device={device.name}"


def _dynamic_shape(node: Node) -> Refusal | None:
    for inner in (node, *node.body):
        for tensor in (*inner.operands, *inner.results):
            if tensor is not None and not tensor.is_static:
                where = "" if inner is node else " in its body"
                message = f"it needs static shapes, and {quoted(tensor.name)}{where} has {shape_of(tensor)}"
                return Refusal("dynamic-shape", message, inner.op)
    return None
