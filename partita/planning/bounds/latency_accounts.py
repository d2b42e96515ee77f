"""Sums of charges that add up to no more than a plan's latency."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from partita.planning.bounds.loads import Charge, Condition, used_devices
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER, Topology

_MOST_OTHER_READERS = 8


@dataclass(frozen=True, slots=True)
class _Block:
    """Branches that leave a path and come back to it. Each inner node depends on `fork`, and `join` on each."""

    path: Sequence[int]
    """From the fork to the join."""
    inner: list[int]


class LatencyAccounts:
    """The latency is at least the sum, over the stages, of each stage's largest account.

    Think of a subgraph as its launch and then, for each node, a turn: the moves in that this node is the first on its
    instance to need, the node, and its moves out. A turn starts after the turns of all the node's ancestors have ended,
    and an instance does one thing at a time.

    Take a path, and the blocks along it. Stage 0 has the turns of the path's nodes that are inside no block. Each block
    is a stage, for the time between the turns of its fork and its join. That time is at least each of three accounts:
    the path through the block, the work that the fork's instance does in it, and that of the join's instance.
    """

    def __init__(self, problem: IndexedProblem, path: Sequence[int]) -> None:
        self._topology, self._devices = problem.topology, used_devices(problem)
        blocks = _blocks(problem.topology, path)
        self.charges: list[Charge] = []
        self.stages: list[int] = []
        """By account."""
        self.forks = {block.path[-1]: block.path[0] for block in blocks}
        """By join."""
        inner = {node for block in blocks for node in block.inner}
        inner_steps = {step for block in blocks for step in pairwise(block.path)}
        steps = [step for step in pairwise([NO_WRITER, *path]) if step not in inner_steps]
        self._add_path(0, [node for node in path if node not in inner], steps)
        for stage, block in enumerate(blocks, 1):
            self._add_path(stage, block.path[1:-1], list(pairwise(block.path)))
            for end in (block.path[0], block.path[-1]):
                self._add_instance(stage, block, end)

    def _add_path(self, stage: int, nodes: Sequence[int], steps: Sequence[tuple[int, int]]) -> None:
        """Where a step changes instance, a launch and the move in lie between its ends, in whoever's turn."""
        self.stages.append(stage)
        for tail, head in steps:
            self._add(Condition([head], _real(tail)), [device.launch_ms for device in self._devices])
        following = dict(steps)
        for tensor, readers in self._add_turns(nodes, ()).items():
            writer = self._topology.writer[tensor]
            self._add_move_in(tensor, readers, (), is_timely=readers == [following.get(writer)])

    def _add_instance(self, stage: int, block: _Block, end: int) -> None:
        """What is written and read in the block is moved in during it, in whoever's turn."""
        self.stages.append(stage)
        writers = {block.path[0], *block.inner}
        for tensor, readers in self._add_turns(block.inner, [end]).items():
            self._add_move_in(tensor, readers, [end], is_timely=self._topology.writer[tensor] in writers)

    def _add_turns(self, nodes: Iterable[int], beside: Collection[int]) -> dict[int, list[int]]:
        """Charge the nodes and their moves out. Gives the readers among them, by tensor."""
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
        """Unless the move is sure to be made in this account's time, the instance must lack the other readers."""
        all_readers = self._topology.readers[tensor]
        if is_timely or len(all_readers) - len(readers) <= _MOST_OTHER_READERS:
            others = () if is_timely else set(all_readers).difference(readers)
            self._add_move(tensor, Condition(readers, _real(self._topology.writer[tensor]), beside, others))

    def _add_move(self, tensor: int, condition: Condition) -> None:
        self._add(condition, [device.move_ms[tensor] for device in self._devices])

    def _add(self, condition: Condition, ms: Sequence[float]) -> None:
        self.charges.append(Charge(condition, ms, len(self.stages) - 1))


def _real(writer: int) -> tuple[int, ...]:
    return () if writer == NO_WRITER else (writer,)


def _blocks(topology: Topology, path: Sequence[int]) -> list[_Block]:
    """Branches that overlap along the path are in one block."""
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
