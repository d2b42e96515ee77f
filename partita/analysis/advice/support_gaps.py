"""The gaps in a device's support, and the edits to the devices file that close them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from partita.analysis.phrases import some
from partita.analysis.relocation import connected_runs
from partita.analysis.results import DeviceChange
from partita.basics.errors import printable
from partita.basics.field_types import operator_name
from partita.bundles.opened_plan import OpenedPlan
from partita.devices.node_prices import assumed_speeds
from partita.devices.rules import as_yaml
from partita.devices.spec import Device, DeviceList
from partita.devices.support import Support
from partita.modelgraph.graph import Node
from partita.planning.layout import assignment_of
from partita.planning.problem import Problem

_LARGEST_SET = 8
"""The most gaps in one suggestion. A longer list would be a project, and not advice."""


class Gap(NamedTuple):
    """One thing that a device lacks: an operator, dynamic shapes, the model's opset, or leave to break a rule."""

    kind: Literal["op", "dynamic-shape", "opset", "require"]
    op: str = ""
    rule: int = 0
    """The rule's position under `require`."""


class SupportGaps:
    """What keeps the nodes that other devices run off one device."""

    def __init__(self, opened: OpenedPlan, device_index: int) -> None:
        self._opened = opened
        problem = opened.problem
        self.device = problem.devices.devices[device_index]
        self._support = Support(self.device)
        unconditional = self.device.model_copy(update={"static_shapes_only": False, "require": []})
        self._any_op = Support(unconditional.model_copy(update={"ops": "*", "except_ops": []}))
        self._by_shape = Support(Device(name="any", ops="*", static_shapes_only=self.device.static_shapes_only))
        self._by_op = Support(unconditional)
        self._where = [problem.instances[instance] for instance in assignment_of(opened.layout)]
        self._outside = [node for node, at in enumerate(self._where) if at.device_index != device_index]
        self._needs = {node: needs for node in self._outside if (needs := frozenset(self._of(problem.nodes[node])))}

    def _of(self, node: Node) -> Iterator[Gap]:
        # No new support would make such a node right.
        if self._support.finding(node) or (refusal := self._support.refusal(node)) is None:
            return
        # What a provider declines for its open sizes is left to the advice to fix those.
        if self.device.is_answered and refusal.kind == "dynamic-shape" and not self.device.static_shapes_only:
            return
        for inner in (node, *(inner for inner in node.body if inner.op != "Constant")):
            if self._by_op.refusal(replace(inner, body=(), obstacles={})):
                yield Gap("op", operator_name(inner.op))
            for rule, _ in self._support.unmet(inner):
                yield Gap("require", rule.op, self.device.require.index(rule))
        if self._any_op.refusal(node):
            yield Gap("opset")
        if self._by_shape.refusal(node):
            yield Gap("dynamic-shape")

    def everything(self) -> frozenset[Gap]:
        return frozenset().union(*self._needs.values())

    def singles(self) -> list[frozenset[Gap]]:
        """Each gap that alone keeps some node off the device, the most promising first."""
        return [gaps for gaps in self._ranked([[node] for node in self._needs]) if len(gaps) == 1]

    def sets(self) -> list[frozenset[Gap]]:
        """The gaps of one node, of a connected run of nodes or of a whole subgraph, the most promising set first."""
        topology = self._opened.problem.topology
        runs = [
            *([node] for node in self._needs),
            *connected_runs(topology, self._needs),
            *connected_runs(topology, self._outside),
            *(list(nodes) for _, nodes in self._opened.layout),
        ]
        return [gaps for gaps in self._ranked(runs) if 1 < len(gaps) <= _LARGEST_SET]

    def _ranked(self, runs: list[list[int]]) -> list[frozenset[Gap]]:
        """The runs' sets of gaps, ordered by the share of the time and of the runs that have just that set."""
        promise: dict[frozenset[Gap], float] = {}
        total = sum(self._opened.timing.busy_ms) or 1.0
        for run in runs:
            refused = [node for node in run if node in self._needs]
            gaps = frozenset().union(*(self._needs[node] for node in refused))
            ms = sum(self._where[node].node_ms[node] for node in refused)
            promise[gaps] = promise.get(gaps, 0.0) + ms / total + 1 / len(runs)
        return sorted(promise, key=lambda gaps: (-promise[gaps], sorted(gaps)))

    def change(self, gaps: Collection[Gap]) -> DeviceChange:
        device = self.device
        ops = sorted(gap.op for gap in gaps if gap.kind == "op")
        fields = ["static_shapes_only"] if Gap("dynamic-shape") in gaps else []
        if Gap("opset") in gaps:
            fields += [name for name in ("opset", "max_ir_version") if getattr(device, name) is not None]
        return DeviceChange(
            device=device.name,
            add_ops=[] if device.ops == "*" else [op for op in ops if op not in device.ops],
            remove_except_ops=[op for op in ops if op in device.except_ops],
            remove_require=[device.require[gap.rule] for gap in sorted(gaps) if gap.kind == "require"],
            remove_fields=fields,
        )

    def title(self, gaps: Collection[Gap]) -> str:
        ruled = {entry.op for entry in self.device.ops if not isinstance(entry, str)}
        parts = [self._named(gap, gap.op in ruled) for gap in sorted(gaps)]
        count = Counter(needs.issubset(gaps) for needs in self._needs.values())[True]
        nodes = f"{count:,} more {'node' if count == 1 else 'nodes'}"
        return printable(f"Support {some(parts, _LARGEST_SET)} on {self.device.name} ({nodes})")

    def _named(self, gap: Gap, is_ruled: bool) -> str:
        if gap.kind == "op":
            return f"all forms of {gap.op}" if is_ruled else gap.op
        if gap.kind == "require":
            conditions = self.device.require[gap.rule].model_dump(exclude_defaults=True, exclude={"op"})
            return f"{'nodes' if gap.op == '*' else gap.op} beyond the required {' and '.join(conditions)}"
        return "dynamic shapes" if gap.kind == "dynamic-shape" else "the model's own opset"


def changed_devices(devices: DeviceList, change: DeviceChange) -> DeviceList:
    def changed(device: Device) -> Device:
        return device.model_copy(
            update={
                "ops": "*" if device.ops == "*" else [*device.ops, *change.add_ops],
                "except_ops": [op for op in device.except_ops if op not in change.remove_except_ops],
                "require": [rule for rule in device.require if rule not in change.remove_require],
                **{name: Device.model_fields[name].default for name in change.remove_fields},
                **change.set_fields,
            }
        )

    listed = [changed(device) if device.name == change.device else device for device in devices.devices]
    return devices.model_copy(update={"devices": listed})


def lost_speeds(problem: Problem, change: DeviceChange) -> dict[str, Mapping[str, float]]:
    """The assumed speeds that would hold no more after the change, by the device's name.

    They depend on whether a device is the same hardware as the fallback, and an edit can change that.
    """
    before, after = problem.devices.devices, changed_devices(problem.devices, change).devices
    return {
        old.name: costs.assumed
        for old, new, costs in zip(before, after, problem.costs, strict=True)
        if costs.assumed and not costs.assumed.items() <= assumed_speeds(new, after[-1]).items()
    }


def keeping_speeds(problem: Problem, change: DeviceChange) -> DeviceChange:
    """`change`, which also states the device's assumed speeds if it would otherwise alter them."""
    speeds = lost_speeds(problem, change).get(change.device)
    return change.model_copy(update={"set_fields": {**change.set_fields, **speeds}}) if speeds else change


def _in_yaml(value: float | dict[str, float]) -> str:
    return (
        f"{{{', '.join(f'{name}: {each}' for name, each in value.items())}}}" if isinstance(value, dict) else str(value)
    )


def instruction(change: DeviceChange, is_answered: bool = False) -> str:
    """Tells the user how to make the change. No edit to the devices file makes a provider take an operator."""
    if is_answered and change.add_ops:
        declined = [op for op in change.add_ops if op not in change.remove_except_ops]
        rest = change.model_copy(update={"add_ops": []})
        edit = instruction(rest) if rest.remove_except_ops or rest.remove_require or rest.remove_fields else ""
        other = f"Export the model without {some(declined)}, or try a later provider." if declined else ""
        return printable(f"{other} {edit}".strip())
    steps = [f"add {', '.join(change.add_ops)} to ops"] if change.add_ops else []
    steps += [f"take {', '.join(change.remove_except_ops)} out of except_ops"] if change.remove_except_ops else []
    steps += [f"take {as_yaml(rule)} out of require" for rule in change.remove_require]
    # A preset may be what set static_shapes_only, and then there is no line to remove.
    steps += [
        f"set {name}: false" if name == "static_shapes_only" else f"remove {name}" for name in change.remove_fields
    ]
    steps += [f"set {name}: {_in_yaml(value)}" for name, value in change.set_fields.items()]
    return printable(f"In the devices file, under {change.device}: {'; '.join(steps)}.")
