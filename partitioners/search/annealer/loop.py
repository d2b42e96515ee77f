# cython: language_level=3, infer_types=True, annotation_typing=True, auto_pickle=False
# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The inner loop of simulated annealing (Kirkpatrick, Gelatt and Vecchi, 1983), in Cython's pure Python mode.

A step changes the candidate at random: it sends some clusters to another instance, reorders some, or cuts or joins a
subgraph. The change is kept if it lowers the energy, and else with a chance that falls with the temperature (the
Metropolis rule). Limits may be broken on the way, at a penalty that rises for as long as they are.

The build compiles this file (see hatch_build.py), and it also runs as Python, with the same results. So:

- All that the loop calls is a `cfunc` that needs no GIL, and so uses only numbers and the arrays below.
- Never divide two integers, which C rounds. Never use a negative index, or two random numbers in one expression.
- Compiled, indexes aren't checked. The tests run the loop as Python too, where they are.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from partita.partitioners.search.annealer import candidate
from partita.partitioners.search.annealer import no_cython as cython
from partita.partitioners.search.annealer.candidate import Candidate, Usage
from partita.partitioners.search.annealer.cluster_graph import ClusterGraph, Floats
from partita.partitioners.search.annealer.settings import INVALID, Settings

# Cython reads this import without running it, and only from here on takes `cython` for its own module.
if cython.compiled:
    import cython

# Cython takes the first branch, and Python and mypy the second.
if cython.compiled:
    from cython.cimports.libc.math import INFINITY, exp, log, sqrt

    Void = cython.typedef(cython.void)
    Int = cython.typedef(cython.Py_ssize_t)
    Float = cython.typedef(cython.double)
    Bits = cython.typedef(cython.ulonglong)
    BoolVector = cython.typedef(cython.uchar[::1])
    BoolMatrix = cython.typedef(cython.uchar[:, ::1])
    IntVector = cython.typedef(cython.int[::1])
    IntMatrix = cython.typedef(cython.int[:, ::1])
    FloatVector = cython.typedef(cython.double[::1])
    FloatMatrix = cython.typedef(cython.double[:, ::1])
else:
    from math import exp, log, sqrt
    from math import inf as INFINITY  # noqa: N812

    Void: TypeAlias = None
    Int: TypeAlias = int
    Float: TypeAlias = float
    Bits: TypeAlias = int
    # Unlike an array, a memoryview gives Python's own numbers, which are faster and don't overflow.
    BoolVector: TypeAlias = "memoryview[bool]"
    BoolMatrix: TypeAlias = "memoryview[bool]"
    IntVector: TypeAlias = "memoryview[int]"
    IntMatrix: TypeAlias = "memoryview[int]"
    FloatVector: TypeAlias = "memoryview[float]"
    FloatMatrix: TypeAlias = "memoryview[float]"

_AUTOMATIC = cython.declare(Int, candidate.AUTOMATIC)
_CUT = cython.declare(Int, candidate.CUT)
_INVALID = cython.declare(Float, INVALID)

# Knuth's linear congruential generator for MMIX, modulo 2 ** 62.
_MULTIPLIER = cython.declare(Bits, 6364136223846793005)
_INCREMENT = cython.declare(Bits, 1442695040888963407)
_MASK = cython.declare(Bits, 0x3FFFFFFFFFFFFFFF)

# The share of the steps that only cut or join a subgraph. The automatic cuts are mostly right, so more is waste.
_RECUT_SHARE = cython.declare(Float, 0.05)
# How often a move looks for a cluster on a border between instances. More finds rare borders, and slows each step.
_BORDER_TRIES = cython.declare(Int, 24)
# The most clusters that one move sends as a connected set, and half of the most that one reorders. Larger moves leave
# deeper local minima, but cost more and are rarely kept.
_LARGEST_SET = cython.declare(Int, 48)
_LONGEST_SHIFT = cython.declare(Int, 400)


@cython.final
@cython.cclass
class MarkovChain:
    """One run's walk. It changes `current` and `usage` in place, and copies the best candidate so far to `best`.

    Each part of a step adds to `work` about what it takes, in units of 10 ns. A run ends by that count and not by a
    clock, so its result depends on its seed alone.
    """

    # As in `ClusterGraph`.
    ms: FloatMatrix
    allowed: BoolMatrix
    size: IntVector
    next_in_group: IntVector
    read_start: IntVector
    reads: IntVector
    write_start: IntVector
    reader_start: IntVector
    readers: IntVector
    writer: IntVector
    is_output: BoolVector
    transfer_ms: FloatMatrix
    tensor_handovers: FloatVector
    own_bytes: FloatMatrix
    shared_start: IntVector
    shared_items: IntVector
    shared_bytes: FloatMatrix
    launch_ms: FloatVector
    core_share: FloatVector
    min_size: IntVector
    max_subgraphs: IntVector
    capacity: FloatMatrix
    cluster_count: Int
    instance_count: Int

    # As in `Settings`.
    is_latency: cython.bint
    is_scheduled: cython.bint
    scale_ms: float
    handover_ms: float
    period_weight: float
    smoothing: float
    reorder_share: float
    max_added_ms: float

    # As in `Candidate`: the current one, and the best.
    instance: IntVector
    order: IntVector
    cut: IntVector
    subgraph: IntVector
    best_instance: IntVector
    best_order: IntVector
    best_cut: IntVector
    best_subgraph: IntVector
    position: IntVector  # Each cluster's place in `order`.

    # As in `Usage`.
    readers_on: IntMatrix
    users_on: IntMatrix
    load_ms: FloatVector
    used_bytes: FloatMatrix
    stretches: IntVector
    handovers: FloatVector

    best_cost: float
    penalty: float  # The price of breaking the limits, in scales for each unit of excess.
    work: float
    random_bits: Bits

    # What a step changed, so that it can be undone.
    change_count: Int
    changed: IntVector
    previous_instance: IntVector
    shift_start: Int
    shift_end: Int
    previous_order: IntVector

    # An entry of `marked` or `arrived` is set while it equals `epoch`, so that a new epoch clears them all at once.
    epoch: float
    marked: FloatVector  # By cluster.
    arrived: FloatMatrix  # By tensor and instance.
    picked: IntVector

    # The schedule. A subgraph is known by the position of its first cluster, and the rest is by instance.
    subgraph_end_ms: FloatVector
    subgraph_count: FloatVector
    open_subgraph: IntVector  # The instance's last subgraph, or -1 if no cluster may join that.
    last_start_ms: FloatVector
    last_length_ms: FloatVector
    last_size: FloatVector
    last_exports: FloatVector  # 1 if another instance reads from the last subgraph.
    busy_ms: FloatVector

    def __init__(
        self,
        graph: ClusterGraph,
        capacity: Floats,
        settings: Settings,
        current: Candidate,
        usage: Usage,
        best: Candidate,
        seed: Bits,
    ) -> None:
        clusters, instances = graph.ms.shape
        self.ms, self.allowed, self.size = _view(graph.ms), _view(graph.allowed), _view(graph.size)
        self.next_in_group = _view(graph.next_in_group)
        self.read_start, self.reads = _view(graph.read_start), _view(graph.reads)
        self.reader_start, self.readers = _view(graph.reader_start), _view(graph.readers)
        self.write_start, self.writer = _view(graph.write_start), _view(graph.writer)
        self.is_output, self.transfer_ms = _view(graph.is_output), _view(graph.transfer_ms)
        self.tensor_handovers = _view(graph.tensor_handovers)
        self.own_bytes, self.shared_bytes = _view(graph.own_bytes), _view(graph.shared_bytes)
        self.shared_start, self.shared_items = _view(graph.shared_start), _view(graph.shared_items)
        self.launch_ms, self.core_share, self.capacity = (
            _view(graph.launch_ms),
            _view(graph.core_share),
            _view(capacity),
        )
        self.min_size, self.max_subgraphs = _view(graph.min_size), _view(graph.max_subgraphs)
        self.cluster_count, self.instance_count = clusters, instances

        self.is_latency, self.is_scheduled = settings.is_latency, settings.is_scheduled
        self.scale_ms, self.handover_ms = settings.scale_ms, settings.handover_ms
        self.period_weight, self.smoothing = settings.period_weight, settings.smoothing
        self.reorder_share = settings.reorder_share if settings.is_scheduled else 0.0
        self.max_added_ms = settings.max_added_ms

        self.instance, self.order, self.cut, self.subgraph = map(_view, current)
        self.best_instance, self.best_order, self.best_cut, self.best_subgraph = map(_view, best)
        self.position = _view(np.argsort(current.order).astype(np.int32))
        self.readers_on, self.users_on = _view(usage.readers_on), _view(usage.users_on)
        self.load_ms, self.used_bytes = _view(usage.load_ms), _view(usage.used_bytes)
        self.stretches, self.handovers = _view(usage.stretches), _view(usage.handovers)

        self.best_cost, self.penalty, self.work, self.random_bits = INFINITY, 1.0, 0.0, seed
        self.change_count = self.shift_start = self.shift_end = 0
        # A step sends each cluster at most twice.
        self.changed, self.previous_instance = map(_view, np.zeros((2, 2 * clusters), np.int32))
        self.previous_order, self.picked = map(_view, np.zeros((2, clusters), np.int32))
        self.epoch = 0.0
        self.marked, self.subgraph_end_ms = map(_view, np.zeros((2, clusters)))
        self.arrived = _view(np.zeros(graph.transfer_ms.shape))
        self.open_subgraph = _view(np.zeros(instances, np.int32))
        self.last_start_ms, self.last_length_ms, self.last_size = map(_view, np.zeros((3, instances)))
        self.last_exports, self.subgraph_count, self.busy_ms = map(_view, np.zeros((3, instances)))

    def anneal(self, temperatures: Floats, work_each: float) -> float:
        """Walk at each temperature in turn, without the GIL. Gives the cost of the best candidate so far."""
        values: FloatVector = _view(temperatures)
        with cython.nogil:
            begun = self.work
            for step in range(len(values)):
                self._walk(values[step], begun + 1 + work_each * (step + 1))
        return self.best_cost

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _walk(self, temperature: float, until: float) -> Void:
        """Take steps at one temperature, until `work` reaches `until`. The first only prices the candidate as it is."""
        energy, excess, load = INFINITY, 0.0, INFINITY
        steps: Bits = 0
        while self.work < until:
            self.change_count = self.shift_end = 0
            self.work += 6 + self.instance_count
            cluster = self._below(self.cluster_count)
            # The Metropolis rule, drawn in advance: the energy may rise by this many temperatures.
            allowance: float = -log(1 - self._uniform())
            old_cut = self.cut[cluster]
            if steps and self.is_scheduled and self._uniform() < _RECUT_SHARE:
                self.cut[cluster] = (old_cut + 1 + self._below(2)) % 3
                # An override costs seven temperatures, or those that do nothing would pile up and block later moves.
                allowance += 7 * ((self.cut[cluster] == _AUTOMATIC) - (old_cut == _AUTOMATIC))
            elif steps and not self._change(cluster):
                continue
            steps += 1

            price = self.penalty * self.scale_ms
            new_load, new_excess = self._load_and_excess()
            cost = new_energy = INFINITY
            # A step whose penalty rises by more than it could well gain is dropped without the costly schedule.
            is_hopeful: cython.bint = price * (new_excess - excess) < 0.03 * self.scale_ms + 5 * temperature
            if steps == 1 or (is_hopeful and (new_load - load < self.max_added_ms or excess > 0)):
                latency = 0.0
                if self.is_scheduled:
                    latency, subgraph_excess = self._schedule()
                    new_excess += subgraph_excess
                cost, new_energy = self._cost_and_energy(latency, temperature)

            if new_energy + price * new_excess <= energy + price * excess + allowance * temperature:
                energy, excess, load = new_energy, new_excess, new_load
                self._keep_if_best(cost + self.scale_ms * _INVALID * excess)
            else:
                self._undo()
                self.cut[cluster] = old_cut
            # The penalty rises faster than it falls, so the walk stays near the limits and is mostly within them.
            if steps % 16 == 0:
                self.penalty = min(1e4, self.penalty * 1.02) if excess else max(0.3, self.penalty / 1.01)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _keep_if_best(self, cost: float) -> Void:
        # The margin is for the rounding that piles up in the loads.
        if cost < self.best_cost * (1 - 1e-12):
            self.best_cost = cost
            self.work += 0.125 * self.cluster_count
            for cluster in range(self.cluster_count):
                self.best_instance[cluster] = self.instance[cluster]
                self.best_order[cluster] = self.order[cluster]
                self.best_cut[cluster] = self.cut[cluster]
                self.best_subgraph[cluster] = self.subgraph[cluster]

    # Random numbers.

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _uniform(self) -> float:
        """A number from 0 up to 1, from the generator's 40 highest bits."""
        self.random_bits = (self.random_bits * _MULTIPLIER + _INCREMENT) & _MASK
        return (self.random_bits >> 22) / 1099511627776.0

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _below(self, count: Int) -> Int:
        return cython.cast(Int, self._uniform() * count)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _length(self, most: Int) -> Int:
        """A length from 1 to `most`. Most are short, since short moves are cheap and more often kept."""
        exponent = self._uniform()
        exponent *= sqrt(self._uniform())
        return cython.cast(Int, exp(exponent * log(most + 1.0)))

    # Moves. Their odds only trade one kind of move against another: any mix gives valid candidates.

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _change(self, cluster: Int) -> cython.bint:
        """Send clusters to other instances, change the order, or both. Tells whether anything changed."""
        kind = self._uniform()
        source: Int = -1
        # Sometimes a second move follows, from the first one's target. It makes room there, or evens the loads.
        sends: Int = 0 if kind < self.reorder_share / 2 else 1 + (self._uniform() < 0.3)
        for _ in range(sends):
            cluster, target = self._pick_move(source)
            if source >= 0 and self.change_count and self._uniform() < 0.4:
                # The two moves make a swap.
                target = self.previous_instance[0]
            if target != self.instance[cluster]:
                self._send(cluster, target)
            source = target
        is_shifted: cython.bint = kind < self.reorder_share and self._shift(cluster)
        return is_shifted or self.change_count > 0

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _neighbour(self, cluster: Int) -> Int:
        """A random cluster that shares a tensor with `cluster`. It may be `cluster` itself."""
        read_count = self.read_start[cluster + 1] - self.read_start[cluster]
        choice = self._below(read_count + self.write_start[cluster + 1] - self.write_start[cluster])
        tensor: Int
        if choice < read_count:
            tensor = self.reads[self.read_start[cluster] + choice]
            # Mostly the tensor's writer, and else another of its readers.
            if self.writer[tensor] >= 0 and self._uniform() < 0.8:
                return self.writer[tensor]
        else:
            tensor = self.write_start[cluster] + choice - read_count
            if tensor >= self.write_start[cluster + 1]:
                return cluster
        first = self.reader_start[tensor]
        return self.readers[first + self._below(self.reader_start[tensor + 1] - first)]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _pick_move(self, source: Int) -> tuple[Int, Int]:
        """A cluster, on instance `source` unless that is negative, and the instance to send it to.

        That is mostly a neighbour's instance, since moving a border adds no transfers. The rest start new subgraphs.
        """
        cluster: Int = 0
        target: Int
        tries = _BORDER_TRIES if self._uniform() < 0.6 else 1
        for _ in range(tries):
            cluster = self._below(self.cluster_count)
            for _ in range(4 * self.instance_count):
                if source < 0 or self.instance[cluster] == source:
                    break
                cluster = self._below(self.cluster_count)
                self.work += 0.25
            target = self.instance[self._neighbour(cluster)]
            self.work += 1.5
            if target != self.instance[cluster] and self.allowed[cluster, target]:
                return cluster, target
        # Half of the time, a busy instance is likelier than an idle one.
        target = self.instance[cluster]
        if self._uniform() < 0.5:
            target = self.instance[self._below(self.cluster_count)]
        if target == self.instance[cluster]:
            target = self._below(self.instance_count)
        return cluster, target

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _send(self, start: Int, target: Int) -> Void:
        """Send `start` and some clusters around it to `target`, each with its group. Others may come back."""
        source = self.instance[start]
        kind = self._uniform()
        self.picked[0] = start
        count = self._pick_connected(start) if kind < 0.5 else self._pick_stretch(start, target, kind)
        self.epoch += 1
        for index in range(count):
            cluster = self.picked[index]
            new = source + target - self.instance[cluster]
            while self.marked[cluster] != self.epoch and self.allowed[cluster, new]:
                self.marked[cluster] = self.epoch
                self.changed[self.change_count] = cluster
                self.previous_instance[self.change_count] = self.instance[cluster]
                self.change_count += 1
                self._reassign(cluster, new)
                cluster = self.next_in_group[cluster]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _pick_connected(self, start: Int) -> Int:
        """Grow `picked` from `start` into a connected set on its instance, and give the set's size."""
        self.epoch += 1
        self.marked[start] = self.epoch
        count: Int = 1
        size = self._length(_LARGEST_SET)
        for _ in range(3 * (size - 1)):
            # Growing from the last three picks follows a branch.
            recent = self.picked[count - 1 - self._below(min(count, 3))]
            other = self._neighbour(recent)
            if count < size and self.instance[other] == self.instance[start] and self.marked[other] != self.epoch:
                self.picked[count] = other
                self.marked[other] = self.epoch
                count += 1
        self.work += 4 * size
        return count

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _pick_stretch(self, start: Int, target: Int, kind: float) -> Int:
        """Add to `picked` the clusters of `start`'s instance in a stretch of the order, and give their number.

        Below a `kind` of 0.7, the stretch ends at a cluster that is elsewhere by choice. Above 0.85, it takes the
        clusters of `target` too, so that the two instances trade the stretch.
        """
        source = self.instance[start]
        step = 1 if self._uniform() < 0.5 else -1
        position = self.position[start] + step
        count: Int = 1
        for _ in range(self._length(self.cluster_count) - 1):
            if position < 0 or position >= self.cluster_count:
                break
            other = self.order[position]
            if self.instance[other] == source or (kind > 0.85 and self.instance[other] == target):
                self.picked[count] = other
                count += 1
            elif kind < 0.7 and self.allowed[other, source]:
                break
            position += step
            self.work += 0.25
        return count

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _shift(self, cluster: Int) -> cython.bint:
        """Run `cluster` earlier along with all that it needs, or later along with all that needs it.

        Only a window of the order changes, and it stays topological. Tells whether it changed at all.
        """
        self.epoch += 1
        origin: Int = self.position[cluster]
        step = 1 if self._uniform() < 0.5 else -1
        length = self._length(min(self.cluster_count, _LONGEST_SHIFT))
        count = min(2 * length, self.cluster_count - 1 - origin if step > 0 else origin) + 1
        self.marked[cluster] = self.epoch
        dragged: Int = 0
        place = origin
        for offset in range(count):
            other = self.order[origin + step * offset]
            self.previous_order[origin + step * offset] = other
            if self.marked[other] == self.epoch:
                self.picked[dragged] = other
                dragged += 1
                self._mark_neighbours(other, step > 0)
            else:
                self.order[place] = other
                self.position[other] = place
                place += step
        for index in range(dragged):
            self.order[place] = self.picked[index]
            self.position[self.picked[index]] = place
            place += step
        self.shift_start, self.shift_end = min(origin, place + 1), max(origin + 1, place)
        self.work += count
        return dragged < count

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _mark_neighbours(self, cluster: Int, is_forward: cython.bint) -> Void:
        """Mark the clusters that read from `cluster`, or else those that it reads from."""
        if is_forward:
            first, last = self.write_start[cluster], self.write_start[cluster + 1]
            for edge in range(self.reader_start[first], self.reader_start[last]):
                self.marked[self.readers[edge]] = self.epoch
        else:
            for edge in range(self.read_start[cluster], self.read_start[cluster + 1]):
                writer = self.writer[self.reads[edge]]
                if writer >= 0:
                    self.marked[writer] = self.epoch

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _undo(self) -> Void:
        for position in range(self.shift_start, self.shift_end):
            self.order[position] = self.previous_order[position]
            self.position[self.order[position]] = position
        for index in range(self.change_count - 1, -1, -1):
            self._reassign(self.changed[index], self.previous_instance[index])

    # Keeping `Usage` true.

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _reassign(self, cluster: Int, new: Int) -> Void:
        """Move one cluster to instance `new`, in time linear in its tensors."""
        old = self.instance[cluster]
        self._move_load(cluster, old, new)
        self._move_bytes(cluster, old, new)
        position = self.position[cluster]
        before = self.instance[self.order[position - 1]] if position > 0 else -1
        self.stretches[old] -= before != old
        self.stretches[new] += before != new
        if position + 1 < self.cluster_count:
            after = self.instance[self.order[position + 1]]
            self.stretches[after] += (after != new) - (after != old)
        self.instance[cluster] = new
        self.work += 3 + self.read_start[cluster + 1] - self.read_start[cluster]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _move_load(self, cluster: Int, old: Int, new: Int) -> Void:
        """A tensor costs a transfer on each other instance that reads it, and one on its writer's if it leaves that."""
        old_ms: float = self.load_ms[old] - self.ms[cluster, old]
        new_ms: float = self.load_ms[new] + self.ms[cluster, new]
        handovers: float = 0.0
        for edge in range(self.read_start[cluster], self.read_start[cluster + 1]):
            tensor = self.reads[edge]
            source = self.instance[self.writer[tensor]] if self.writer[tensor] >= 0 else -1
            readers = self.reader_start[tensor + 1] - self.reader_start[tensor]
            if source == old:
                old_ms += self.transfer_ms[tensor, old] * (
                    (self.readers_on[tensor, old] == readers) > self.is_output[tensor]
                )
            elif self.readers_on[tensor, old] == 1:
                old_ms -= self.transfer_ms[tensor, old]
                handovers -= self.tensor_handovers[tensor]
            self.readers_on[tensor, old] -= 1
            self.readers_on[tensor, new] += 1
            if source == new:
                new_ms -= self.transfer_ms[tensor, new] * (
                    (self.readers_on[tensor, new] == readers) > self.is_output[tensor]
                )
            elif self.readers_on[tensor, new] == 1:
                new_ms += self.transfer_ms[tensor, new]
                handovers += self.tensor_handovers[tensor]
        for tensor in range(self.write_start[cluster], self.write_start[cluster + 1]):
            # The caller reads an output, and is on no instance.
            readers = self.reader_start[tensor + 1] - self.reader_start[tensor] + self.is_output[tensor]
            enters_old: cython.bint = self.readers_on[tensor, old] > 0
            entered_new: cython.bint = self.readers_on[tensor, new] > 0
            left_old: cython.bint = self.readers_on[tensor, old] < readers
            leaves_new: cython.bint = self.readers_on[tensor, new] < readers
            old_ms += self.transfer_ms[tensor, old] * (enters_old - left_old)
            new_ms += self.transfer_ms[tensor, new] * (leaves_new - entered_new)
            handovers += self.tensor_handovers[tensor] * (enters_old - entered_new)
        self.load_ms[old], self.load_ms[new] = old_ms, new_ms
        self.handovers[0] += handovers

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _move_bytes(self, cluster: Int, old: Int, new: Int) -> Void:
        for kind in range(2):
            self.used_bytes[old, kind] -= self.own_bytes[cluster, kind]
            self.used_bytes[new, kind] += self.own_bytes[cluster, kind]
        for edge in range(self.shared_start[cluster], self.shared_start[cluster + 1]):
            item = self.shared_items[edge]
            self.users_on[item, old] -= 1
            for kind in range(2):
                self.used_bytes[old, kind] -= self.shared_bytes[item, kind] * (self.users_on[item, old] == 0)
                self.used_bytes[new, kind] += self.shared_bytes[item, kind] * (self.users_on[item, new] == 0)
            self.users_on[item, new] += 1

    # Pricing.

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _load_and_excess(self) -> tuple[float, float]:
        """The sum of the instances' loads, and that of the shares by which they exceed their capacities."""
        load: float = 0.0
        excess: float = 0.0
        for instance in range(self.instance_count):
            load += self.load_ms[instance]
            for kind in range(2):
                used, capacity = self.used_bytes[instance, kind], self.capacity[instance, kind]
                if used > capacity:
                    # The fixed part makes even one byte too many worth repairing.
                    excess += 0.01 + (used - capacity) / used
        return load, excess

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _cost_and_energy(self, latency: float, temperature: float) -> tuple[float, float]:
        """What the candidate costs, and the smoother function of it that the walk follows.

        The cost is the simulator's where subgraphs don't slow each other. Where they do, it is a lower bound: the
        host's cores count as one more busy instance (see `core_work_ms`), and waking threads is left to the ranking.
        A period is still exact if all instances that share cores have the same share.

        Most moves change neither a critical path nor the busiest instance. So the energy of a latency adds a share
        of all the work, and that of a period is a soft maximum (log-sum-exp), which sharpens as the walk cools.
        """
        period, total, core_work, subgraphs = 0.0, 0.0, 0.0, 0.0
        for instance in range(self.instance_count):
            count = self.subgraph_count[instance] if self.is_scheduled else self.stretches[instance]
            busy = self.load_ms[instance] + count * self.launch_ms[instance]
            self.busy_ms[instance] = busy
            period = max(period, busy)
            total += busy
            core_work += self.core_share[instance] * busy
            subgraphs += count
        if core_work:
            period, latency = max(period, core_work, self._slowed_period()), max(latency, core_work)
        handover_cost = self.handover_ms * (subgraphs + self.handovers[0])
        if self.is_latency:
            cost = (latency if self.is_scheduled else total) + self.period_weight * period + handover_cost
            return cost, cost + self.smoothing * total
        width, weights = self.smoothing * temperature, 0.0
        for instance in range(self.instance_count):
            # Beyond 12 widths, the term is too small to be worth an `exp`.
            if period - self.busy_ms[instance] < 12 * width:
                weights += exp((self.busy_ms[instance] - period) / width)
        if core_work and period - core_work < 12 * width:
            weights += exp((core_work - period) / width)
        cost = period + handover_cost
        return cost, cost + width * log(max(1.0, weights))

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _slowed_period(self) -> float:
        """The time of the busiest instance that shares cores, as the others slow it. See `shared_period_ms`."""
        own_ms, own_share, slowed_ms = 0.0, 0.0, 0.0
        for instance in range(self.instance_count):
            if self.core_share[instance] > 0 and self.busy_ms[instance] > own_ms:
                own_ms, own_share = self.busy_ms[instance], self.core_share[instance]
        for instance in range(self.instance_count):
            slowed_ms += max(0.0, own_share + self.core_share[instance] - 1) * self.busy_ms[instance]
        # The sum counted the instance as slowing itself.
        return own_ms + slowed_ms - max(0.0, 2 * own_share - 1) * own_ms

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _schedule(self) -> tuple[float, float]:
        """Group the clusters into subgraphs, and simulate those, in O(clusters + edges).

        A cluster joins its instance's last subgraph, unless another instance has read from that or a cut is due. An
        automatic cut is due where it lets this instance or another start sooner by more than a launch.

        Gives the latency, and the excess over the limits on the subgraphs' sizes and number.
        """
        self.epoch += 1
        self.work += self.cluster_count + 0.5 * len(self.reads)
        latency, misses = 0.0, 0.0
        ms: float
        ready: float
        for instance in range(self.instance_count):
            self.last_start_ms[instance] = self.last_length_ms[instance] = self.subgraph_count[instance] = 0.0
            self.open_subgraph[instance], self.last_size[instance] = -1, INFINITY
        for position in range(self.cluster_count):
            cluster = self.order[position]
            at = self.instance[cluster]
            ms, ready = self._receive(cluster, at)
            exports = 0.0
            for tensor in range(self.write_start[cluster], self.write_start[cluster + 1]):
                if self.readers_on[tensor, at] < self.reader_start[tensor + 1] - self.reader_start[tensor]:
                    exports = 1.0
                    ms += self.transfer_ms[tensor, at]
                elif self.is_output[tensor]:
                    ms += self.transfer_ms[tensor, at]

            start, length = self.last_start_ms[at], self.last_length_ms[at]
            is_new: cython.bint = self.open_subgraph[at] < 0 or self.cut[cluster] == _CUT
            is_automatic: cython.bint = self.is_latency and self.cut[cluster] == _AUTOMATIC
            if is_automatic and not is_new and self.last_size[at] >= self.min_size[at]:
                saved = max(min(ready - start, length), ms * self.last_exports[at])
                is_new = saved > self.launch_ms[at] + self.handover_ms
            if is_new:
                misses += max(0.0, 1 - self.last_size[at] / self.min_size[at])
                start, length = start + length, self.launch_ms[at]
                self.open_subgraph[at] = position
                self.last_size[at] = self.last_exports[at] = 0.0
                self.subgraph_count[at] += 1

            start = max(start, ready)
            self.last_start_ms[at], self.last_length_ms[at] = start, length + ms
            self.last_size[at] += self.size[cluster]
            self.last_exports[at] = max(self.last_exports[at], exports)
            self.subgraph[cluster] = self.open_subgraph[at]
            self.subgraph_end_ms[self.open_subgraph[at]] = start + length + ms
        for instance in range(self.instance_count):
            latency = max(latency, self.last_start_ms[instance] + self.last_length_ms[instance])
            misses += max(0.0, 1 - self.last_size[instance] / self.min_size[instance])
            misses += max(0.0, self.subgraph_count[instance] - self.max_subgraphs[instance])
        # A subgraph too many weighs as much as a capacity that is exceeded by 4%.
        return latency, 0.05 * misses

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _receive(self, cluster: Int, at: Int) -> tuple[float, float]:
        """Bring a cluster's inputs to its instance, which closes the subgraphs that they come from.

        Gives the cluster's time with those transfers, and when the inputs are ready.
        """
        ms: float = self.ms[cluster, at]
        ready = 0.0
        for edge in range(self.read_start[cluster], self.read_start[cluster + 1]):
            tensor = self.reads[edge]
            writer = self.writer[tensor]
            if writer >= 0:
                source = self.instance[writer]
                if source == at:
                    continue
                ready = max(ready, self.subgraph_end_ms[self.subgraph[writer]])
                if self.open_subgraph[source] == self.subgraph[writer]:
                    self.open_subgraph[source] = -1
            if self.arrived[tensor, at] != self.epoch:
                self.arrived[tensor, at] = self.epoch
                ms += self.transfer_ms[tensor, at]
        return ms, ready


def _view(array: NDArray[Any]) -> memoryview[Any]:
    return array.data
