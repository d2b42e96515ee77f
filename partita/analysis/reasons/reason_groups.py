"""Thousands of reasons as a few lines."""

from collections import Counter
from collections.abc import Mapping, Sequence

from partita.analysis.phrases import signed, user_name
from partita.analysis.results import Reason, ReasonGroup
from partita.bundles.opened_plan import OpenedPlan
from partita.planning.layout import assignment_of

# These messages name one tensor or one group, and there may be thousands of them.
_GENERAL = {
    "dynamic-shape": "it needs static shapes",
    "group": "another node of the group is kept off it",
    "state": "another node that reads or writes the state is kept off it",
}


def grouped(opened: OpenedPlan, reasons: Mapping[int, Sequence[Reason]]) -> list[ReasonGroup]:
    problem, assignment = opened.problem, assignment_of(opened.layout)
    rank = {name: each.device_index for each in problem.instances for name in (each.name, each.device.name)}
    members: dict[tuple[object, ...], list[tuple[int, Reason]]] = {}
    for node, found in reasons.items():
        for reason in found:
            is_general = reason.cost_ms is not None or (reason.rule or reason.cause) in _GENERAL
            passed_over = rank[reason.device] <= problem.instances[assignment[node]].device_index
            # Each unsupported operator is a kernel of its own to write.
            op = problem.nodes[node].op if reason.cause == "unsupported" and not is_general else ""
            key = (passed_over, reason.device, reason.cause, reason.rule, op, "" if is_general else reason.message)
            members.setdefault(key, []).append((node, reason))
    groups = [
        ReasonGroup(
            device=entries[0][1].device,
            cause=entries[0][1].cause,
            rule=entries[0][1].rule,
            message=_message([reason for _, reason in entries]),
            ops=dict(Counter(problem.nodes[node].op for node, _ in entries).most_common()),
            nodes=list(dict.fromkeys(user_name(problem.nodes[node]) for node, _ in entries)),
            ms=sum(problem.instances[assignment[node]].node_ms[node] for node, _ in entries),
            passed_over=bool(key[0]),
        )
        for key, entries in members.items()
    ]
    return sorted(groups, key=lambda group: (not group.passed_over, -group.ms, -len(group.nodes)))


def _message(reasons: list[Reason]) -> str:
    first = reasons[0]
    if all(reason.message == first.message for reason in reasons):
        return first.message
    costs = [reason.cost_ms for reason in reasons if reason.cost_ms is not None]
    if not costs:
        return _GENERAL[first.rule or first.cause]
    extremes = dict.fromkeys([signed(min(costs)), signed(max(costs))])
    return f"moving one there changes the plan by {' to '.join(extremes)}"
