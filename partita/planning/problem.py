"""What a strategy is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from partita.modelgraph.graph import Node
from partita.planning.flow_graph import tensor_flow
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.instances import Instance
from partita.planning.layout import Layout
from partita.planning.placement import Placement
from partita.planning.placement_check import resolve
from partita.planning.simulation.simulator import simulate

if TYPE_CHECKING:
    from networkx import DiGraph


@dataclass(frozen=True, slots=True)
class Price:
    latency_ms: float
    period_ms: float


@dataclass(frozen=True, slots=True)
class InstanceLimits:
    """The limits of one instance. One that is None doesn't apply."""

    max_weight_bytes: int | None
    max_memory_bytes: int | None
    max_subgraphs: int | None
    min_subgraph_size: int


class Problem(IndexedProblem):
    """A graph, the device instances, and what each node costs on those that may run it.

    Plug-ins may rely on `nodes`, `objective`, and what is defined here down to `to_networkx`. Tensors and instances are
    passed by name, and a node as itself or by name.
    """

    @property
    def inputs(self) -> tuple[str, ...]:
        """The model's inputs, which start in host memory."""
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        """The model's outputs, which must end in host memory."""
        return self.graph.outputs

    @property
    def instance_names(self) -> list[str]:
        """The names of all instances, in order of priority, so the fallback's come last."""
        return list(self._named)

    def candidates(self, node: Node | str) -> list[str]:
        """The names of the instances that may run `node`, in priority order. Never empty."""
        return [self.instances[instance].name for instance in self.allowed[self._position(node)]]

    def time_ms(self, node: Node | str, instance: str) -> float:
        return self._named[instance].node_ms[self._position(node)]

    def move_ms(self, tensor: str, instance: str) -> float:
        """The time to move `tensor` between host memory and `instance`, either way."""
        return self._named[instance].transfer_ms(self.tensor_bytes(tensor))

    def launch_ms(self, instance: str) -> float:
        """The time to start each subgraph."""
        return self._named[instance].launch_ms

    def weight_bytes(self, node: Node | str) -> int:
        """All the weights that `node` reads. An instance holds one that its nodes share only once."""
        return self.topology.weight_bytes_of([self._position(node)])

    def tensor_bytes(self, tensor: str) -> int:
        return self.graph.tensors[tensor].bytes

    def limits(self, instance: str) -> InstanceLimits:
        device, least = self._named[instance].device, self._named[instance].min_subgraph_size
        return InstanceLimits(device.max_weight_bytes, device.max_memory_bytes, device.max_subgraphs, least)

    def price(self, placement: Placement) -> Price:
        """The predicted times of the plan that `placement` would become."""
        timing = simulate(self, resolve(self, placement).layout)
        return Price(timing.latency_ms, timing.period_ms)

    def to_networkx(self) -> "DiGraph[str]":
        """Keyed by node name. A node has its `op` and the `node` itself; an edge its `tensors` and their `bytes`."""
        writers = {tensor: node.name for node in self.nodes for tensor in node.outputs}
        return tensor_flow(
            {node.name: {"op": node.op, "node": node} for node in self.nodes},
            (
                (writers[name], node.name, name, self.tensor_bytes(name))
                for node in self.nodes
                for name in node.inputs
                if name in writers
            ),
        )

    def placement_of(self, layout: Layout) -> Placement:
        nodes = self.nodes
        return Placement(
            {nodes[node].name: self.instances[instance].name for instance, members in layout for node in members},
            [[nodes[node].name for node in members] for _, members in layout],
        )

    @cached_property
    def _named(self) -> dict[str, Instance]:
        return {instance.name: instance for instance in self.instances}

    def _position(self, node: Node | str) -> int:
        return self.node_index[node if isinstance(node, str) else node.name]
