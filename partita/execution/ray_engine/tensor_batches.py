"""Packs tensors that have the same writer and the same readers into one Ray object.

Ray frees an object after its last reader, so such tensors would end together anyway, and each object has a cost.
"""

from collections import defaultdict
from dataclasses import dataclass

from partita.planning.plan import Plan


def caller_number(variant: int) -> int:
    """The number that stands for a variant's caller among those of the subgraphs."""
    return -1 - variant


@dataclass(frozen=True)
class TensorBatch:
    writer: int
    """The number of the subgraph that makes the tensors, or a `caller_number`."""
    readers: frozenset[int]
    indexes: tuple[int, ...]
    """The tensors. Negative indexes are model inputs if the caller writes them, and outputs if it reads them."""


def batches_of(plan: Plan, first: int, host: int) -> list[TensorBatch]:
    """The batches of one variant, whose subgraphs are numbered from `first`, and whose `caller_number` is `host`."""
    readers: dict[int, set[int]] = defaultdict(set)
    for number, subgraph in enumerate(plan.subgraphs, first):
        for index in subgraph.input_indexes:
            readers[index].add(number)
    routes: dict[tuple[int, frozenset[int]], list[int]] = defaultdict(list)
    for index in sorted(index for index in readers if index < 0):
        routes[host, frozenset(readers[index])].append(index)
    for number, subgraph in enumerate(plan.subgraphs, first):
        for index in subgraph.output_indexes:
            if index < 0 or index in readers:
                routes[number, frozenset([host] if index < 0 else readers[index])].append(index)
    return [TensorBatch(writer, their_readers, tuple(indexes)) for (writer, their_readers), indexes in routes.items()]
