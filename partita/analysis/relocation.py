"""What a plan would be with some of its nodes elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, filterfalse, groupby, islice

from partita.devices.spec import DeviceList
from partita.planning.inputs.topology import NO_WRITER, Topology
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import simulate
from partita.planning.subgraph_groups import group


def connected_runs(topology: Topology, nodes: Iterable[int]) -> list[list[int]]:
    """`nodes`, split into the sets that edges between them connect."""
    left = dict.fromkeys(nodes)
    runs = []
    while left:
        run = [left.popitem()[0]]
        for node in run:  # grows as neighbours are found
            for neighbour in topology.predecessors[node] + topology.successors[node]:
                if neighbour in left:
                    del left[neighbour]
                    run.append(neighbour)
        runs.append(sorted(run))
    return sorted(runs)


def on_devices(layout: Layout, before: DeviceList, after: DeviceList) -> Layout:
    """`layout`, in the instance indexes of the same devices with counts that are no lower."""
    firsts = accumulate((device.count for device in after.devices), initial=0)
    index = [
        first + number for first, device in zip(firsts, before.devices, strict=False) for number in range(device.count)
    ]
    return [Subgraph(index[instance], nodes) for instance, nodes in layout]


class Relocator:
    """Moves nodes of one layout to other instances, and estimates what that does to the instances' times."""

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.problem = problem
        self.layout = [subgraph for subgraph in layout if subgraph.nodes]
        self.assignment = assignment_of(layout)
        self.busy_ms = simulate(problem, layout).busy_ms
        self._home = assignment_of([Subgraph(position, nodes) for position, (_, nodes) in enumerate(self.layout)])
        self._reading = [Counter(self.assignment[node] for node in nodes) for nodes in problem.topology.readers]

    def nearest(self, nodes: Sequence[int], instances: Sequence[int]) -> int:
        """Of `instances`, the one with the most neighbours of `nodes`, or else the least busy."""
        if len(instances) == 1:
            return instances[0]
        topology = self.problem.topology
        near = Counter(
            self.assignment[other]
            for node in nodes
            for other in topology.predecessors[node] + topology.successors[node]
        )
        return min(instances, key=lambda instance: (-near[instance], self.busy_ms[instance]))

    def layouts(self, moves: Mapping[int, int]) -> list[Layout]:
        """Two layouts with the nodes of `moves` on their new instances: cut out in place, and grouped afresh."""
        assignment = list(self.assignment)
        for node, instance in moves.items():
            assignment[node] = instance
        touched = {self._home[node] for node in moves}
        cut: list[Subgraph] = []
        for position, subgraph in enumerate(self.layout):
            parts = [subgraph]
            if position in touched:
                parts = [Subgraph(at, list(part)) for at, part in groupby(subgraph.nodes, assignment.__getitem__)]
            if cut and cut[-1].instance == parts[0].instance and not touched.isdisjoint((position - 1, position)):
                last = cut.pop()
                parts[0] = Subgraph(last.instance, [*last.nodes, *parts[0].nodes])
            cut += parts
        return [cut, group(self.problem, assignment)]

    def time_changes(self, nodes: Collection[int], target: int) -> dict[int, float]:
        """How each instance's busy time changes with `nodes` on `target`. It looks only at their own tensors.

        Node times and transfers are exact. Launches are judged from their neighbours.
        """
        instances, topology = self.problem.instances, self.problem.topology
        moved = set(nodes)
        changes: dict[int, float] = {}

        def add(instance: int, ms: float) -> None:
            changes[instance] = changes.get(instance, 0.0) + ms

        leaving: dict[int, dict[int, int]] = {}
        for node in nodes:
            add(target, instances[target].node_ms[node])
            add(self.assignment[node], -instances[self.assignment[node]].node_ms[node])
            for tensor in topology.reads[node] + topology.writes[node]:
                leaving.setdefault(tensor, {})
            for tensor in topology.reads[node]:
                leaving[tensor][self.assignment[node]] = leaving[tensor].get(self.assignment[node], 0) + 1
        for tensor, gone in leaving.items():
            writer, reading = topology.writer[tensor], self._reading[tensor]
            source = NO_WRITER if writer == NO_WRITER else self.assignment[writer]
            # Of the instances that the move leaves alone, one stands for all.
            touched = {*gone, source, target}
            seen = {*filter(reading.__contains__, touched), *islice(filterfalse(touched.__contains__, reading), 1)}
            readers = {at for at in seen if reading[at] > gone.get(at, 0)} | ({target} if gone else set())
            before = self._movers(tensor, source, seen)
            after = self._movers(tensor, target if writer in moved else source, readers)
            for instance in sorted(before ^ after):
                add(
                    instance,
                    (1 if instance in after else -1) * instances[instance].move_ms[tensor],
                )
        for instance, launches in self._launch_changes(moved, target).items():
            add(instance, launches * instances[instance].launch_ms)
        return changes

    def _movers(self, tensor: int, source: int, readers: set[int]) -> set[int]:
        """The instances that pay for a move of the tensor."""
        others = readers - {source}
        leaves = source != NO_WRITER and (others or self.problem.topology.is_output[tensor])
        return others | {source} if leaves else others

    def _launch_changes(self, moved: set[int], target: int) -> dict[int, int]:
        topology, home = self.problem.topology, self._home
        before, after = (
            {home[other] for node in moved for other in neighbours[node] if other not in moved}
            for neighbours in (topology.predecessors, topology.successors)
        )
        launches: dict[int, int] = defaultdict(int)
        counts: dict[int, int] = defaultdict(int)
        for node in moved:
            counts[home[node]] += 1
        for position, count in counts.items():
            instance, nodes = self.layout[position]
            launches[instance] += -1 if count == len(nodes) else position in before and position in after
        # They join a neighbour on the target, unless a part of their old subgraph stands between.
        joins = sum(
            side.isdisjoint(counts) and any(self.layout[position].instance == target for position in side)
            for side in (before, after)
        )
        launches[target] += 1 - joins
        return launches
