"""Which nodes moved between two plans, and what that cost."""

from typing import NamedTuple

from partita.analysis.diffs.node_matcher import match_nodes
from partita.analysis.phrases import user_name
from partita.analysis.reasons.node_reasons import reasons_of
from partita.analysis.results import Reason
from partita.basics.records import Record
from partita.bundles.opened_plan import OpenedPlan
from partita.planning.layout import assignment_of
from partita.planning.objective import Objective
from partita.planning.plan import Accuracy


class Totals(Record):
    """The figures of one of the two plans."""

    plan_id: str
    partitioner: str
    objective: Objective
    latency_ms: float
    period_ms: float
    subgraphs: int
    nodes: int
    node_ms: float
    """The time of all nodes. With `launch_ms` and `transfer_ms`, it adds up to the busy time of all instances."""
    launch_ms: float
    transfer_ms: float
    assumed_times: bool = False
    accuracy: Accuracy | None = None


class PlacedNode(Record):
    name: str
    op: str
    instance: str
    ms: float


class MovedNode(Record):
    before: PlacedNode
    after: PlacedNode
    reason: Reason | None = None
    """Why the second plan doesn't have the node on its old device."""
    earlier_reason: Reason | None = None
    """Why the first plan didn't have the node on its new device."""


class Difference(Record):
    before: Totals
    after: Totals
    latency_change_ms: float
    period_change_ms: float
    moved: list[MovedNode]
    added: list[PlacedNode]
    removed: list[PlacedNode]
    stayed: int
    renamed: int
    """How many nodes of both plans have another name in the second."""


class _Place(NamedTuple):
    device: str
    number: str


def diff_plans(before: OpenedPlan, after: OpenedPlan) -> Difference:
    old_of = match_nodes(before.problem, after.problem)
    olds, news = _placed(before), _placed(after)
    old_places, new_places = _places(before), _places(after)
    moved = [new for new, old in sorted(old_of.items()) if old_places[old] != new_places[new]]
    reasons, earlier = reasons_of(after, moved), reasons_of(before, [old_of[new] for new in moved])

    def move(old: int, new: int) -> MovedNode:
        return MovedNode(
            before=olds[old],
            after=news[new],
            reason=_reason_about(reasons[new], old_places[old].device, olds[old].instance),
            earlier_reason=_reason_about(earlier[old], new_places[new].device, news[new].instance),
        )

    matched = set(old_of.values())
    return Difference(
        before=_totals(before),
        after=_totals(after),
        latency_change_ms=after.timing.latency_ms - before.timing.latency_ms,
        period_change_ms=after.timing.period_ms - before.timing.period_ms,
        moved=[move(old_of[new], new) for new in moved],
        added=[node for new, node in enumerate(news) if new not in old_of],
        removed=[node for old, node in enumerate(olds) if old not in matched],
        stayed=len(old_of) - len(moved),
        renamed=sum(olds[old].name != news[new].name for new, old in old_of.items()),
    )


def _reason_about(reasons: list[Reason], *names: str) -> Reason | None:
    return next((reason for reason in reasons if reason.device in names), None)


def _placed(opened: OpenedPlan) -> list[PlacedNode]:
    instances = [opened.problem.instances[index] for index in assignment_of(opened.layout)]
    return [
        PlacedNode(name=user_name(node), op=node.op, instance=instance.name, ms=instance.node_ms[position])
        for position, (node, instance) in enumerate(zip(opened.problem.nodes, instances, strict=True))
    ]


def _places(opened: OpenedPlan) -> list[_Place]:
    """Each node's device and instance number. `npu` counts as `npu:0`, so that a higher count alone moves no node."""
    places = [
        _Place(each.device.name, each.name.removeprefix(each.device.name) or ":0") for each in opened.problem.instances
    ]
    return [places[index] for index in assignment_of(opened.layout)]


def _totals(opened: OpenedPlan) -> Totals:
    problem, timing = opened.problem, opened.timing
    instances = problem.instances
    return Totals(
        plan_id=opened.plan.id,
        partitioner=opened.plan.partitioner,
        objective=problem.objective,
        latency_ms=timing.latency_ms,
        period_ms=timing.period_ms,
        subgraphs=len(opened.layout),
        nodes=len(problem.nodes),
        node_ms=sum(instances[at].node_ms[node] for at, nodes in opened.layout for node in nodes),
        launch_ms=sum(instances[at].launch_ms for at, _ in opened.layout),
        assumed_times=opened.plan.has_assumed_times,
        accuracy=opened.plan.accuracy,
        transfer_ms=sum(
            instances[step.instance].move_ms[tensor]
            for step in timing.steps
            for tensor in step.moved_in + step.moved_out
        ),
    )
