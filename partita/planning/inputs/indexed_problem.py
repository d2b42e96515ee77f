"""A problem in the form that the algorithms work on: nodes, tensors and instances are integer indexes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from partita.basics.progress import Progress, no_progress
from partita.devices.costs import DeviceCosts
from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph, Node
from partita.planning.inputs.candidates import find_candidates
from partita.planning.inputs.instances import instances_of
from partita.planning.inputs.plan_options import Objective, PlanOptions
from partita.planning.inputs.topology import Topology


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
    ) -> None:
        self.graph = graph
        self.devices = devices
        self.costs = costs
        self.options = options
        self.progress = progress
        self.topology = topology or Topology.of(graph)
        self.instances = instances_of(devices, costs, options)
        found = find_candidates(graph, self.topology, self.instances, options)
        self.allowed = found.allowed
        self.restrictions = found.restrictions
        self.warnings = found.warnings

    @property
    def nodes(self) -> Sequence[Node]:
        """In an order that runs."""
        return self.graph.nodes

    @property
    def objective(self) -> Objective:
        return self.options.objective

    @property
    def fallback(self) -> int:
        """The fallback's first instance."""
        return next(index for index, instance in enumerate(self.instances) if instance.is_fallback)

    @cached_property
    def node_index(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(self.nodes)}

    def with_devices(self, devices: DeviceList) -> Self:
        """The same problem on devices that differ in support, limits or count, but not in cost."""
        return type(self)(self.graph, devices, self.costs, self.options, topology=self.topology)
