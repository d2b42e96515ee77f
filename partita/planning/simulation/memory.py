"""Each instance's peak memory, under every order that parallel execution allows."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Layout
from partita.planning.simulation.simulator import Timing


@dataclass(frozen=True, slots=True)
class Memory:
    loaded_weight_bytes: list[int]
    """The weights on each instance. A weight counts once for each subgraph that loads it, and for each copy."""
    tensor_bytes: list[int]
    """The peak of the live tensors on each instance."""
    live_at_node: list[int]
    """The size of the tensors that are live on each node's instance while the node runs."""

    def peak_bytes(self, instance: int) -> int:
        return self.loaded_weight_bytes[instance] + self.tensor_bytes[instance]


def weight_bytes(problem: IndexedProblem, layout: Layout) -> list[int]:
    """The size of the weights that each instance holds, each once."""
    held: list[list[int]] = [[] for _ in problem.instances]
    for instance, nodes in layout:
        held[instance] += nodes
    return [problem.held_bytes(instance, nodes) for instance, nodes in enumerate(held)]


def loaded_weight_bytes(problem: IndexedProblem, layout: Layout) -> list[int]:
    """The size of the weights that each instance's sessions hold."""
    loaded = [0] * len(problem.instances)
    for instance, nodes in layout:
        loaded[instance] += problem.loaded_bytes(instance, nodes)
    return loaded


def plan_memory(problem: IndexedProblem, layout: Layout, timing: Timing, in_flight: int) -> Memory:
    """Add up tensor lifetimes along each instance's own sequence of nodes: O(N + E + subgraphs x instances).

    That sequence is fixed, so the only freedom is when other instances finish reading. An instance with a link has
    moved its results to the host by then. One without keeps each until it starts a subgraph that depends on all the
    readers. It runs one subgraph at a time, so the other requests in flight hold only what rests between two.
    Each request in flight is a step of its own sequence, and holds the old and the new state throughout.
    """
    slots = Slots(problem, layout, timing)
    live = slots.live_bytes(enumerate(problem.topology.memory_bytes))
    slots.add_computed_weights(live)
    others = [(in_flight - 1) * max(own[at] for at in rests) for own, rests in zip(live, slots.rests, strict=True)]
    instance_of = [layout[position].instance for position in slots.home]
    return Memory(
        loaded_weight_bytes(problem, layout),
        [max(sizes) + other for sizes, other in zip(live, others, strict=True)],
        [live[instance][slot] + others[instance] for instance, slot in zip(instance_of, slots.of_node, strict=True)],
    )


class Slots:
    """Each instance's time as slots: one for each node, and one of rest before and after each subgraph."""

    def __init__(self, problem: IndexedProblem, layout: Layout, timing: Timing) -> None:
        self._problem, self._topology = problem, problem.topology
        self._instance = [subgraph.instance for subgraph in layout]
        self._shares_host = [each.link is None for each in problem.instances]
        self.home = [0] * len(problem.nodes)
        self.of_node = [0] * len(problem.nodes)
        self.last = [0] * len(problem.instances)
        self.rests = [[0] for _ in problem.instances]
        """The slots in which each instance runs nothing."""
        self.begin: list[int] = []
        self._end: list[int] = []
        for position, (instance, nodes) in enumerate(layout):
            self.begin.append(self.last[instance] + 1)
            for slot, node in enumerate(nodes, self.begin[-1]):
                self.home[node], self.of_node[node] = position, slot
            self._end.append(self.last[instance] + len(nodes))
            self.last[instance] = self._end[-1] + 1
            self.rests[instance].append(self.last[instance])
        self._surely_done = self._first_dependents(timing)
        self._state_instances = {
            tensor: self._instance[self.home[node]] for node, own in problem.topology.state.items() for tensor in own
        }
        self._state_instances |= dict.fromkeys(problem.host_state, problem.fallback)

    def live_bytes(self, sizes: Iterable[tuple[int, int]]) -> list[list[int]]:
        """What each instance holds in each of its slots, of these tensors, which come each with its size."""
        changes = [[0] * (count + 2) for count in self.last]
        for tensor, size in sizes:
            if size:
                spans = self._lifetimes(tensor)
                if (keeper := self._state_instances.get(tensor)) is not None:
                    spans[keeper] = (0, self.last[keeper])
                for instance, (first, last) in spans.items():
                    changes[instance][first] += size
                    changes[instance][last + 1] -= size
        return [list(accumulate(change)) for change in changes]

    def add_computed_weights(self, live: list[list[int]]) -> None:
        """Adds to `live` the weights that a piece makes for a node, in that node's slot."""
        for node, position in enumerate(self.home) if self._problem.graph.weight_nodes else ():
            instance = self._instance[position]
            live[instance][self.of_node[node]] += self._problem.computed_weight_bytes(instance, node)

    def _first_dependents(self, timing: Timing) -> list[dict[int, int]]:
        """For each subgraph and instance, the rest slot before the instance's first subgraph that waits for it."""
        found: list[dict[int, int]] = [{} for _ in self._instance]
        following: dict[int, dict[int, int]] = {}
        for position in reversed(range(len(self._instance))):
            instance = self._instance[position]
            _keep_earliest(found[position], following.get(instance, {}))
            following[instance] = {**found[position], instance: self.begin[position] - 1}
            for earlier in timing.steps[position].after:
                _keep_earliest(found[earlier], following[instance])
        return found

    def _lifetimes(self, tensor: int) -> dict[int, tuple[int, int]]:
        """The first and last slot in which each instance holds `tensor`."""
        writer, readers = self._topology.writer[tensor], self._topology.readers[tensor]
        is_output = self._topology.is_output[tensor]
        reading = {self.home[reader] for reader in readers}
        spans: dict[int, tuple[int, int]] = {}
        for position in sorted(reading):
            instance = self._instance[position]
            spans[instance] = (spans[instance][0] if instance in spans else self.begin[position], self._end[position])
        if writer == NO_WRITER:
            return spans
        made_in = self.home[writer]
        maker, first = self._instance[made_in], self.of_node[writer]
        if not is_output and reading <= {made_in}:
            return {maker: (first, max([first, *[self.of_node[reader] for reader in readers]]))}
        last = spans[maker][1] if maker in spans else self._end[made_in]
        if self._shares_host[maker]:
            never = self.last[maker]
            remote = [self._surely_done[at].get(maker, never) for at in reading if self._instance[at] != maker]
            last = never if is_output else max([last, *remote])
        spans[maker] = (first, last)
        return spans


def _keep_earliest(slots: dict[int, int], others: dict[int, int]) -> None:
    for instance, slot in others.items():
        if slot < slots.get(instance, slot + 1):
            slots[instance] = slot
