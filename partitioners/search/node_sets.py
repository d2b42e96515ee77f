"""Every subgraph that a small graph could have, as a bit mask over its nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from partita.planning.layout import Subgraph
from partita.planning.limits.violations import is_bound_to_device
from partita.planning.problem import Problem

# What each counts for, in steps of the exact search. A wide graph has 2^n sets of nodes, and 3^n states in
# all to order them.
_STEPS_A_SET, _STEPS_A_STATE = 0.1, 0.5


@lru_cache(maxsize=2**15)
def members(mask: int) -> tuple[int, ...]:
    """The positions of the bits that are set."""
    return tuple(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


@dataclass(frozen=True, slots=True)
class NodeSet:
    order: tuple[int, ...]
    """The running order with the least peak, where memory is limited."""
    needs: int
    """The nodes outside that it reads from."""
    is_bound: bool
    """Whether one of its nodes may run on only one device, so that the minimum size gives way."""
    weight_bytes: int
    peak_bytes: int
    """The least peak of the tensors that it reads and makes, and the weights that it computes."""


class NodeSets:
    def __init__(self, problem: Problem, spend: Callable[[float], None]) -> None:
        """`spend` is told the work done, and may raise to end it."""
        self._problem, self._spend = problem, spend
        self.before = [sum(1 << node for node in nodes) for nodes in problem.topology.predecessors]
        self.after = [sum(1 << node for node in nodes) for nodes in problem.topology.successors]
        self.limits_memory = any(each.device.max_memory_bytes is not None for each in problem.instances)
        # State is held all along, so no order changes what it takes.
        state = {tensor for tensors in problem.topology.state.values() for tensor in tensors}
        self._sizes = [0 if tensor in state else size for tensor, size in enumerate(problem.topology.memory_bytes)]
        self._known: dict[tuple[int, int], NodeSet] = {}

    def runnable(self, among: int, done: int) -> list[int]:
        """The sets `among` some nodes that could run next, the largest first."""
        found = [0]
        for node in members(among):
            missing = self.before[node] & ~done
            found += [nodes | 1 << node for nodes in found if not missing & ~nodes]
        self._spend(_STEPS_A_SET * len(found))
        return sorted(found[1:], key=lambda nodes: -nodes.bit_count())

    def of(self, nodes: int, instance: int) -> NodeSet:
        problem = self._problem
        # Devices differ in the weights that they compute.
        key = (nodes, problem.instances[instance].device_index if problem.graph.weight_nodes else 0)
        if key not in self._known:
            order, needs = members(nodes), 0
            for node in order:
                needs |= self.before[node] & ~nodes
            peak, order = self._least_peak(nodes, instance) if self.limits_memory else (0, order)
            weights = problem.topology.weight_bytes_of(order)
            self._known[key] = NodeSet(order, needs, is_bound_to_device(problem, Subgraph(0, order)), weights, peak)
        return self._known[key]

    def _least_peak(self, nodes: int, instance: int) -> tuple[int, tuple[int, ...]]:
        """The least peak and its order, by a dynamic program over the sets of nodes that have run."""
        problem, topology, sizes = self._problem, self._problem.topology, self._sizes
        own = {node: sum(sizes[each] for each in topology.writes[node]) for node in members(nodes)}
        for node in own:
            own[node] += problem.computed_weight_bytes(instance, node)
        made = {
            tensor: sum(1 << each for each in topology.readers[tensor])
            for node in members(nodes)
            for tensor in topology.writes[node]
        }
        inputs = sum(
            sizes[tensor]
            for tensor in {tensor for node in members(nodes) for tensor in topology.reads[node]} - made.keys()
        )
        best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
        for _ in members(nodes):
            self._spend(_STEPS_A_STATE * len(best))
            longer: dict[int, tuple[int, tuple[int, ...]]] = {}
            for done, (peak, order) in best.items():
                live = inputs + sum(
                    sizes[tensor]
                    for tensor, readers in made.items()
                    if done >> topology.writer[tensor] & 1 and (topology.is_output[tensor] or readers & ~done)
                )
                for node in members(nodes & ~done):
                    if not self.before[node] & nodes & ~done:
                        option = (max(peak, live + own[node]), (*order, node))
                        longer[done | 1 << node] = min(longer.get(done | 1 << node, option), option)
            best = longer
        return best[nodes]
