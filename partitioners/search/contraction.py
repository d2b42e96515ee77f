"""Merges neighbouring nodes into clusters, with no cycle between them."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from partita.basics.topological_order import topological_order
from partita.planning.inputs.topology import Topology

# A merge with a hub re-rates only this many of its neighbours at once, to stay near-linear.
_MOST_NEIGHBOURS = 16


class Contraction(ABC):
    """Contracts the edge with the least `loss`, again and again: about O(E log E).

    An edge qualifies if it is its tail's only way out or its head's only way in, so no other path joins its ends.
    That reduces any series-parallel graph to one node. A cluster is known by one of its nodes.
    """

    def __init__(self, topology: Topology) -> None:
        count = len(topology.reads)
        self.members = {node: [node] for node in range(count)}
        self.before: list[dict[int, int]] = [{} for _ in range(count)]
        """For each cluster, the bytes that it reads from each other one."""
        self.after: list[dict[int, int]] = [{} for _ in range(count)]
        for tail, tensors in enumerate(topology.writes):
            for tensor in tensors:
                for head in topology.readers[tensor]:
                    size = self.after[tail].get(head, 0) + topology.tensor_bytes[tensor]
                    self.after[tail][head] = self.before[head][tail] = size
        self._edges: list[tuple[float, int, int]] = []

    @abstractmethod
    def loss(self, tail: int, head: int) -> float:
        """What merging the two would give up. Infinite if they must stay apart."""

    @abstractmethod
    def absorb(self, kept: int, gone: int) -> None:
        """Called when cluster `gone` is merged into `kept`, so that a subclass can add up its figures for the two."""

    def contract(self, most_loss: float = math.inf, fewest: int = 1) -> None:
        """Merge until `fewest` clusters are left, or each merge would lose more than `most_loss`."""
        self._edges = []
        for tail in self.members:
            for head in self.after[tail]:
                self._rate(tail, head)
        while self._edges and len(self.members) > fewest and self._edges[0][0] <= most_loss:
            loss, tail, head = heapq.heappop(self._edges)
            if head not in self.after[tail]:
                continue
            if self._qualifies(tail, head) and self.loss(tail, head) <= loss:
                self._merge(tail, head)
            else:
                self._rate(tail, head)

    def clusters(self) -> list[list[int]]:
        """The clusters in an order that runs, each with its nodes in such an order."""
        last = {cluster: max(nodes) for cluster, nodes in self.members.items()}
        return [sorted(self.members[cluster]) for cluster in topological_order(last, self.after)]

    def _qualifies(self, tail: int, head: int) -> bool:
        return len(self.after[tail]) == 1 or len(self.before[head]) == 1

    def _rate(self, tail: int, head: int) -> None:
        if self._qualifies(tail, head) and (loss := self.loss(tail, head)) < math.inf:
            heapq.heappush(self._edges, (loss, tail, head))

    def _merge(self, tail: int, head: int) -> None:
        del self.after[tail][head], self.before[head][tail]
        kept, gone = sorted((tail, head), key=lambda each: -len(self.before[each]) - len(self.after[each]))
        self.absorb(kept, gone)
        shorter, longer = sorted((self.members[kept], self.members.pop(gone)), key=len)
        longer += shorter
        self.members[kept] = longer
        tails, heads = list(self.before[gone]), list(self.after[gone])
        for own, theirs in ((self.before, self.after), (self.after, self.before)):
            for other, size in own[gone].items():
                del theirs[other][gone]
                own[kept][other] = theirs[other][kept] = max(own[kept].get(other, 0), size)
            own[gone] = {}
        for other in self.before[kept] if len(self.before[kept]) <= _MOST_NEIGHBOURS else tails:
            self._rate(other, kept)
        for other in self.after[kept] if len(self.after[kept]) <= _MOST_NEIGHBOURS else heads:
            self._rate(kept, other)


def cluster_of(clusters: Sequence[Sequence[int]]) -> list[int]:
    """Each node's position in `clusters`."""
    found = [0] * sum(map(len, clusters))
    for position, nodes in enumerate(clusters):
        for node in nodes:
            found[node] = position
    return found
