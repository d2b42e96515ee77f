"""A problem as flat arrays over clusters of nodes, which the loop and the dynamic program read.

The times are sums of the instances' own tables, and the bytes come from the topology, so nothing is priced here.
"""

import bisect
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from partita.partitioners.search.contraction import cluster_of
from partita.partitioners.search.ranking import Ranking
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Subgraph
from partita.planning.limits.violations import is_bound_to_device
from partita.planning.problem import Problem

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int32]

WEIGHTS, MEMORY = 0, 1
"""The two columns of an array of bytes. They count towards `max_weight_bytes` and `max_memory_bytes`."""
_UNLIMITED = 2**30
# A node's working memory is rounded down to one of this many sizes, each under that share of the next. More sizes
# estimate the peak better, and slow each move.
_WORKING_SIZES, _WORKING_SIZE_RATIO = 6, 0.75


class ClusterGraph(NamedTuple):
    """The clusters, in a topological order, and the tensors between them.

    A list for each cluster or tensor is stored as compressed rows: cluster `c` reads the tensors
    `reads[read_start[c]:read_start[c + 1]]`, and likewise for `readers` and `shared_items`.
    """

    ms: Floats
    """By cluster and instance: its time, with the transfers of model inputs and outputs that no other cluster uses."""
    allowed: NDArray[np.bool_]
    """By cluster and instance: whether the cluster's whole group may run there."""
    size: Integers
    """What each cluster counts towards a subgraph's minimum size."""
    next_in_group: Integers
    """Clusters that must share an instance form a ring. It ascends, but for the step back to its first."""
    read_start: Integers
    reads: Integers
    write_start: Integers
    """Tensors are numbered by their writers, after the model's inputs. So each cluster writes a range of them."""
    reader_start: Integers
    readers: Integers
    writer: Integers
    """By tensor: the cluster that writes it, or -1 for an input of the model."""
    is_output: NDArray[np.bool_]
    transfer_ms: Floats
    """By tensor and instance: the time to move it in or out."""
    tensor_handovers: Floats
    """By tensor: the handovers that it counts as, for each instance that takes it from another."""
    own_bytes: Floats
    """By cluster: the bytes of `WEIGHTS` and of `MEMORY` that it shares with no other."""
    shared_start: Integers
    shared_items: Integers
    shared_bytes: Floats
    """By shared item, such as a tied weight: the bytes that an instance needs once if any of its clusters has it."""
    launch_ms: Floats
    """By instance, as are the fields that follow."""
    core_share: Floats
    """The share of the host's cores that it takes. All are zero where running at once costs nothing."""
    min_size: Integers
    max_subgraphs: Integers


def cluster_graph_of(ranking: Ranking, clusters: Sequence[Sequence[int]]) -> ClusterGraph:
    problem, topology = ranking.problem, ranking.problem.topology
    instances, node_cluster = problem.instances, cluster_of(clusters)
    # A device's instances share their tables, so each table is read once.
    by_device = list({each.device_index: each for each in instances}.values())
    columns = [each.device_index for each in instances]
    device_ms = np.zeros((len(clusters), len(by_device)))
    np.add.at(device_ms, node_cluster, np.array([each.node_ms for each in by_device]).T)
    ms = np.ascontiguousarray(device_ms[:, columns])
    transfer_ms = np.ascontiguousarray(np.array([each.move_ms for each in by_device], float)[columns].T)

    # A tensor that concerns one cluster alone costs the same wherever the others are, so it joins that one's time.
    between = []
    for tensor, node in enumerate(topology.writer):
        writer = NO_WRITER if node == NO_WRITER else node_cluster[node]
        readers = sorted({node_cluster[reader] for reader in topology.readers[tensor]} - {writer})
        if writer == NO_WRITER and len(readers) == 1:
            ms[readers[0]] += transfer_ms[tensor]
        elif readers:
            between.append((writer, tensor, readers))
        elif writer != NO_WRITER and topology.is_output[tensor]:
            ms[writer] += transfer_ms[tensor]
    between.sort()
    tensors = [tensor for _, tensor, _ in between]
    writers = np.array([writer for writer, _, _ in between], np.int32)
    reads: list[list[int]] = [[] for _ in clusters]
    for position, (_, _, readers) in enumerate(between):
        for reader in readers:
            reads[reader].append(position)

    next_in_group = _group_rings(problem, node_cluster, len(clusters))
    own_bytes, shared_items, shared_bytes = _memory_needs(problem, clusters)
    most_subgraphs = [each.device.max_subgraphs for each in instances]
    return ClusterGraph(
        ms,
        _allowed(problem, node_cluster, next_in_group),
        _sizes(problem, clusters),
        next_in_group,
        *_compressed(reads),
        np.searchsorted(writers, np.arange(len(clusters) + 1)).astype(np.int32),
        *_compressed([readers for _, _, readers in between]),
        writers,
        np.array([topology.is_output[tensor] for tensor in tensors], np.bool_),
        transfer_ms[tensors],
        np.array([ranking.tensor_handovers[tensor] for tensor in tensors], float),
        own_bytes,
        *_compressed(shared_items),
        shared_bytes,
        np.array([each.launch_ms for each in instances], float),
        np.array([each.core_share if problem.overlap_costs else 0.0 for each in instances], float),
        np.array([min(each.min_subgraph_size, _UNLIMITED) for each in instances], np.int32),
        np.array([_UNLIMITED if most is None else min(most, _UNLIMITED) for most in most_subgraphs], np.int32),
    )


def capacity_of(problem: Problem) -> Floats:
    """By instance: its limits on `WEIGHTS` and `MEMORY`, which are infinite where it has none."""
    limits = [(each.device.max_weight_bytes, each.device.max_memory_bytes) for each in problem.instances]
    return np.array([[np.inf if limit is None else limit for limit in pair] for pair in limits], float)


def rows(start: Integers) -> Integers:
    """For each entry of compressed rows, the row that it is in."""
    return np.repeat(np.arange(len(start) - 1, dtype=np.int32), np.diff(start))


def group_leaders(next_in_group: Integers) -> Integers:
    """For each cluster, the first of those that must share its instance."""
    leader = np.arange(len(next_in_group), dtype=np.int32)
    for cluster in np.flatnonzero(next_in_group > leader):
        leader[next_in_group[cluster]] = leader[cluster]
    return leader


def _compressed(lists: Sequence[Sequence[int]]) -> tuple[Integers, Integers]:
    return np.array([0, *accumulate(map(len, lists))], np.int32), np.array([*chain.from_iterable(lists)], np.int32)


def _sizes(problem: Problem, clusters: Sequence[Sequence[int]]) -> Integers:
    """Each cluster's number of nodes, or no end of them if it frees its subgraph from the minimum size."""
    has_minimum = any(each.min_subgraph_size > 1 for each in problem.instances)
    is_exempt = [has_minimum and is_bound_to_device(problem, Subgraph(0, nodes)) for nodes in clusters]
    return np.where(is_exempt, _UNLIMITED, [len(nodes) for nodes in clusters]).astype(np.int32)


def _group_rings(problem: Problem, node_cluster: Sequence[int], count: int) -> Integers:
    """Link the clusters that groups connect, which it finds by spreading the least number among them."""
    # networkx has a union-find, but takes longer to import than a small search takes.
    start, nodes = _compressed(problem.topology.groups)
    groups, clusters = rows(start), np.array(node_cluster)[nodes]
    leader, before = np.arange(count), np.arange(0)
    while not np.array_equal(leader, before):
        before, least = leader.copy(), np.full(len(start), count)
        np.minimum.at(least, groups, leader[clusters])
        np.minimum.at(leader, leader[clusters], least[groups])
        leader = leader[leader]
    ranked = np.argsort(leader, kind="stable")
    is_last = np.diff(leader[ranked], append=count) != 0
    next_in_group = np.zeros(count, np.int32)
    next_in_group[ranked] = np.where(is_last, leader[ranked], np.roll(ranked, -1))
    return next_in_group


def _allowed(problem: Problem, node_cluster: Sequence[int], next_in_group: Integers) -> NDArray[np.bool_]:
    # Most nodes are allowed on the same few sets of instances.
    row_of = {allowed: row for row, allowed in enumerate(dict.fromkeys(problem.allowed))}
    masks = np.zeros((len(row_of), len(problem.instances)), np.bool_)
    for allowed, row in row_of.items():
        masks[row, list(allowed)] = True
    leader = group_leaders(next_in_group)
    by_leader = np.ones((len(leader), len(problem.instances)), np.bool_)
    np.logical_and.at(by_leader, leader[node_cluster], masks[[row_of[allowed] for allowed in problem.allowed]])
    return by_leader[leader]


def _memory_needs(problem: Problem, clusters: Sequence[Sequence[int]]) -> tuple[Floats, list[list[int]], Floats]:
    """Each cluster's own bytes, the shared items that it needs, and those items' bytes.

    Weights are exact. Memory is an estimate: the weights, the state, the model's inputs and outputs, and the most that
    any one node works on. Other live tensors depend on the subgraphs, and are left to `Run.within_memory`.
    """
    topology, capacity = problem.topology, capacity_of(problem)
    own_bytes = np.zeros((len(clusters), 2))
    shared_items: list[list[int]] = [[] for _ in clusters]
    if not np.isfinite(capacity).any():
        return own_bytes, shared_items, np.zeros((0, 2))
    is_memory_limited = np.isfinite(capacity[:, MEMORY]).any()
    lasting = topology.lasting_bytes() if is_memory_limited else {}

    weight_users: dict[int, list[int]] = {}
    tensor_users: dict[int, list[int]] = {}
    for cluster, nodes in enumerate(clusters):
        for weight in topology.weights_of(nodes):
            weight_users.setdefault(weight, []).append(cluster)
        for tensor in {each for node in nodes for each in topology.reads[node] + topology.writes[node]}:
            if tensor in lasting:
                tensor_users.setdefault(tensor, []).append(cluster)
    items = [((topology.weight_bytes[weight],) * 2, users) for weight, users in sorted(weight_users.items())]
    items += [((0, lasting[tensor]), users) for tensor, users in sorted(tensor_users.items())]

    shared_bytes: list[tuple[int, int]] = []
    for size, users in items:
        if len(users) == 1:
            own_bytes[users[0]] += size
            continue
        for cluster in users:
            shared_items[cluster].append(len(shared_bytes))
        shared_bytes.append(size)

    if is_memory_limited:
        own_bytes[:, MEMORY] += np.array([topology.state_bytes(nodes) for nodes in clusters], float)
        counted = {*lasting, *chain.from_iterable(topology.state.values())}
        working = [max([topology.working_bytes(node, counted) for node in nodes]) for nodes in clusters]
        # A maximum becomes a sum: each step between two sizes is an item, shared by the clusters that reach it.
        sizes = _working_sizes(working)
        for cluster, amount in enumerate(working):
            shared_items[cluster] += range(len(shared_bytes), len(shared_bytes) + bisect.bisect_right(sizes, amount))
        shared_bytes += [(0, size - below) for below, size in pairwise([0, *sizes])]
    return own_bytes, shared_items, np.array(shared_bytes, float).reshape(-1, 2)


def _working_sizes(amounts: Sequence[int]) -> list[int]:
    """A few of the largest amounts that are well apart, in ascending order."""
    sizes: list[int] = []
    for amount in sorted(set(amounts) - {0}, reverse=True):
        if len(sizes) < _WORKING_SIZES and (not sizes or amount < _WORKING_SIZE_RATIO * sizes[0]):
            sizes.insert(0, amount)
    return sizes
