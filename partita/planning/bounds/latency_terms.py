"""Sums of cost terms that add up to no more than a plan's latency."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from partita.planning.bounds.relaxation import Condition, CostTerm, used_devices
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER, Topology

_MOST_OTHER_READERS = 8
"""A move of a tensor with more is left out: each reader in a condition adds states to the dynamic program."""


@dataclass(frozen=True, slots=True)
class _Block:
    """Branches that leave a path and come back to it. Each inner node depends on the fork, and the join on each."""

    path: Sequence[int]
    """The path's nodes from the fork to the join."""
    inner: list[int]


class LatencyTerms:
    """The latency is at least the sum, over the stages, of each stage's largest sum.

    Think of a subgraph as its launch and then, for each node, a turn: the moves in that this node is the first on its
    instance to need, the node, and its moves out. A turn starts after the turns of all the node's ancestors have ended,
    and an instance does one thing at a time.

    Take a path, and the blocks along it. Stage 0 has the turns of the path's nodes that are inside no block. Each block
    is a stage, for the time between the turns of its fork and its join. That time is at least each of three sums:
    the path through the block, the work that the fork's instance does in it, and that of the join's instance.
    """

    def __init__(self, problem: IndexedProblem, path: Sequence[int]) -> None:
        self._topology, self._devices = problem.topology, used_devices(problem)
        blocks = _blocks(problem.topology, path)
        self.terms: list[CostTerm] = []
        self.stages: list[int] = []
        """The stage of each sum."""
        self.forks = {block.path[-1]: block.path[0] for block in blocks}
        """The fork of each block, by its join."""
        inner = {node for block in blocks for node in block.inner}
        inner_steps = {step for block in blocks for step in pairwise(block.path)}
        steps = [step for step in pairwise([NO_WRITER, *path]) if step not in inner_steps]
        self._add_path(0, [node for node in path if node not in inner], steps)
        for stage, block in enumerate(blocks, 1):
            self._add_path(stage, block.path[1:-1], list(pairwise(block.path)))
            for end in (block.path[0], block.path[-1]):
                self._add_instance(stage, block, end)

    def _add_path(self, stage: int, nodes: Sequence[int], steps: Sequence[tuple[int, int]]) -> None:
        """Add the sum along a path. Where a step changes instance, a launch and the move in lie between its ends."""
        self.stages.append(stage)
        for tail, head in steps:
            self._add(Condition([head], _real(tail)), [device.launch_ms for device in self._devices])
        following = dict(steps)
        for tensor, readers in self._add_turns(nodes, ()).items():
            writer = self._topology.writer[tensor]
            self._add_move_in(tensor, readers, (), is_timely=readers == [following.get(writer)])

    def _add_instance(self, stage: int, block: _Block, end: int) -> None:
        """Add the sum of the work that the instance of `end` does in the block, with the moves that must fall in it."""
        self.stages.append(stage)
        writers = {block.path[0], *block.inner}
        for tensor, readers in self._add_turns(block.inner, [end]).items():
            self._add_move_in(tensor, readers, [end], is_timely=self._topology.writer[tensor] in writers)

    def _add_turns(self, nodes: Iterable[int], beside: Collection[int]) -> dict[int, list[int]]:
        """Add terms for the nodes and their moves out, on the instance of `beside`. Gives each tensor's readers."""
        topology = self._topology
        readers: dict[int, list[int]] = {}
        for node in nodes:
            self._add(Condition([node], (), beside), [device.node_ms[node] for device in self._devices])
            for tensor in topology.writes[node]:
                if topology.is_output[tensor]:
                    self._add_move(tensor, Condition([node], (), beside))
                elif topology.readers[tensor]:
                    self._add_move(tensor, Condition([node], topology.readers[tensor], beside))
            for tensor in topology.reads[node]:
                readers.setdefault(tensor, []).append(node)
        return readers

    def _add_move_in(self, tensor: int, readers: list[int], beside: Collection[int], is_timely: bool) -> None:
        """Add a move in. Unless it must fall in this sum's time, it counts only where no other reader could make it."""
        all_readers = self._topology.readers[tensor]
        if is_timely or len(all_readers) - len(readers) <= _MOST_OTHER_READERS:
            others = () if is_timely else set(all_readers).difference(readers)
            self._add_move(tensor, Condition(readers, _real(self._topology.writer[tensor]), beside, others))

    def _add_move(self, tensor: int, condition: Condition) -> None:
        self._add(condition, [device.move_ms[tensor] for device in self._devices])

    def _add(self, condition: Condition, ms: Sequence[float]) -> None:
        self.terms.append(CostTerm(condition, ms, len(self.stages) - 1))


def _real(writer: int) -> tuple[int, ...]:
    return () if writer == NO_WRITER else (writer,)


def _blocks(topology: Topology, path: Sequence[int]) -> list[_Block]:
    """The blocks along `path`, in order. Branches whose spans of the path overlap are in one block."""
    place = {node: position for position, node in enumerate(path)}
    after: list[int] = []
    for node, predecessors in enumerate(topology.predecessors):
        after.append(place.get(node, max([after[each] for each in predecessors], default=-1)))
    before = [len(path)] * len(after)
    for node in reversed(range(len(after))):
        before[node] = place.get(node, min([before[each] for each in topology.successors[node]], default=len(path)))
    spans: list[tuple[int, int, list[int]]] = []
    for first, last, node in sorted(zip(after, before, range(len(after)), strict=True)):
        if 0 <= first < last < len(path):
            start, end, branches = spans.pop() if spans and first < spans[-1][1] else (first, last, [])
            branches.append(node)
            spans.append((start, max(end, last), branches))
    return [_Block(path[start : end + 1], [*path[start + 1 : end], *branches]) for start, end, branches in spans]
