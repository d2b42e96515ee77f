"""Keeps count of the weights that each instance holds, for whatever places nodes one after another."""

import math
from collections.abc import Sequence

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout


class WeightLedger:
    """An instance holds a weight once, however many of its nodes read it."""

    def __init__(self, problem: IndexedProblem, layout: Layout = (), room: Sequence[float] | None = None) -> None:
        """The instances start with the weights of `layout`. `room` replaces what their limits allow."""
        self._topology = problem.topology
        self._held: list[set[int]] = [set() for _ in problem.instances]
        self.left = list(problem.weight_room if room is None else room)
        """The bytes that each instance can still take."""
        for instance, nodes in layout:
            self.add(instance, self._topology.weights_of(nodes))

    def new_bytes(self, instance: int, weights: set[int]) -> int:
        """The size of those of `weights` that the instance doesn't hold yet."""
        return self._topology.bytes_of_weights(weights - self._held[instance])

    def fits(self, instance: int, weights: set[int]) -> bool:
        left = self.left[instance]
        return left == math.inf or self.new_bytes(instance, weights) <= left

    def add(self, instance: int, weights: set[int]) -> None:
        self.left[instance] -= self.new_bytes(instance, weights)
        self._held[instance] |= weights
