"""One level of coarseness of the graph, and the conversions between its candidates and layouts of nodes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from partita.basics.topological_order import topological_order
from partita.partitioners.search.annealer.candidate import AUTOMATIC, CUT, JOIN, Candidate
from partita.partitioners.search.annealer.cluster_graph import Integers, cluster_graph_of, group_leaders, rows
from partita.partitioners.search.contraction import cluster_of
from partita.partitioners.search.ranking import Ranking
from partita.planning.layout import Layout, Subgraph


class Level:
    """A division of the nodes into clusters, which are in a topological order."""

    def __init__(self, ranking: Ranking, clusters: Sequence[Sequence[int]]) -> None:
        self.clusters = clusters
        self.cluster_of = np.array(cluster_of(clusters), np.int32)
        self.graph = cluster_graph_of(ranking, clusters)
        self._allowed_ms = np.where(self.graph.allowed, self.graph.ms, np.inf)
        self.fastest_ms = self._allowed_ms.min(axis=1)
        self._node_ms = np.min([cost.node_ms for cost in ranking.problem.costs], axis=0)

    @cached_property
    def predecessors(self) -> list[list[int]]:
        graph = self.graph
        found: list[dict[int, None]] = [{} for _ in self.clusters]
        for reader, writer in zip(rows(graph.read_start).tolist(), graph.writer[graph.reads].tolist(), strict=True):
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

    def candidate(self, preferred: Integers, order: Integers) -> Candidate:
        """The candidate that puts each cluster on its `preferred` instance, as far as groups and support allow.

        A group follows its slowest cluster. If that instance isn't allowed, it goes to its first cluster's fastest.
        """
        leader = group_leaders(self.graph.next_in_group)
        instance = preferred[_heaviest(leader, self.fastest_ms)[leader]]
        is_allowed = self.graph.allowed[np.arange(len(instance)), instance]
        instance = np.where(is_allowed, instance, self._allowed_ms.argmin(axis=1)[leader])
        cut = np.full_like(leader, AUTOMATIC)
        return Candidate(instance.astype(np.int32), order.astype(np.int32), cut, np.zeros_like(leader))

    def adopt(self, layout: Layout) -> Candidate:
        """The candidate nearest to `layout`: each cluster follows its slowest node."""
        sequence = np.array([node for _, nodes in layout for node in nodes])
        position = np.argsort(sequence)[_heaviest(self.cluster_of, self._node_ms)[: len(self.clusters)]]
        subgraph = np.repeat(np.arange(len(layout)), [len(nodes) for _, nodes in layout])[position]
        order = np.array(topological_order(dict(enumerate(position.tolist())), self.successors), np.int32)
        candidate = self.candidate(np.array([instance for instance, _ in layout], np.int32)[subgraph], order)
        subgraph_starts = np.unique(subgraph[order], return_index=True)[1]
        candidate.cut[order[subgraph_starts[1:]]] = CUT
        return candidate

    def refine(self, candidate: Candidate, coarser: "Level") -> Candidate:
        """The same placement as `candidate`, which is of a `coarser` level."""
        parent = coarser.cluster_of[[nodes[0] for nodes in self.clusters]]
        order = np.argsort(np.argsort(candidate.order)[parent], kind="stable").astype(np.int32)
        # A cluster's cut comes before its first part alone.
        cut = np.where(candidate.cut == JOIN, JOIN, AUTOMATIC)[parent].astype(np.int32)
        first_parts = np.unique(parent, return_index=True)[1]
        cut[first_parts] = candidate.cut
        return Candidate(candidate.instance[parent], order, cut, np.zeros_like(order))

    def layout(self, candidate: Candidate) -> Layout:
        """The subgraphs of a candidate that was scheduled, in the order of their last clusters.

        That order can run, since nothing reads from a subgraph before its last cluster.
        """
        members: dict[int, list[int]] = {}
        subgraphs = candidate.subgraph[candidate.order]
        for cluster, subgraph in zip(candidate.order.tolist(), subgraphs.tolist(), strict=True):
            # This moves the subgraph to the end.
            members[subgraph] = members.pop(subgraph, [])
            members[subgraph].append(cluster)
        layout = []
        for clusters in members.values():
            nodes = sorted([node for cluster in clusters for node in self.clusters[cluster]])
            layout.append(Subgraph(int(candidate.instance[clusters[0]]), nodes))
        return layout


def _heaviest(labels: Integers, weights: np.ndarray) -> Integers:
    """For each label, the index with the most weight among those that have that label."""
    ranked = np.lexsort((-weights, labels))
    numbers, firsts = np.unique(labels[ranked], return_index=True)
    found = np.zeros(len(labels), np.int32)
    found[numbers] = ranked[firsts]
    return found
