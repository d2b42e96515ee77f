"""Estimates what rewriting could do from a planning graph alone, for advice, which has no model."""

from collections.abc import Hashable
from dataclasses import replace

from partita.devices.spec import Device
from partita.devices.support import Support
from partita.modelgraph.graph import Graph, Node
from partita.rewrites.catalog import BUILT_IN_RULES
from partita.rewrites.forms.form import Form
from partita.rewrites.forms.search import accepted_forms, may_have_forms
from partita.rewrites.rule import BuiltInRule
from partita.rewrites.rules.recurrent import has_few_steps

# After these refusals, the device would refuse the new nodes for the same reason.
_NOT_REWRITABLE = ("dynamic-shape", "control-flow-body")
_RECURRENT = ("RNN", "GRU", "LSTM")


def rewritable_nodes(graph: Graph, device: Device, approximate: bool = False) -> dict[str, str]:
    """The nodes that the device refuses and a built-in rule or a form could likely bring onto it, each with that rule.

    It goes by the names of the operators that rules usually make, so only rewriting itself can tell for sure.
    """
    if not graph.runnable:
        return {}
    rules = [rule for rule in BUILT_IN_RULES if approximate or not rule.max_error]
    by_op: dict[str, list[BuiltInRule]] = {}
    for rule in rules:
        by_op.setdefault(rule.op, []).append(rule)
    support, reachable = Support(device), _reachable(device, rules)
    after_pads = {node.inputs[0] for node in graph.nodes if node.op == "Conv" and node.inputs}
    found: dict[str, str] = {}
    forms: dict[Hashable, list[Form]] = {}
    for node in graph.nodes:
        refusal = support.refusal(node) if not support.finding(node) else None
        if refusal is None or refusal.kind in _NOT_REWRITABLE or not _rules_may_apply(node, device):
            continue
        if node.op == "Pad" and node.attributes.get("mode") == "constant" and after_pads.issuperset(node.outputs):
            found |= {node.name: "fold-pad"} if "Conv" in reachable else {}
        for rule in by_op.get(node.op, ()):
            # A rule that makes its own operator helps only with the rank.
            fits = refusal.kind == "rank" or node.op not in rule.makes
            if fits and rule.covers(node) and reachable.issuperset(rule.makes):
                found.setdefault(node.name, rule.name)
        if node.name not in found and "Reshape" in reachable and may_have_forms(refusal) and not node.body:
            if (key := _likeness(node)) not in forms:
                forms[key] = accepted_forms(node, support.refusal)
            if forms[key]:
                found[node.name] = "+".join(forms[key][0].names)
    return found


def _likeness(node: Node) -> Hashable:
    """A key that is equal for nodes that have the same forms."""
    tensors = tuple(t and (t.dtype, t.shape, t.constant, t.value) for t in (*node.operands, *node.results))
    return node.op, tensors, tuple(node.attributes.items())


def _rules_may_apply(node: Node, device: Device) -> bool:
    is_static = all(tensor.is_static for tensor in (*node.operands, *node.results) if tensor)
    return (
        not node.members
        and not node.attributes.get("training_mode")
        and (is_static or not device.static_shapes_only)
        and (node.op not in _RECURRENT or has_few_steps(node))
    )


def _reachable(device: Device, rules: list[BuiltInRule]) -> set[str]:
    """The operators that the device lists, and those that can be written with them."""
    support, blank = Support(device), Node("", "", (), ())
    refusals = {op: support.refusal(replace(blank, op=op)) for rule in rules for op in rule.makes}
    found = {op for op, refusal in refusals.items() if refusal is None or refusal.kind != "operator"}
    # Dropping a node that changes nothing gives a device no new operator.
    useful = [rule for rule in rules if not rule.name.startswith("drop-idle")]
    while more := {rule.op for rule in useful if found.issuperset(rule.makes)} - found:
        found |= more
    return found
