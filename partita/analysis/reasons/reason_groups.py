"""Sums up thousands of reasons in a few lines."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from partita.analysis.phrases import signed, user_name
from partita.analysis.results import Reason, ReasonGroup
from partita.basics.quantities import counted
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
    ops, names = [node.op for node in problem.nodes], [user_name(node) for node in problem.nodes]
    ms = [problem.instances[instance].node_ms[node] for node, instance in enumerate(assignment)]
    members: dict[tuple[object, ...], tuple[list[int], list[Reason]]] = defaultdict(lambda: ([], []))
    for node, found in reasons.items():
        own = problem.instances[assignment[node]].device_index
        for reason in found:
            device, cause, rule = reason.device, reason.cause, reason.rule or reason.fault
            is_general = reason.cost_ms is not None or cause == "accuracy" or (rule or cause) in _GENERAL
            # Each unsupported operator is a kernel of its own to write.
            op = ops[node] if cause == "unsupported" and not is_general else ""
            who, why = members[rank[device] <= own, device, cause, rule, op, "" if is_general else reason.message]
            who.append(node)
            why.append(reason)
    groups = [
        ReasonGroup(
            device=why[0].device,
            cause=why[0].cause,
            rule=why[0].rule,
            fault=why[0].fault,
            message=_message(why),
            ops=dict(Counter(map(ops.__getitem__, who)).most_common()),
            nodes=list(dict.fromkeys(map(names.__getitem__, who))),
            ms=sum(map(ms.__getitem__, who)),
            passed_over=bool(key[0]),
        )
        for key, (who, why) in members.items()
    ]
    return sorted(groups, key=lambda group: (not group.passed_over, -group.ms, -len(group.nodes)))


def _message(reasons: list[Reason]) -> str:
    first = reasons[0]
    if all(reason.message == first.message for reason in reasons):
        return first.message
    if first.cause == "accuracy":
        return f"{first.message} (the first of {counted(len({reason.tensor for reason in reasons}), 'such tensor')})"
    costs = [reason.cost_ms for reason in reasons if reason.cost_ms is not None]
    if not costs:
        return _GENERAL[first.rule or first.cause]
    extremes = dict.fromkeys([signed(min(costs)), signed(max(costs))])
    return f"moving one there changes the plan by {' to '.join(extremes)}"
