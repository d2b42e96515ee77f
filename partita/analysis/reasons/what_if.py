"""Why a device that may run a node doesn't: a limit that the move would break, or what the move would cost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from partita.analysis.relocation import Relocator, connected_runs
from partita.planning.layout import Layout
from partita.planning.limits.violations import violations
from partita.planning.limits.weight_ledger import WeightLedger
from partita.planning.problem import Problem
from partita.planning.simulation.overlap import shared_period_ms
from partita.planning.simulation.simulator import simulate

# A simulated move visits every node several times. This many nodes in all take about two seconds.
_SIMULATED_NODES = 250_000
_FEWEST_SIMULATED = 2


class MoveVerdict(NamedTuple):
    limit: str | None = None
    """The limit that the move would break, if any."""
    cost_ms: float = 0.0
    estimated: bool = False
    nodes: int = 1
    """How many nodes had to move together."""


class WhatIf:
    """Simulates moves until its work is spent, and adds up local changes from then on. Ask what matters first."""

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._problem = problem
        self._relocator = Relocator(problem, layout)
        self._ms = simulate(problem, layout).of(problem.objective)
        self._simulations_left = max(
            _FEWEST_SIMULATED, _SIMULATED_NODES // max(1, len(problem.nodes)) - len(problem.instances) // 8
        )
        self._groups = {node: members for members in problem.topology.groups for node in members}
        self._ledger = WeightLedger(problem, layout)
        self._busiest = sorted(range(len(problem.instances)), key=self._relocator.busy_ms.__getitem__, reverse=True)
        self._subgraphs = Counter(subgraph.instance for subgraph in layout)
        self._runs: dict[int, dict[int, list[int]]] = {}
        self._verdicts: dict[tuple[int, int, int], MoveVerdict] = {}

    def moved(self, node: int, instances: Sequence[int]) -> MoveVerdict:
        """What moving the node to one device would do. `instances` are those of that device which may run it."""
        verdict = self._judged(self._groups.get(node, [node]), instances)
        if verdict.limit in ("min_subgraph_size", "max_subgraphs"):
            # Alone it would be a subgraph of its own. With the neighbours that could go too, it may keep the limits.
            return self._judged(self._run_of(node, instances[0]), instances)
        return verdict

    def _run_of(self, node: int, instance: int) -> list[int]:
        if instance not in self._runs:
            problem, device = self._problem, self._problem.instances[instance].device
            outside = [
                each
                for each, at in enumerate(self._relocator.assignment)
                if problem.instances[at].device is not device and instance in problem.allowed[each]
            ]
            self._runs[instance] = {}
            for run in connected_runs(problem.topology, outside):
                whole = sorted({member for each in run for member in self._groups.get(each, (each,))})
                self._runs[instance].update(dict.fromkeys(run, whole))
        return self._runs[instance][node]

    def _judged(self, nodes: list[int], instances: Sequence[int]) -> MoveVerdict:
        key = (nodes[0], len(nodes), instances[0])
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(nodes, instances)._replace(nodes=len(nodes))
        return self._verdicts[key]

    def _judge(self, nodes: list[int], instances: Sequence[int]) -> MoveVerdict:
        problem = self._problem
        weights = problem.topology.weights_of(nodes)
        shared = set(instances).intersection(*{problem.allowed[node] for node in nodes if len(nodes) > 1})
        roomy = [each for each in sorted(shared) if self._ledger.fits(each, weights)]
        if not roomy:
            device = problem.instances[instances[0]].device
            is_weights = device.max_weight_bytes == problem.weight_room[instances[0]]
            return MoveVerdict("max_weight_bytes" if is_weights else "max_memory_bytes")
        target = self._relocator.nearest(nodes, roomy)
        if not self._simulations_left:
            return self._estimated(nodes, target)
        self._simulations_left -= 1
        layouts = self._relocator.layouts(dict.fromkeys(nodes, target))
        broken = [violations(problem, layout) for layout in layouts]
        if all(broken):
            return MoveVerdict(min(broken[-1], key=lambda violation: violation.instance != target).limit)
        valid = (layout for layout, faults in zip(layouts, broken, strict=True) if not faults)
        return MoveVerdict(None, min(simulate(problem, layout).of(problem.objective) for layout in valid) - self._ms)

    def _estimated(self, nodes: list[int], target: int) -> MoveVerdict:
        problem, relocator = self._problem, self._relocator
        instance, topology = problem.instances[target], problem.topology
        neighbours = (other for node in nodes for other in topology.predecessors[node] + topology.successors[node])
        if all(relocator.assignment[other] != target for other in neighbours):
            if len(nodes) < instance.min_subgraph_size:
                return MoveVerdict("min_subgraph_size")
            if instance.device.max_subgraphs == self._subgraphs[target]:
                return MoveVerdict("max_subgraphs")
        changes = relocator.time_changes(nodes, target)
        if not problem.objective.is_streamed:
            return MoveVerdict(None, sum(changes.values()), estimated=True)
        return MoveVerdict(None, self._period_after(changes) - self._ms, estimated=True)

    def _period_after(self, changes: Mapping[int, float]) -> float:
        """The period once these instances' busy times have changed by these amounts."""
        busy_ms = self._relocator.busy_ms
        if self._problem.overlap_costs:
            shares = [instance.core_share for instance in self._problem.instances]
            return shared_period_ms(shares, [ms + changes.get(index, 0.0) for index, ms in enumerate(busy_ms)])
        # Of the instances that don't change, only the busiest matters.
        rivals = [*changes, *self._busiest[: len(changes) + 1]]
        return max(busy_ms[index] + changes.get(index, 0.0) for index in rivals)
