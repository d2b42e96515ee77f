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


class Lift(NamedTuple):
    """One thing for a device to learn."""

    kind: Literal["op", "dynamic-shape", "opset", "require"]
    op: str = ""
    rule: int = 0
    """Its position under `require`."""


class Gaps:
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

    def _of(self, node: Node) -> Iterator[Lift]:
        if (refusal := self._support.refusal(node)) is None:
            return
        # What a provider declines for its open sizes is left to the advice to fix those.
        if self.device.is_answered and refusal.kind == "dynamic-shape" and not self.device.static_shapes_only:
            return
        for inner in (node, *(inner for inner in node.body if inner.op != "Constant")):
            if self._by_op.refusal(replace(inner, body=(), obstacles={})):
                yield Lift("op", operator_name(inner.op))
            for rule, _ in self._support.unmet(inner):
                yield Lift("require", rule.op, self.device.require.index(rule))
        if self._any_op.refusal(node):
            yield Lift("opset")
        if self._by_shape.refusal(node):
            yield Lift("dynamic-shape")

    def everything(self) -> frozenset[Lift]:
        return frozenset().union(*self._needs.values())

    def singles(self) -> list[frozenset[Lift]]:
        """Each lift that is all that some node needs, the most promising first."""
        return [lifts for lifts in self._ranked([[node] for node in self._needs]) if len(lifts) == 1]

    def sets(self) -> list[frozenset[Lift]]:
        """What one node, a connected run of nodes or a whole subgraph needs, the most promising first."""
        topology = self._opened.problem.topology
        runs = [
            *([node] for node in self._needs),
            *connected_runs(topology, self._needs),
            *connected_runs(topology, self._outside),
            *(list(nodes) for _, nodes in self._opened.layout),
        ]
        return [lifts for lifts in self._ranked(runs) if 1 < len(lifts) <= _LARGEST_SET]

    def _ranked(self, runs: list[list[int]]) -> list[frozenset[Lift]]:
        """By the share of the time and of the runs that need just those lifts."""
        promise: dict[frozenset[Lift], float] = {}
        total = sum(self._opened.timing.busy_ms) or 1.0
        for run in runs:
            refused = [node for node in run if node in self._needs]
            lifts = frozenset().union(*(self._needs[node] for node in refused))
            ms = sum(self._where[node].node_ms[node] for node in refused)
            promise[lifts] = promise.get(lifts, 0.0) + ms / total + 1 / len(runs)
        return sorted(promise, key=lambda lifts: (-promise[lifts], sorted(lifts)))

    def change(self, lifts: Collection[Lift]) -> DeviceChange:
        device = self.device
        ops = sorted(lift.op for lift in lifts if lift.kind == "op")
        fields = ["static_shapes_only"] if Lift("dynamic-shape") in lifts else []
        if Lift("opset") in lifts:
            fields += [name for name in ("opset", "max_ir_version") if getattr(device, name) is not None]
        return DeviceChange(
            device=device.name,
            add_ops=[] if device.ops == "*" else [op for op in ops if op not in device.ops],
            remove_except_ops=[op for op in ops if op in device.except_ops],
            remove_require=[device.require[lift.rule] for lift in sorted(lifts) if lift.kind == "require"],
            remove_fields=fields,
        )

    def title(self, lifts: Collection[Lift]) -> str:
        ruled = {entry.op for entry in self.device.ops if not isinstance(entry, str)}
        parts = [self._named(lift, lift.op in ruled) for lift in sorted(lifts)]
        count = Counter(needs.issubset(lifts) for needs in self._needs.values())[True]
        nodes = f"{count:,} more {'node' if count == 1 else 'nodes'}"
        return printable(f"Support {some(parts, _LARGEST_SET)} on {self.device.name} ({nodes})")

    def _named(self, lift: Lift, is_ruled: bool) -> str:
        if lift.kind == "op":
            return f"all forms of {lift.op}" if is_ruled else lift.op
        if lift.kind == "require":
            conditions = self.device.require[lift.rule].model_dump(exclude_defaults=True, exclude={"op"})
            return f"{'nodes' if lift.op == '*' else lift.op} beyond the required {' and '.join(conditions)}"
        return "dynamic shapes" if lift.kind == "dynamic-shape" else "the model's own opset"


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
    """No edit to the devices file makes a provider take an operator."""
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
