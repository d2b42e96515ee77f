"""Topological sorting for graphs whose nodes are integers. networkx's takes several times as long on a large model."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain


def topological_order(keys: Mapping[int, int], successors: Sequence[Iterable[int]]) -> list[int]:
    """Sorts the nodes in `keys` so that each comes after its predecessors, and otherwise by least key.

    This is Kahn's algorithm (1962) with a heap of the nodes that are ready, in O(E + N log N). Nodes on a cycle, and
    those after one, are left out.
    """
    waiting = Counter(chain.from_iterable(successors[node] for node in keys))
    ready = sorted((key, node) for node, key in keys.items() if node not in waiting)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for later in successors[order[-1]]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (keys[later], later))
    return order
