"""What a strategy is given."""

from dataclasses import dataclass

from partita.modelgraph.graph import Node
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout
from partita.planning.placement import Placement
from partita.planning.placement_check import resolve
from partita.planning.simulation.simulator import simulate


@dataclass(frozen=True, slots=True)
class Price:
    latency_ms: float
    period_ms: float


class Problem(IndexedProblem):
    """A graph, the device instances, and what each node may run on.

    Plug-ins may rely on `nodes`, `objective`, `candidates` and `price`. The rest is the built-in strategies'.
    """

    def candidates(self, node: Node) -> list[str]:
        """The names of the instances that may run `node`, in priority order. Never empty."""
        return [self.instances[instance].name for instance in self.allowed[self.node_index[node.name]]]

    def price(self, placement: Placement) -> Price:
        """The predicted times of the plan that `placement` would become."""
        timing = simulate(self, resolve(self, placement).layout)
        return Price(timing.latency_ms, timing.period_ms)

    def placement_of(self, layout: Layout) -> Placement:
        nodes = self.nodes
        return Placement(
            {nodes[node].name: self.instances[instance].name for instance, members in layout for node in members},
            [[nodes[node].name for node in members] for _, members in layout],
        )
