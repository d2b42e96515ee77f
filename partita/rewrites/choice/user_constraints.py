"""What the user's pins, rules and node lists mean for rewriting. They speak of the nodes before it."""

from collections.abc import Sequence

from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph, Node
from partita.planning.inputs.fallback_rules import apply_rules
from partita.planning.inputs.instances import Instance
from partita.planning.inputs.pins import apply_pins, instances_named
from partita.planning.inputs.plan_options import Pin, PlanOptions


class UserConstraints:
    def __init__(self, graph: Graph, devices: DeviceList, instances: Sequence[Instance], options: PlanOptions) -> None:
        self._graph, self._instances, self._options = graph, instances, options
        names = [node.name for node in graph.nodes]
        self._forced = {names[node] for node in apply_rules(graph, options["partition_config"])[0]}
        self._pins = {names[node]: pins for node, pins in apply_pins(graph, instances, options["pin"])[0].items()}
        self._listed = {name for device in devices.devices for name in device.nodes}

    def obstacle(self, node: Node, device: int) -> str | None:
        """Why the node must not be rewritten for that device."""
        if node.name in self._forced:
            return "the partition config names it"
        if node.name in self._listed:
            return "a device lists it under nodes"
        for pin in self._pins.get(node.name, ()):
            # Rewriting for the pin's own device meets the pin.
            if all(self._instances[instance].device_index != device for instance in pin.instances):
                return "it is pinned"
        return None

    def is_pinned(self, node: Node) -> bool:
        return node.name in self._pins

    def named_nodes(self) -> set[str]:
        """The nodes that a pin, a rule or a device's list speaks of."""
        by_tensor = {node.name for node in self._graph.nodes if self.names_a_tensor_of([node])}
        return {*self._forced, *self._listed, *self._pins, *by_tensor}

    def names_a_tensor_of(self, nodes: Sequence[Node]) -> bool:
        """Whether a rule of the partition config could stop matching if these tensors went."""
        config = self._options["partition_config"]
        return bool(config) and any(name in config for node in nodes for name in (*node.inputs, *node.outputs))

    def barred_operators(self, device: int) -> set[str]:
        """The operators that the user keeps off the device, so that no rewrite may make them for it."""
        own = {index for index, instance in enumerate(self._instances) if instance.device_index == device}
        barred = set()
        for pattern, target in self._options["pin"]:
            if own.isdisjoint(instances_named(target, self._instances)):
                barred.add(pattern.removeprefix("op:"))
        if not self._instances[min(own)].is_fallback:
            barred |= {rule.strip(": ") for rule in self._options["partition_config"].replace("|", "\n").splitlines()}
        return barred

    def options_after(self, rewritten: Graph, replaced: Sequence[Node]) -> PlanOptions:
        """The options in which each pin still covers its nodes, though their operators are gone."""
        pinned = [(node, each.pin) for node in replaced for each in self._pins.get(node.name, ())]
        if not pinned:
            return self._options
        by_name = [Pin(node.name, pin.device) for node, pin in pinned]
        unmatched = {pin for pin in {pin for _, pin in pinned} if apply_pins(rewritten, self._instances, [pin])[1]}
        unmatched |= {pin for pin in by_name if pin.pattern in rewritten.removed_nodes}
        pins = dict.fromkeys([*self._options["pin"], *by_name])
        return self._options | {"pin": [pin for pin in pins if pin not in unmatched]}
