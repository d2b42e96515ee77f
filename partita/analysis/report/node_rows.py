"""The rows of the table of nodes."""

from collections.abc import Iterator
from dataclasses import dataclass

from partita.analysis.results import Explanation
from partita.bundles.opened_plan import OpenedPlan

_REMOVED = {
    "constant": "A constant: stored with each subgraph that reads it.",
    "folded": "Computed once, while planning.",
    "unused": "No output depends on it.",
    "outside the part": "Not between --start and --end.",
    "inlined": "Replaced by the nodes of its body.",
}


@dataclass(frozen=True, slots=True)
class NodeRow:
    name: str
    op: str
    user_names: list[str]
    """The names of the model's nodes that the row stands for."""
    subgraph: int | None
    ms: float | None
    """The node's time. It is None if the node isn't run, or its time is in another row."""
    reasons: list[str]
    """Why the node is not on a device of higher priority, which is what people ask."""
    remarks: list[str]
    """Why it is not on the other devices, and how it was planned."""


def node_rows(opened: OpenedPlan, explanation: Explanation) -> Iterator[NodeRow]:
    """A row for each of the model's nodes. A node that was rewritten has rows for its replacements instead."""
    plan, problem = opened.plan, opened.problem
    priority = {name: each.device_index for each in problem.instances for name in (each.name, each.device.name)}
    replaced = {name: op for each in plan.rewrites for name, op in zip(each.nodes, each.ops, strict=False)}
    not_rewritten = {each.node: each.reason for each in plan.skipped_rewrites}
    for node in explanation.nodes:
        if node.instance is None:
            yield NodeRow(node.name, node.op, [], None, None, [], [_REMOVED.get(node.removed or "", "")])
            continue
        planned = problem.nodes[problem.node_index[node.planned_as or node.name]]
        own = priority[node.instance]
        reasons, remarks = (
            [f"{each.device}: {each.message}" for each in node.reasons if (priority[each.device] <= own) == higher]
            for higher in (True, False)
        )
        if node.name in not_rewritten:
            reasons.append(f"Not rewritten for {not_rewritten[node.name]}")
        if node.name in replaced:
            origins = [name for name in planned.user_names if name in replaced]
            if node.name == origins[0]:
                remarks.append(f"Rewritten from {', '.join(f'{name} ({replaced[name]})' for name in origins)}")
                yield NodeRow(planned.name, planned.op, origins, node.subgraph, node.ms, reasons, remarks)
        elif node.planned_as:
            remarks.append(f"Planned and timed with {node.planned_as}")
            yield NodeRow(node.name, node.op, [node.name], node.subgraph, None, reasons, remarks)
        else:
            yield NodeRow(node.name, node.op, [node.name], node.subgraph, node.ms, reasons, remarks)
