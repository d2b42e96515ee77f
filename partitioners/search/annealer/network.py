"""A problem as arrays over clusters of nodes, for the kernels. It prices them exactly as the simulator does."""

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
_MANY = 2**30
_WORKING_SIZES = 6


class Network(NamedTuple):
    """Clusters are in an order that runs. Cluster c reads `reads[read_start[c]:read_start[c + 1]]`, and so on."""

    ms: Floats
    """By cluster and instance, with the moves of model inputs and outputs that concern no other cluster."""
    allowed: NDArray[np.bool_]
    size: Integers
    """What a cluster counts towards a minimum size."""
    mate: Integers
    """The next in a ring of clusters that must share an instance."""
    read_start: Integers
    reads: Integers
    write_start: Integers
    """Tensors are numbered in the order of their writers, after the model's inputs."""
    reader_start: Integers
    readers: Integers
    writer: Integers
    is_output: NDArray[np.bool_]
    move: Floats
    """By tensor and instance."""
    handovers: Floats
    demand: Floats
    """By cluster: the bytes of `WEIGHTS` and of `MEMORY` that it shares with no other."""
    share_start: Integers
    shares: Integers
    share_demand: Floats
    """The bytes that an instance needs once, if any of its clusters has this share."""
    launch: Floats
    min_size: Integers
    max_subgraphs: Integers


def network_of(ranking: Ranking, clusters: Sequence[Sequence[int]]) -> Network:
    problem, topology = ranking.problem, ranking.problem.topology
    instances, home = problem.instances, cluster_of(clusters)
    by_device = np.zeros((len(clusters), len(problem.costs)))
    np.add.at(by_device, home, np.array([cost.node_ms for cost in problem.costs]).T)
    ms = np.ascontiguousarray(by_device[:, [each.device_index for each in instances]])
    move = np.ascontiguousarray(np.array([each.move_ms for each in instances], float).T)
    flowing = []
    for tensor, source in enumerate(topology.writer):
        writer = NO_WRITER if source == NO_WRITER else home[source]
        readers = sorted({home[reader] for reader in topology.readers[tensor]} - {writer})
        if writer == NO_WRITER and len(readers) == 1:
            ms[readers[0]] += move[tensor]
        elif readers:
            flowing.append((writer, tensor, readers))
        elif writer != NO_WRITER and topology.is_output[tensor]:
            ms[writer] += move[tensor]
    flowing.sort()
    tensors = [tensor for _, tensor, _ in flowing]
    writers = np.array([writer for writer, _, _ in flowing], np.int32)
    reads: list[list[int]] = [[] for _ in clusters]
    for position, (_, _, readers) in enumerate(flowing):
        for reader in readers:
            reads[reader].append(position)
    mate = _rings(problem, home, len(clusters))
    demand, shares, share_demand = _demands(problem, clusters)
    has_minimum = any(each.min_subgraph_size > 1 for each in instances)
    sizes = [
        _MANY if has_minimum and is_bound_to_device(problem, Subgraph(0, each)) else len(each) for each in clusters
    ]
    most = [each.device.max_subgraphs for each in instances]
    return Network(
        ms,
        _allowed(problem, home, mate),
        np.array(sizes, np.int32),
        mate,
        *_flattened(reads),
        np.searchsorted(writers, np.arange(len(clusters) + 1)).astype(np.int32),
        *_flattened([readers for _, _, readers in flowing]),
        writers,
        np.array([topology.is_output[tensor] for tensor in tensors], np.bool_),
        move[tensors],
        np.array([ranking.tensor_handovers[tensor] for tensor in tensors], float),
        demand,
        *_flattened(shares),
        share_demand,
        np.array([each.launch_ms for each in instances], float),
        np.array([min(each.min_subgraph_size, _MANY) for each in instances], np.int32),
        np.array([_MANY if count is None else min(count, _MANY) for count in most], np.int32),
    )


def room_of(problem: Problem) -> Floats:
    """By instance: its limits on `WEIGHTS` and `MEMORY`."""
    limits = [(each.device.max_weight_bytes, each.device.max_memory_bytes) for each in problem.instances]
    return np.array([[np.inf if limit is None else limit for limit in pair] for pair in limits], float)


def rows(start: Integers) -> Integers:
    """For each entry of a flattened list of lists, the list that it is in."""
    return np.repeat(np.arange(len(start) - 1, dtype=np.int32), np.diff(start))


def units(mate: Integers) -> Integers:
    """For each cluster, the first of those that must share its instance."""
    leader = np.arange(len(mate), dtype=np.int32)
    # A ring ascends, but for the step back to its first.
    for cluster in np.flatnonzero(mate > leader):
        leader[mate[cluster]] = leader[cluster]
    return leader


def _flattened(lists: Sequence[Sequence[int]]) -> tuple[Integers, Integers]:
    return np.array([0, *accumulate(map(len, lists))], np.int32), np.array([*chain.from_iterable(lists)], np.int32)


def _rings(problem: Problem, home: Sequence[int], count: int) -> Integers:
    # networkx has a union-find, but takes longer to import than a small search takes.
    start, nodes = _flattened(problem.topology.groups)
    groups, clusters = rows(start), np.array(home)[nodes]
    leader, before = np.arange(count), np.arange(0)
    while not np.array_equal(leader, before):
        before, least = leader.copy(), np.full(len(start), count)
        np.minimum.at(least, groups, leader[clusters])
        np.minimum.at(leader, leader[clusters], least[groups])
        leader = leader[leader]
    ranked = np.argsort(leader, kind="stable")
    is_last = np.diff(leader[ranked], append=count) != 0
    mate = np.zeros(count, np.int32)
    mate[ranked] = np.where(is_last, leader[ranked], np.roll(ranked, -1))
    return mate


def _allowed(problem: Problem, home: Sequence[int], mate: Integers) -> NDArray[np.bool_]:
    kinds = {allowed: kind for kind, allowed in enumerate(dict.fromkeys(problem.allowed))}
    masks = np.zeros((len(kinds), len(problem.instances)), np.bool_)
    for allowed, kind in kinds.items():
        masks[kind, list(allowed)] = True
    leader = units(mate)
    shared = np.ones((len(mate), len(problem.instances)), np.bool_)
    np.logical_and.at(shared, leader[home], masks[[kinds[allowed] for allowed in problem.allowed]])
    return shared[leader]


def _demands(problem: Problem, clusters: Sequence[Sequence[int]]) -> tuple[Floats, list[list[int]], Floats]:
    """Weights; and for memory, also the state, the model's inputs and outputs, and the most that any one node works on.

    That maximum becomes a sum of shares, one for each step up to it. Other live tensors depend on the subgraphs.
    """
    topology, room = problem.topology, room_of(problem)
    limits_memory = np.isfinite(room[:, MEMORY]).any()
    lasting = topology.lasting_bytes() if limits_memory else {}
    sizes = [(size, size) for size in topology.weight_bytes]
    users: dict[int, list[int]] = {}
    for cluster, nodes in enumerate(clusters if np.isfinite(room).any() else ()):
        tensors = {tensor for node in nodes for tensor in topology.reads[node] + topology.writes[node]}
        for item in (
            *topology.weights_of(nodes),
            *[len(sizes) + tensor for tensor in tensors if tensor in lasting],
        ):
            users.setdefault(item, []).append(cluster)
    demand = np.zeros((len(clusters), 2))
    shares: list[list[int]] = [[] for _ in clusters]
    share_demand: list[tuple[int, int]] = []
    for item, sharing in sorted(users.items()):
        size = sizes[item] if item < len(sizes) else (0, lasting[item - len(sizes)])
        if len(sharing) == 1:
            demand[sharing[0]] += size
        else:
            for cluster in sharing:
                shares[cluster].append(len(share_demand))
            share_demand.append(size)
    if limits_memory:
        demand[:, MEMORY] += [topology.state_bytes(nodes) for nodes in clusters]
        counted = {*lasting, *chain.from_iterable(topology.state.values())}
        working = [max([topology.working_bytes(node, counted) for node in nodes]) for nodes in clusters]
        steps: list[int] = []
        for amount in sorted(set(working) - {0}, reverse=True):
            if len(steps) < _WORKING_SIZES and (not steps or amount < 0.75 * steps[0]):
                steps.insert(0, amount)
        for cluster, amount in enumerate(working):
            shares[cluster] += range(len(share_demand), len(share_demand) + bisect.bisect_right(steps, amount))
        share_demand += [(0, step - below) for below, step in pairwise([0, *steps])]
    return demand, shares, np.array(share_demand, float).reshape(-1, 2)
