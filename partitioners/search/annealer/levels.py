"""One level of coarseness, and the ways between its drafts and layouts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from partita.basics.topological_order import topological_order
from partita.partitioners.search.annealer.network import Integers, network_of, rows, units
from partita.partitioners.search.annealer.state import AUTOMATIC, CUT, JOIN, Draft
from partita.partitioners.search.contraction import cluster_of
from partita.partitioners.search.ranking import Ranking
from partita.planning.layout import Layout, Subgraph


class Level:
    def __init__(self, ranking: Ranking, clusters: Sequence[Sequence[int]]) -> None:
        self.clusters = clusters
        self.home = np.array(cluster_of(clusters), np.int32)
        self.network = network = network_of(ranking, clusters)
        self.fastest_ms = np.where(network.allowed, network.ms, np.inf).min(axis=1)
        self._node_ms = np.min([cost.node_ms for cost in ranking.problem.costs], axis=0)

    @cached_property
    def predecessors(self) -> list[list[int]]:
        network = self.network
        found: list[dict[int, None]] = [{} for _ in self.clusters]
        for reader, writer in zip(
            rows(network.read_start).tolist(), network.writer[network.reads].tolist(), strict=True
        ):
            if writer >= 0:
                found[reader][writer] = None
        return [list(before) for before in found]

    @cached_property
    def successors(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.clusters]
        for cluster, before in enumerate(self.predecessors):
            for earlier in before:
                found[earlier].append(cluster)
        return found

    def draft(self, wishes: Integers, order: Integers) -> Draft:
        """Each set of clusters that must share an instance goes where its slowest one wishes, if it may."""
        network, unit = self.network, units(self.network.mate)
        where = wishes[_heaviest(unit, self.fastest_ms)[unit]]
        otherwise = np.where(network.allowed, network.ms, np.inf).argmin(axis=1)[unit]
        where = np.where(network.allowed[np.arange(len(where)), where], where, otherwise)
        return Draft(where.astype(np.int32), order.astype(np.int32), np.full_like(unit, AUTOMATIC), np.zeros_like(unit))

    def adopt(self, layout: Layout) -> Draft:
        """The draft nearest to `layout`: each cluster follows its slowest node."""
        sequence = np.array([node for _, nodes in layout for node in nodes])
        position = np.argsort(sequence)[_heaviest(self.home, self._node_ms)[: len(self.clusters)]]
        subgraph = np.repeat(np.arange(len(layout)), [len(nodes) for _, nodes in layout])[position]
        order = np.array(topological_order(dict(enumerate(position.tolist())), self.successors), np.int32)
        draft = self.draft(np.array([instance for instance, _ in layout], np.int32)[subgraph], order)
        draft.cut[order[np.unique(subgraph[order], return_index=True)[1][1:]]] = CUT
        return draft

    def refine(self, draft: Draft, coarser: "Level") -> Draft:
        """The same placement as `draft`, which is of a `coarser` level."""
        parent = coarser.home[[nodes[0] for nodes in self.clusters]]
        order = np.argsort(np.argsort(draft.order)[parent], kind="stable").astype(np.int32)
        cut = np.where(draft.cut == JOIN, JOIN, AUTOMATIC)[parent].astype(np.int32)
        firsts = np.unique(parent, return_index=True)[1]
        cut[firsts] = draft.cut
        return Draft(draft.where[parent], order, cut, np.zeros_like(order))

    def layout(self, draft: Draft) -> Layout:
        """The subgraphs of a draft that was scheduled. Nothing reads from one before its last cluster has run."""
        members: dict[int, list[int]] = {}
        for cluster, subgraph in zip(draft.order.tolist(), draft.subgraph[draft.order].tolist(), strict=True):
            members[subgraph] = members.pop(subgraph, [])
            members[subgraph].append(cluster)
        return [
            Subgraph(int(draft.where[own[0]]), sorted([node for cluster in own for node in self.clusters[cluster]]))
            for own in members.values()
        ]


def _heaviest(sets: Integers, weights: np.ndarray) -> Integers:
    """For each number in `sets`, the position that has it and the most weight."""
    ranked = np.lexsort((-weights, sets))
    numbers, firsts = np.unique(sets[ranked], return_index=True)
    found = np.zeros(len(sets), np.int32)
    found[numbers] = ranked[firsts]
    return found
