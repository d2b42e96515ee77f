"""A problem in the form that the algorithms work on: nodes, tensors and instances are integer indexes."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self

from partita.basics.errors import quoted
from partita.basics.progress import Progress, no_progress
from partita.devices.costs import DeviceCosts
from partita.devices.spec import Device, DeviceList
from partita.modelgraph.graph import Graph, Node
from partita.planning.inputs.candidates import find_candidates
from partita.planning.inputs.instances import instances_of
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.inputs.topology import Topology
from partita.planning.inputs.variant_weights import extra_copies
from partita.planning.inputs.weight_copies import WeightCopies
from partita.planning.layout import Layout
from partita.planning.objective import Objective


class IndexedProblem:
    """A graph, the device instances, and what each node may run on."""

    def __init__(
        self,
        graph: Graph,
        devices: DeviceList,
        costs: Sequence[DeviceCosts],
        options: PlanOptions,
        progress: Progress = no_progress,
        topology: Topology | None = None,
        moving: frozenset[str] = frozenset(),
    ) -> None:
        self.graph = graph
        self.devices = devices
        self.costs = costs
        self.options = options
        self.progress = progress
        self.moving = moving
        """The inputs of the states that pass through the host, though an instance could keep them."""
        self.known_layouts: tuple[Layout, ...] = ()
        # Which state is kept depends on the devices.
        self.topology = topology if topology and not topology.state else Topology.of(graph)
        self.instances = instances_of(devices, costs, options, self.topology.tensor_bytes)
        found = find_candidates(graph, self.topology, self.instances, options, moving)
        self.allowed = found.allowed
        """The instances that may run each node, in priority order."""
        self.restrictions = found.restrictions
        self.warnings = found.warnings
        self.state = found.state
        self.split_state = found.split_state
        if kept := {pair: nodes for pair, nodes in found.state.items() if pair not in found.split_state}:
            self.topology = self.topology.with_state_kept(kept, found.groups)
        self._extra_copies = [extra_copies(graph, device.runtime) for device in devices.devices]
        self._variants = max(graph.variant_counts.values(), default=1)
        room = [self._weight_room(device, own) for device, own in zip(devices.devices, self._extra_copies, strict=True)]
        self.weight_room = tuple(room[instance.device_index] for instance in self.instances)
        """The most bytes of weights that each instance's limits could allow. Infinite where it has none."""
        self._barred_copies = found.barred_copies
        self._copies: dict[int, WeightCopies] = {}
        is_limited = min(self.weight_room) < math.inf
        if graph.weight_nodes and (is_limited or self.topology.has_stored_forms):
            stored = [self._limited_weights(node) for node in range(len(graph.nodes))]
            self.topology = self.topology.with_weights(graph, stored)

    @property
    def nodes(self) -> Sequence[Node]:
        """The graph's nodes, in an order that runs."""
        return self.graph.nodes

    @property
    def objective(self) -> Objective:
        return Objective(self.options["objective"])

    @property
    def fallback(self) -> int:
        """The fallback's first instance."""
        return next(index for index, instance in enumerate(self.instances) if instance.is_fallback)

    @cached_property
    def overlap_costs(self) -> bool:
        """Whether subgraphs could lose time by running at once."""
        is_crowded = round(sum(instance.core_share for instance in self.instances), 9) > 1
        return is_crowded or (len(self.instances) > 1 and any(instance.wake_ms for instance in self.instances))

    @cached_property
    def node_index(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(self.nodes)}

    @cached_property
    def units(self) -> list[Sequence[int]]:
        """The sets of nodes that can't be divided, in running order: each group, and each other node."""
        groups = {members[0]: members for members in self.topology.groups}
        grouped = {node for members in groups.values() for node in members}
        return [groups.get(node, (node,)) for node in range(len(self.nodes)) if node in groups or node not in grouped]

    @cached_property
    def twins(self) -> list[range]:
        """For each instance, all the instances of its device."""
        twins: list[range] = []
        for device in self.devices.devices:
            twins += [range(len(twins), len(twins) + device.count)] * device.count
        return twins

    @cached_property
    def allowed_devices(self) -> list[tuple[int, ...]]:
        """For each node, the devices that have an instance which may run it."""
        devices = {
            allowed: tuple(dict.fromkeys(self.instances[instance].device_index for instance in allowed))
            for allowed in set(self.allowed)
        }
        return [devices[allowed] for allowed in self.allowed]

    @cached_property
    def least_ms(self) -> list[float]:
        """Each node's time on the fastest instance that may run it."""
        tables = {instance.device_index: instance.node_ms for instance in self.instances}
        return [min([tables[device][node] for device in devices]) for node, devices in enumerate(self.allowed_devices)]

    @cached_property
    def tied_state(self) -> frozenset[str]:
        """The inputs of the kept states that tie several nodes to one instance."""
        kept = ((pair, nodes) for pair, nodes in self.state.items() if pair not in self.split_state)
        return frozenset(pair.input for pair, nodes in kept if len(set(nodes)) > 1)

    @cached_property
    def restricting_state(self) -> frozenset[str]:
        """The inputs of the kept states that take an instance from some node."""
        return frozenset(each.detail for found in self.restrictions.values() for each in found if each.kind == "state")

    @cached_property
    def host_state(self) -> list[int]:
        """The old and new values of the states that no instance keeps. They count on a fallback without a link."""
        if not self.split_state or self.instances[self.fallback].link:
            return []
        names = {name for pair in self.split_state for name in pair}
        names.update(each.output for each in (self.graph.cache.tensors if self.graph.cache else ()))
        return [tensor for tensor, name in enumerate(self.topology.tensor_names) if name in names]

    def group_title(self, members: Sequence[int]) -> str:
        topology = self.topology
        state = [topology.tensor_names[topology.state[node][0]] for node in members if node in topology.state]
        return (
            f"group of the state {quoted(state[0])}" if state else f"group {quoted(self.nodes[members[0]].group or '')}"
        )

    def copies(self, instance: int) -> WeightCopies:
        """How the instance's pieces get the weights that the model computes."""
        index = self.instances[instance].device_index
        if index not in self._copies:
            own = {at for at, each in enumerate(self.instances) if each.device_index == index}
            pairs = zip(self.nodes if self.graph.weight_nodes else (), self.allowed, strict=False)
            readers = [node for node, allowed in pairs if node.weights and not own.isdisjoint(allowed)]
            barred = {name for name, instances in self._barred_copies.items() if own <= instances}
            self._copies[index] = WeightCopies(self.graph, self.instances[instance].device, readers, barred)
        return self._copies[index]

    def held_bytes(self, instance: int, nodes: Sequence[int]) -> int:
        """The size of the weights that the instance stores for these nodes, each once."""
        if self.graph.weight_nodes and not self._is_limited(instance):
            stored = self.copies(instance).stored({name for node in nodes for name in self.nodes[node].weights})
            own = sum(self.nodes[node].weight_bytes for node in nodes)
            return own + sum(self.graph.tensors[name].bytes for name in stored)
        return self.topology.weight_bytes_of(nodes)

    def loaded_bytes(self, instance: int, nodes: Sequence[int]) -> int:
        """The memory that the weights of one subgraph take, with the copies that its variants keep."""
        held = self.held_bytes(instance, nodes)
        if self._variants == 1:
            return held
        extra = self._extra_copies[self.instances[instance].device_index]
        stored = self.copies(instance).stored({name for node in nodes for name in self.nodes[node].weights})
        copied = sum(extra.get(name, 0) * self.graph.tensors[name].bytes for name in stored)
        return held + copied + (self._variants - 1) * sum(self.nodes[node].weight_bytes for node in nodes)

    def computed_weight_bytes(self, instance: int, node: int) -> int:
        """The size of the weights that the piece makes for `node`, as by dequantizing. They are live while it runs."""
        return self.copies(instance).computed_bytes(self.nodes[node].weights) if self.graph.weight_nodes else 0

    def _weight_room(self, device: Device, extra: Mapping[str, int]) -> float:
        """With V variants, weights take V times their size, less what is saved on those that have fewer copies."""
        memory = device.max_memory_bytes
        if memory is not None and extra:
            tensors, weights = self.graph.tensors, self.graph.variant_counts
            saved = sum((self._variants - 1 - extra.get(name, 0)) * tensors[name].bytes for name in weights)
            memory = min(memory, (memory + saved) // self._variants)
        return min(math.inf if limit is None else limit for limit in (device.max_weight_bytes, memory))

    def _is_limited(self, instance: int) -> bool:
        return self.weight_room[instance] < math.inf

    def _limited_weights(self, node: int) -> Iterable[str]:
        """The node's weights as limits count them. Searches need one answer, so every limited device's form counts."""
        weights = self.nodes[node].weights
        limited = {self.copies(instance): None for instance in self.allowed[node] if self._is_limited(instance)}
        return dict.fromkeys(name for copies in limited for name in copies.stored(weights)) or weights

    def with_devices(self, devices: DeviceList) -> Self:
        """The same problem on devices that differ in support, limits or count, but not in cost."""
        return type(self)(self.graph, devices, self.costs, self.options, topology=self.topology, moving=self.moving)

    def with_moving(self, moving: frozenset[str]) -> Self:
        """The same problem, with these states passing through the host."""
        return type(self)(self.graph, self.devices, self.costs, self.options, self.progress, moving=moving)

    def within(self, deadline_s: float | None) -> Self:
        """The same problem with its share of the deadline, for one of several searches."""
        limited = copy.copy(self)
        limited.options = self.options | {"deadline_s": deadline_s}
        return limited

    def starting_from(self, layouts: Iterable[Layout]) -> Self:
        """The same problem with good layouts of similar ones, which shorten a search. They may be invalid here."""
        started = copy.copy(self)
        started.known_layouts = tuple(layouts)
        return started
