"""Says why each node is not on each of the other devices."""

import fnmatch
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from partita.analysis.accuracy_text import accuracy_lines
from partita.analysis.phrases import ASSUMED_TIMES, ONE_VARIANT
from partita.analysis.reasons.reason_groups import grouped
from partita.analysis.reasons.what_if import MoveVerdict, WhatIf
from partita.analysis.results import Explanation, NodeReasons, Reason
from partita.analysis.state_text import crossing_lines
from partita.basics.errors import InputError, did_you_mean, quoted
from partita.basics.quantities import counted, duration
from partita.bundles.opened_plan import OpenedPlan
from partita.devices.findings import Finding
from partita.devices.spec import Device
from partita.devices.support import Refusal, Support
from partita.modelgraph.graph import Graph
from partita.planning.inputs.candidates import Restriction
from partita.planning.layout import assignment_of, homes_of
from partita.planning.limits.violations import LIMITS, amount_text, caps_of
from partita.planning.plan import MoveReason

_BY_PRIORITY = ("greedy-first-support", "branch-parallel")
_BY_COST = ("branch-parallel", "cost-based")
_ROUNDING = 1e-9
# Each node is tried on this many devices, or on more while all the moves together stay below the second number.
_DEVICES_TRIED, _MOVES_TRIED = 4, 20_000
_NOT_TRIED = "the move was not tried: ask about one node"


def explain_plan(opened: OpenedPlan, pattern: str | None = None) -> Explanation:
    """Explain all nodes, or those that `pattern` names: a node, an operator, or a glob over names."""
    plan, problem = opened.plan, opened.problem
    chosen, removed = _selected(opened, pattern)
    reasons = reasons_of(opened, list(chosen))
    home = homes_of(opened.layout)
    entries = []
    for position, names in chosen.items():
        node, instance = problem.nodes[position], problem.instances[opened.layout[home[position]].instance]
        entries += [
            NodeReasons(
                name=name,
                op=op,
                planned_as=None if name == node.name else node.name,
                instance=instance.name,
                subgraph=home[position],
                ms=instance.node_ms[position],
                reasons=reasons[position],
            )
            for name, op in names
        ]
    entries += [NodeReasons(name=name, op="", removed=problem.graph.removed_nodes[name]) for name in removed]
    return Explanation(
        plan_id=plan.id,
        partitioner=plan.partitioner,
        objective=plan.objective,
        groups=grouped(opened, reasons),
        nodes=entries,
        accuracy=plan.accuracy,
        accuracy_notes=list(accuracy_lines(plan)),
        notes=[
            *[ASSUMED_TIMES] * plan.has_assumed_times,
            *[ONE_VARIANT] * bool(plan.variants),
            *crossing_lines(plan),
            *_notes(problem.graph, removed, reasons),
        ],
    )


def reasons_of(opened: OpenedPlan, nodes: Sequence[int]) -> dict[int, list[Reason]]:
    return _Reasoner(opened).of(nodes)


def _selected(opened: OpenedPlan, pattern: str | None) -> tuple[dict[int, list[tuple[str, str]]], list[str]]:
    """The user's names and operators by planning node, and the removed nodes' names."""
    graph = opened.problem.graph
    rewritten = {name: op for each in opened.plan.rewrites for name, op in zip(each.nodes, each.ops, strict=False)}
    entries = []
    for position, node in enumerate(graph.nodes):
        ops = {member.name: member.op for member in node.members}
        entries += [(position, name, rewritten.get(name) or ops.get(name, node.op)) for name in node.user_names]
    present = {name for _, name, _ in entries}
    removed = [name for name in graph.removed_nodes if name not in present]
    if pattern is not None:
        known = [*present, *removed]
        if pattern in known:
            entries = [entry for entry in entries if entry[1] == pattern]
            removed = [name for name in removed if name == pattern]
        elif of_op := [entry for entry in entries if pattern in (entry[2], graph.nodes[entry[0]].name)]:
            entries, removed = of_op, []
        else:
            hint = did_you_mean(pattern, [*{op for _, _, op in entries}, *sorted(known)[:5000]])
            entries = [entry for entry in entries if fnmatch.fnmatchcase(entry[1], pattern)]
            removed = [name for name in removed if fnmatch.fnmatchcase(name, pattern)]
            if not entries and not removed:
                message = f"The plan has no node or operator like {quoted(pattern)}."
                raise InputError("unknown-node", message + (hint or " Give a name, an operator or a glob."), "node")
    chosen: dict[int, list[tuple[str, str]]] = {}
    for position, name, op in entries:
        chosen.setdefault(position, []).append((name, op))
    return chosen, removed


def _notes(graph: Graph, removed: list[str], reasons: dict[int, list[Reason]]) -> Iterator[str]:
    if removed:
        counts = Counter(graph.removed_nodes[name] for name in removed).most_common()
        kinds = ", ".join(f"{count:,} {why}" for why, count in counts)
        yield f"On no device, since planning removed them: {counted(len(removed), 'node')} ({kinds})."
    if estimated := sum(reason.estimated for found in reasons.values() for reason in found):
        yield (
            f"The costs of the largest nodes are simulated, and {estimated:,} others are estimated from the times that "
            "the move changes. Ask about one node to have it simulated."
        )


class _Reasoner:
    def __init__(self, opened: OpenedPlan) -> None:
        self._problem = problem = opened.problem
        self._layout = opened.layout
        self._assignment = assignment_of(opened.layout)
        self._strategy = problem.options["partitioner"]
        self._supports = [Support(device) for device in problem.devices.devices]
        self._instances: list[list[int]] = [[] for _ in self._supports]
        for index, instance in enumerate(problem.instances):
            self._instances[instance.device_index].append(index)
        self._devices = {
            allowed: {problem.instances[each].device_index for each in allowed} for allowed in set(problem.allowed)
        }
        self._later = cache(_later)
        named = {instance.name: index for index, instance in enumerate(problem.instances)}
        self._moves = {
            name: (named[move.instance], move.reason)
            for move in opened.plan.moves
            if move.instance in named
            for name in move.nodes
        }

    def of(self, nodes: Sequence[int]) -> dict[int, list[Reason]]:
        problem = self._problem
        found: dict[int, dict[int, Reason | None]] = {node: dict(self._evident(node)) for node in nodes}

        def interest(question: tuple[int, int]) -> tuple[bool, float]:
            node, device = question
            own = problem.instances[self._assignment[node]]
            return device > own.device_index, -own.node_ms[node]

        most = max(_DEVICES_TRIED, _MOVES_TRIED // max(1, len(nodes)))
        untried = [Reason(device=device.name, cause="choice", message=_NOT_TRIED) for device in problem.devices.devices]
        questions = []
        for node in nodes:
            unclear = [device for device, reason in found[node].items() if reason is None]
            questions += [(node, device) for device in unclear[:most]]
            found[node].update({device: untried[device] for device in unclear[most:]})
        if questions:
            what_if, from_verdict = WhatIf(problem, self._layout), cache(self._from_verdict)
            for node, device in sorted(questions, key=interest):
                allowed, twins = problem.allowed[node], self._instances[device]
                there = allowed[bisect_left(allowed, twins[0]) : bisect_right(allowed, twins[-1])]
                found[node][device] = from_verdict(device, what_if.moved(node, there))
        return {node: [reason for reason in reasons.values() if reason] for node, reasons in found.items()}

    def _evident(self, position: int) -> Iterator[tuple[int, Reason | None]]:
        """Each other device's index and reason. The reason is None where only trying the move can tell."""
        problem, node = self._problem, self._problem.nodes[position]
        own = problem.instances[self._assignment[position]]
        allowed = self._devices[problem.allowed[position]]
        move = self._moves.get(node.name)
        for index, device in enumerate(problem.devices.devices):
            if move and problem.instances[move[0]].device_index == index:
                wish, cause = move
                # A node that went to a twin was kept off one instance only.
                name = problem.instances[wish].name if index == own.device_index else device.name
                yield index, Reason(device=name, cause=cause, message=self._limit_message(index, cause))
            elif index == own.device_index:
                continue
            elif index in allowed:
                is_later = index > own.device_index and self._strategy in _BY_PRIORITY
                yield index, self._later(device.name, own.device.name) if is_later else None
            elif refusal := self._supports[index].refusal(node):
                yield index, _refused(device, refusal, self._supports[index].finding(node))
            else:
                barring = [
                    each for each in problem.restrictions[position] if {*each.removed} & {*self._instances[index]}
                ]
                yield index, _restricted(device, barring[-1])

    def _limit_message(self, device: int, cause: MoveReason) -> str:
        instance = self._problem.instances[self._instances[device][0]]
        if cause == "below-minimum-size":
            return f"its subgraphs need at least {counted(instance.min_subgraph_size, 'node')}"
        if cause == "too-many-subgraphs":
            return f"its max_subgraphs is {instance.device.max_subgraphs}"
        if cause == "group":
            return "the rest of the node's group is elsewhere"
        caps = caps_of(instance.device)
        stated = [f"{name} of {amount_text(name, cap)}" for name, cap in caps.items() if LIMITS[name].reason == cause]
        return f"no room under its {' and '.join(stated)}"

    def _from_verdict(self, device: int, verdict: MoveVerdict) -> Reason:
        name = self._problem.devices.devices[device].name
        if verdict.limit:
            cause = LIMITS[verdict.limit].reason
            instance = self._problem.instances[self._instances[device][0]]
            is_own = getattr(instance.device, verdict.limit, None) is not None
            if verdict.limit == "min_subgraph_size":
                is_own = instance.min_subgraph_size > 1
            other = f"the move would break another device's {verdict.limit}"
            return Reason(device=name, cause=cause, message=self._limit_message(device, cause) if is_own else other)
        cost = verdict.cost_ms if abs(verdict.cost_ms) > _ROUNDING else 0.0
        amount = f"{'about ' if verdict.estimated else ''}{duration(abs(cost))}"
        effect = f"{amount} {'slower' if cost > 0 else 'faster'}" if cost else "no faster"
        company = f" and {counted(verdict.nodes - 1, 'other')}" if verdict.nodes > 1 else ""
        return Reason(
            device=name,
            cause="cost" if cost > 0 and self._strategy in _BY_COST else "choice",
            message=f"the plan would be {effect} with the node{company} there",
            cost_ms=cost,
            estimated=verdict.estimated,
        )


def _later(device: str, chosen: str) -> Reason:
    return Reason(device=device, cause="priority", message=f"{chosen} comes before it")


def _refused(device: Device, refusal: Refusal, finding: Finding | None) -> Reason:
    if finding and refusal.kind == "accuracy":
        return Reason(
            device=device.name, cause="accuracy", fault=finding.cause, tensor=finding.tensor, message=finding.clause
        )
    return Reason(device=device.name, cause="unsupported", rule=refusal.kind, message=refusal.message)


def _restricted(device: Device, restriction: Restriction) -> Reason:
    messages = {
        "rule": f"the rule {quoted(restriction.detail)} sends the node to the fallback",
        "pinned": f"the pin {quoted(restriction.detail)} puts the node elsewhere",
        "group": f"it may not run all of group {quoted(restriction.detail)}",
        "state": f"it may not run all the nodes that read and write the state {quoted(restriction.detail)}",
        "last-resort": "it takes only what no other device supports",
        "shape-arithmetic": "the node only computes on a shape that another device reads",
    }
    return Reason(device=device.name, cause=restriction.kind, message=messages[restriction.kind])
