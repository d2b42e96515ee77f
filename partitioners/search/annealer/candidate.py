"""A placement of clusters, and what it takes of each instance."""

from typing import NamedTuple

import numpy as np

from partita.partitioners.search.annealer.cluster_graph import ClusterGraph, Floats, Integers, rows

AUTOMATIC, CUT, JOIN = range(3)
"""The values of `Candidate.cut`."""


class Candidate(NamedTuple):
    """Where the clusters run, in what order, and in which subgraphs. It may break limits."""

    instance: Integers
    """The instance of each cluster."""
    order: Integers
    """The clusters in a topological order. Each instance runs its own in that order."""
    cut: Integers
    """For each cluster that could join its instance's last subgraph: whether it starts a new one (`CUT`), joins
    (`JOIN`), or leaves that to the schedule (`AUTOMATIC`)."""
    subgraph: Integers
    """The subgraph of each cluster. It is only set once the loop has priced a schedule."""

    def copy(self) -> "Candidate":
        return Candidate(*(array.copy() for array in self))


class Usage(NamedTuple):
    """The sums over a candidate that the loop updates with each move, so that it needn't count them again."""

    readers_on: Integers
    """By tensor and instance: how many clusters read the tensor there."""
    users_on: Integers
    """By shared item and instance: how many clusters need the item there."""
    load_ms: Floats
    """By instance: the time of its clusters and transfers, without launches."""
    used_bytes: Floats
    """By instance: its bytes of `WEIGHTS` and of `MEMORY`."""
    stretches: Integers
    """By instance: its unbroken stretches of the order. They stand in for subgraphs while no schedule is priced."""
    handovers: Floats
    """One number: the handovers of all the tensors that cross between instances."""


def usage_of(graph: ClusterGraph, candidate: Candidate) -> Usage:
    count, instances = graph.ms.shape
    instance, tensors = candidate.instance, np.arange(len(graph.writer))
    readers_on = np.zeros((len(tensors), instances), np.int32)
    np.add.at(readers_on, (graph.reads, instance[rows(graph.read_start)]), 1)
    users_on = np.zeros((len(graph.shared_bytes), instances), np.int32)
    np.add.at(users_on, (graph.shared_items, instance[rows(graph.shared_start)]), 1)

    written = tensors[graph.writer >= 0]
    source = instance[graph.writer[written]]
    is_transferred = readers_on > 0
    is_transferred[written, source] = False
    handovers = (is_transferred.sum(axis=1) * graph.tensor_handovers).sum(keepdims=True)
    is_transferred[written, source] = is_transferred[written].any(axis=1) | graph.is_output[written]
    running_ms = np.bincount(instance, graph.ms[np.arange(count), instance], instances)
    load_ms = running_ms + (graph.transfer_ms * is_transferred).sum(axis=0)

    used_bytes = ((users_on > 0)[:, :, None] * graph.shared_bytes[:, None, :]).sum(axis=0)
    np.add.at(used_bytes, instance, graph.own_bytes)
    sequence = instance[candidate.order]
    stretches = np.bincount(sequence[np.diff(sequence, prepend=-1) != 0], minlength=instances)
    return Usage(readers_on, users_on, load_ms, used_bytes, stretches.astype(np.int32), handovers)
