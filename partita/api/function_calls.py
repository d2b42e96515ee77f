"""Decides which calls of model-local functions a request inlines."""

from collections.abc import Set
from fnmatch import fnmatchcase

from partita.api.options import Options
from partita.basics.field_types import operator_name
from partita.devices.cost_tables import CostLayers
from partita.devices.spec import Device, DeviceList
from partita.modelgraph.graph import Graph


class InliningPolicy:
    """A call is inlined if its nodes could go to several instances, and nothing in the request speaks of the call."""

    def __init__(self, devices: DeviceList, options: Options, costs: CostLayers) -> None:
        *accelerators, fallback = devices.devices
        self._offloaded = {op for device in accelerators for op in _named_operators(device)}
        self._named_ops = self._offloaded | _named_operators(fallback)
        if not options["cache"]:
            self._named_ops |= _timed_operators(costs, devices)
        self._named_nodes = {name for device in devices.devices for name in device.nodes}
        self._pins, self._config = [pin.pattern for pin in options["pin"]], options["partition_config"]
        may_take_any = (
            each.ops == "*" or each.is_answered or each.nodes or options["rewrite"] for each in accelerators
        )
        # A fixed cache is made from the nodes themselves.
        self._divides_any = fallback.count > 1 or bool(options["cache"]) or any(may_take_any)

    def __call__(self, name: str, op: str, inner_ops: Set[str]) -> bool:
        if name in self._named_nodes or operator_name(op) in self._named_ops or op in self._config:
            return False
        if any(pin == name or fnmatchcase(name, pin) or fnmatchcase(op, pin.removeprefix("op:")) for pin in self._pins):
            return False
        return self._divides_any or not self._offloaded.isdisjoint(inner_ops)


def has_answered_calls(graph: Graph, calls: Set[str], devices: DeviceList) -> bool:
    """Whether a provider's saved answers speak of one of `calls` as one node, as those of the first releases do."""
    saved = [device.answers for device in devices.devices if device.answers]
    answered = {signature for answers in saved for signature in (*answers.accepted, *answers.refused)}
    return any(node.name in calls and node.signature in answered for node in graph.nodes)


def _timed_operators(costs: CostLayers, devices: DeviceList) -> set[str]:
    """The operators in the devices' cost tables. A table that times a call has no times for the nodes inside it."""
    kinds = [kind for table in costs.all_tables for kind in table.kinds if any(map(kind.prices, devices.devices))]
    return {cost.op for kind in kinds for cost in kind.nodes}


def _named_operators(device: Device) -> set[str]:
    entries = [*(() if device.ops == "*" else device.ops), *device.except_ops, *device.require]
    return {entry if isinstance(entry, str) else entry.op for entry in entries}
