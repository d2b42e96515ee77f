"""Assigns a graph's branches to instances, by list scheduling."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

from partita.partitioners.search.contraction import cluster_of
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.limits.weight_ledger import WeightLedger
from partita.planning.problem import Problem


@dataclass(slots=True)
class _Inputs:
    """Totals over some of a branch's inputs. With them, pricing a wide join on each instance isn't quadratic."""

    count: int = 0
    size: int = 0
    move_out_ms: float = 0.0
    ready_ms: float = 0.0

    def add(self, size: int, move_out_ms: float = 0.0, ready_ms: float = 0.0) -> None:
        self.count += 1
        self.size += size
        self.move_out_ms += move_out_ms
        self.ready_ms = max(self.ready_ms, ready_ms)


class ListScheduler:
    """Gives each branch, longest remaining path first, to the instance that would end it soonest.

    This is HEFT (Topcuoglu et al., 2002) in O(N x devices). A branch leaves its first device only to avoid a wait,
    and its nodes that the chosen instance can't take go to the first device that can.

    Its times are estimates from the instances' tables, without overlapping costs. The simulator prices the result.
    """

    def __init__(self, problem: Problem, branches: Sequence[Sequence[int]]) -> None:
        self._problem = problem
        self._branches = branches
        self._free = [0.0] * len(problem.instances)
        self._ledger = WeightLedger(problem)
        self._is_limited = min(problem.weight_room) < math.inf
        sets = {allowed: frozenset(allowed) for allowed in set(problem.allowed)}
        self._allowed = [sets[allowed] for allowed in problem.allowed]
        self._queues = [list(twins) for twins in dict.fromkeys(problem.twins)]
        """Each device's instances, in the order in which they are free."""
        self._kinds = cache(self._alike)
        self._groups = {node: members for members in problem.topology.groups for node in members}
        self._end = [0.0] * len(problem.nodes)
        self.assignment = [-1] * len(problem.nodes)
        self.latency_ms = 0.0

    def schedule(self) -> bool:
        """Fill in `assignment` and `latency_ms`. False if some node found no room."""
        return all(self._place(self._branches[branch]) for branch in self._by_remaining_path())

    def _by_remaining_path(self) -> list[int]:
        problem, branch_of = self._problem, cluster_of(self._branches)
        remaining_ms = [0.0] * len(self._branches)
        for branch in reversed(range(len(self._branches))):
            nodes = self._branches[branch]
            remaining_ms[branch] += sum([problem.instances[problem.allowed[node][0]].node_ms[node] for node in nodes])
            for earlier in {branch_of[before] for node in nodes for before in problem.topology.predecessors[node]}:
                remaining_ms[earlier] = max(remaining_ms[earlier], remaining_ms[branch])
        return sorted(range(len(remaining_ms)), key=lambda branch: -remaining_ms[branch])

    def _place(self, nodes: Sequence[int]) -> bool:
        topology = self._problem.topology
        arriving, by_source = self._inputs_of(nodes)
        near = set(by_source)
        weights = topology.weights_of(nodes) if self._is_limited else set()
        kinds = self._kinds(frozenset(self._allowed[node] for node in nodes))
        targets = self._distinct(islice(kinds.items(), 1), near, weights)
        if not any(
            self._free[target] <= arriving.ready_ms and self._ledger.fits(target, weights) for target in targets
        ):
            targets += self._distinct(islice(kinds.items(), 1, None), near, weights)
        options = []
        for target in targets:
            if where := self._spread(nodes, target):
                end, busy = self._estimate(nodes, where, arriving, by_source)
                options.append((end, target not in near, target, where, busy))
        if not options:
            return False
        end, _, target, where, busy = min(options)
        for instance, ms in busy.items():
            # Other branches' nodes can run in the gaps that this one leaves on a helping instance.
            self._occupy(instance, end if instance == target else self._free[instance] + ms)
        for node, instance in zip(nodes, where, strict=True):
            self._end[node] = end
            for member in self._groups.get(node, (node,)) if self.assignment[node] < 0 else ():
                self.assignment[member] = instance
                if self._is_limited:
                    self._ledger.add(instance, topology.weights_of([member]))
        self.latency_ms = max(self.latency_ms, end)
        return True

    def _inputs_of(self, nodes: Sequence[int]) -> tuple[_Inputs, dict[int, _Inputs]]:
        """All that a branch reads from outside, and the part that each instance makes."""
        instances, topology, own = self._problem.instances, self._problem.topology, set(nodes)
        arriving = _Inputs()
        by_source: dict[int, _Inputs] = defaultdict(_Inputs)
        for tensor in sorted({tensor for node in nodes for tensor in topology.reads[node]}):
            writer, size = topology.writer[tensor], topology.tensor_bytes[tensor]
            if writer == NO_WRITER:
                arriving.add(size)
            elif writer not in own:
                source = self.assignment[writer]
                for inputs in (arriving, by_source[source]):
                    inputs.add(size, instances[source].move_ms[tensor], self._end[writer])
        return arriving, by_source

    def _occupy(self, instance: int, until: float) -> None:
        def turn(each: int) -> tuple[float, int]:
            return self._free[each], each

        queue = self._queues[self._problem.instances[instance].device_index]
        del queue[bisect_left(queue, turn(instance), key=turn)]
        self._free[instance] = until
        insort(queue, instance, key=turn)

    def _alike(self, choices: frozenset[frozenset[int]]) -> dict[int, list[set[int]]]:
        """Each device's instances among `choices`, in sets whose members may run the same nodes. In priority order."""
        kinds: dict[int, dict[tuple[bool, ...], set[int]]] = {}
        for target in sorted(set().union(*choices)):
            of_device = kinds.setdefault(self._problem.instances[target].device_index, {})
            of_device.setdefault(tuple([target in allowed for allowed in choices]), set()).add(target)
        return {device: list(found.values()) for device, found in kinds.items()}

    def _distinct(self, kinds: Iterable[tuple[int, list[set[int]]]], near: set[int], weights: set[int]) -> list[int]:
        """The instances to try: those `near` the inputs, and each set's first free one with room and without."""
        room, whole = self._ledger.left, self._problem.topology.bytes_of_weights(weights)
        targets: list[int] = []
        for device, sets in kinds:
            queue = self._queues[device]
            for alike in sets:
                roomy = (target for target in queue if self._ledger.fits(target, weights))
                full = (target for target in queue if room[target] < whole and not self._ledger.fits(target, weights))
                targets += near & alike
                for found in (roomy, full) if whole else (roomy,):
                    targets += islice((target for target in found if target in alike and target not in near), 1)
        return targets

    def _in_turn(self, allowed: frozenset[int]) -> Iterator[int]:
        """The `allowed` instances by their devices' priority, and within a device by when they are free."""
        for device in self._kinds(frozenset([allowed])):
            yield from filter(allowed.__contains__, self._queues[device])

    def _spread(self, nodes: Sequence[int], target: int) -> list[int]:
        """Each node's instance, if the branch goes to `target` and then to others. Empty if one finds no room."""
        problem, instances = self._problem, self._problem.instances
        fronts: dict[frozenset[int], list[int]] = {}
        taken: dict[int, int] = {}
        decided: dict[int, int] = {}
        for node in nodes:
            if node in decided or self.assignment[node] >= 0:
                continue
            allowed, unit = self._allowed[node], self._groups.get(node, (node,))
            if allowed not in fronts:
                fronts[allowed] = [target if target in allowed else next(self._in_turn(allowed))]
            front = fronts[allowed]
            if not self._is_limited:
                decided.update(dict.fromkeys(unit, front[0]))
                continue
            weights = problem.topology.weights_of(unit)
            for instance in chain(front, self._in_turn(allowed)):
                needed = taken.get(instance, 0) + self._ledger.new_bytes(instance, weights)
                if needed <= self._ledger.left[instance]:
                    taken[instance] = needed
                    decided.update(dict.fromkeys(unit, instance))
                    # The rest of the branch follows a node that spills to a twin, and isn't shuttled back.
                    if instance != front[0] and instances[instance].device is instances[front[0]].device:
                        front.insert(0, instance)
                    break
            else:
                return []
        return [decided.get(node, self.assignment[node]) for node in nodes]

    def _estimate(
        self, nodes: Sequence[int], where: list[int], arriving: _Inputs, by_source: dict[int, _Inputs]
    ) -> tuple[float, dict[int, float]]:
        """When the branch would end, and its time on each instance."""
        instances = self._problem.instances
        busy = {instance: instances[instance].launch_ms for instance in where}
        for node, instance in zip(nodes, where, strict=True):
            busy[instance] += instances[instance].node_ms[node]
        main = max(busy, key=busy.__getitem__)
        start = max(arriving.ready_ms, self._free[main])
        count, size, moves, carries_on = arriving.count, arriving.size, arriving.move_out_ms, False
        for local in filter(None, map(by_source.get, busy)):
            count, size, moves = count - local.count, size - local.size, moves - local.move_out_ms
            carries_on |= local.ready_ms == start
        moves += instances[main].transfer_ms(size, count)
        if carries_on:
            # It joins its source's subgraph.
            moves, start = moves - instances[main].launch_ms, math.nextafter(start, math.inf)
        helped = max(self._free[instance] + ms for instance, ms in busy.items())
        return max(start + sum(busy.values()), helped) + moves, busy
