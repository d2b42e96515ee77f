"""Ever coarser versions of a graph, which keep its narrow cuts."""

import math

from partita.partitioners.search.contraction import Contraction
from partita.planning.problem import Problem

_FEWEST_CLUSTERS = 24
"""The size of the coarsest level. Fewer clusters would be searched faster, but leave too few places to cut."""
_LARGEST_SHARE = 0.25
"""The most that a cluster has of an instance's fair part of the work, or of its room. Larger ones balance badly."""


def coarsened(problem: Problem) -> list[list[list[int]]]:
    """The clusters of each level, from single nodes on. Each level has about half as many as the one before."""
    contraction = _Coarsening(problem)
    levels = [[[node] for node in range(len(problem.nodes))]]
    while len(levels[-1]) > _FEWEST_CLUSTERS:
        contraction.contract(fewest=max(_FEWEST_CLUSTERS, len(levels[-1]) // (2 if len(levels[-1]) < 4000 else 4)))
        if len(contraction.members) > 0.9 * len(levels[-1]):
            break
        levels.append(contraction.clusters())
    return levels


class _Coarsening(Contraction):
    """Merges light clusters across heavy tensors first, like the heavy-edge matching of multilevel partitioners."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.topology)
        topology, instances = problem.topology, problem.instances
        ms = problem.least_ms
        speeds = [1 / (sum(each.node_ms) + 1e-300) for each in instances]
        fair_ms = sum(ms) * max(speeds) / sum(speeds) or 1.0
        room = min((limit for limit in problem.weight_room if limit), default=math.inf)
        weights = [topology.bytes_of_weights(own) / room for own in topology.weights]
        self._size = [max(time / fair_ms, weight) for time, weight in zip(ms, weights, strict=True)]
        self._tiny = 0.01 * sum(self._size) / len(ms) + 1e-12
        """The size of a node that takes next to no time or room, such as a Reshape."""
        self._few_bytes = 0.01 * sum(topology.tensor_bytes) / max(1, len(topology.tensor_bytes)) + 1
        masks = {allowed: sum(1 << each for each in allowed) for allowed in set(problem.allowed)}
        # Clusters that must share an instance form a unit, which has the size and the choices of them all.
        self._leader = list(range(len(ms)))
        self._choices = [masks[allowed] for allowed in problem.allowed]
        self._unit_size = list(self._size)
        for members in topology.groups:
            for node in members[1:]:
                self._unite(members[0], node)

    def loss(self, tail: int, head: int) -> float:
        one, other = self._unit(tail), self._unit(head)
        sizes = (self._size[tail], self._size[head]) if one == other else (self._unit_size[one], self._unit_size[other])
        shared = self._choices[one] & self._choices[other]
        if not shared or (sum(sizes) > _LARGEST_SHARE and min(sizes) > self._tiny):
            return math.inf
        loss = (sizes[0] + self._tiny) * (sizes[1] + self._tiny) / (self.after[tail][head] + self._few_bytes)
        for unit in (one, other):
            if self._choices[unit] != shared:
                # Only a tiny cluster gives up instances for its neighbour's sake.
                loss *= 100 if self._unit_size[unit] <= 10 * self._tiny else math.inf
        return loss * 1e-3 if one == other else loss

    def absorb(self, kept: int, gone: int) -> None:
        self._size[kept] += self._size[gone]
        self._unite(kept, gone)

    def _unit(self, node: int) -> int:
        leader = self._leader
        while leader[node] != node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    def _unite(self, one: int, other: int) -> None:
        one, other = self._unit(one), self._unit(other)
        if one != other:
            self._leader[other] = one
            self._unit_size[one] += self._unit_size[other]
            self._choices[one] &= self._choices[other]
