"""Prices a set of nodes that are kept off, and grows it where that saves cuts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import networkx as nx

from partita.accuracy.narrowed_plan import Names, NarrowedPlan, names_of
from partita.devices.findings import Finding
from partita.planning.simulation.simulator import simulate

# What a subgraph costs at least, as a share of the plan's time: a device that states no launch time still has one.
# A larger share gives fewer pieces, and leaves more work to the fallback.
_LEAST_LAUNCH_SHARE = 0.002
# How many nodes may be simulated in all while gaps are closed. More closes more of them in a very large model.
_MOST_SIMULATED_NODES = 2_000_000


class Price(NamedTuple):
    objective_ms: float
    busy_ms: float
    """The time of all the subgraphs together. It decides between sets that the objective can't tell apart."""


class Pricer:
    """Simulates the plan with some nodes moved off their devices. It ignores limits, which planning meets again."""

    def __init__(self, plans: Sequence[NarrowedPlan]) -> None:
        self._plans = plans
        self._launch_ms = [_LEAST_LAUNCH_SHARE * self._ms(each, frozenset(), 0.0).objective_ms for each in plans]

    def price(self, kept_off: Names) -> Price:
        """The sum over the variants, in O(N + E)."""
        prices = [self._ms(plan, kept_off, ms) for plan, ms in zip(self._plans, self._launch_ms, strict=True)]
        return Price(sum(each.objective_ms for each in prices), sum(each.busy_ms for each in prices))

    def with_gaps_closed(self, kept_off: Mapping[str, Finding]) -> dict[str, Finding]:
        """Adds the neighbours of these nodes that gain less on their device than their cuts cost.

        Each move is priced by itself and kept if it helps, until none does.
        """
        found, best = dict(kept_off), self.price(frozenset(kept_off))
        prices_left = _MOST_SIMULATED_NODES // sum(len(plan.assignment) for plan in self._plans)
        is_improving = True
        while is_improving:
            is_improving = False
            for names, neighbour in [move for plan in self._plans for move in _moves(plan, found)][:prices_left]:
                prices_left -= 1
                price = self.price(names.union(found))
                if price.busy_ms < best.busy_ms and price.objective_ms <= best.objective_ms:
                    found = dict.fromkeys(sorted(names), neighbour.model_copy(update={"cause": "cut"})) | found
                    best, is_improving = price, True
        return found

    @staticmethod
    def _ms(plan: NarrowedPlan, kept_off: Names, least_launch_ms: float) -> Price:
        problem, layout = plan.problem, plan.layout_without(kept_off)
        timing = simulate(problem, layout)
        unstated = least_launch_ms * sum(not problem.instances[each.instance].launch_ms for each in layout)
        return Price(timing.of(problem.objective) + unstated, sum(timing.busy_ms) + unstated)


def _moves(plan: NarrowedPlan, kept_off: Mapping[str, Finding]) -> Iterator[tuple[Names, Finding]]:
    """Sets of nodes that could follow a neighbour off the device, each with that neighbour's finding.

    They are the subgraphs, and where cuts cross a link, their connected parts and single nodes too.
    """
    nodes, topology = plan.problem.nodes, plan.problem.topology
    gone = {at: kept_off[name] for at, node in enumerate(nodes) for name in node.user_names if name in kept_off}
    beside = {
        other: finding
        for at, finding in gone.items()
        for other in (*topology.predecessors[at], *topology.successors[at])
        if other in plan.alternatives and other not in gone
    }
    for instance, members in plan.layout_without(kept_off.keys()):
        if not all(at in plan.alternatives and at not in gone for at in members):
            continue
        parts = [tuple(members)]
        if plan.problem.instances[instance].link:
            graph: nx.Graph[int] = nx.from_dict_of_lists({at: topology.successors[at] for at in members})
            parts += sorted(tuple(sorted(part)) for part in nx.connected_components(graph.subgraph(members)))
            parts += [(at,) for at in members]
        for part in dict.fromkeys(parts):
            if finding := next((beside[at] for at in part if at in beside), None):
                yield frozenset().union(*(names_of(nodes[at]) for at in part)), finding
