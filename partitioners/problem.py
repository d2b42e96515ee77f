"""What a strategy is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from devices.costs import DeviceCosts
from devices.spec import DeviceList
from modelgraph.graph import Graph, Node
from modelgraph.progress import Progress, no_progress
from partitioners.candidates import find_candidates
from partitioners.contract import Placement
from partitioners.instances import instances_of
from partitioners.layout import Layout
from partitioners.options import Objective, PlanOptions
from partitioners.topology import Topology


@dataclass(frozen=True, slots=True)
class Price:
    latency_ms: float
    period_ms: float


class Problem:
    """A graph, the device instances, and what each node may run on.

    Plug-ins may rely on `nodes`, `objective`, `candidates` and `price`. The rest is the built-in strategies'.
    """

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

    def candidates(self, node: Node) -> list[str]:
        """The names of the instances that may run `node`, in priority order. Never empty."""
        return [self.instances[instance].name for instance in self.allowed[self.node_index[node.name]]]

    def price(self, placement: Placement) -> Price:
        """The predicted times of the plan that `placement` would become."""
        # Imported here, since both are written in terms of this class.
        from partitioners.placements import resolve
        from partitioners.simulator import simulate

        timing = simulate(self, resolve(self, placement).layout)
        return Price(timing.latency_ms, timing.period_ms)

    @property
    def fallback(self) -> int:
        """The fallback's first instance."""
        return next(index for index, instance in enumerate(self.instances) if instance.is_fallback)

    @cached_property
    def node_index(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(self.nodes)}

    def placement_of(self, layout: Layout) -> Placement:
        nodes = self.nodes
        return Placement(
            {nodes[node].name: self.instances[instance].name for instance, members in layout for node in members},
            [[nodes[node].name for node in members] for _, members in layout],
        )

    def with_devices(self, devices: DeviceList) -> "Problem":
        """The same problem on devices that differ in support, limits or count, but not in cost."""
        return Problem(self.graph, devices, self.costs, self.options, topology=self.topology)
