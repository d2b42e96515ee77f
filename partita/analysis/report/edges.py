"""Chooses what of the graph of subgraphs Graphviz can lay out in a moment.

`dot` puts a hidden node on each rank that an edge crosses, and its time grows faster than the nodes that stand beside
others. A model cut in hundreds of places has edges that cross hundreds of ranks, and most of them say nothing new.
"""

from collections.abc import Collection, Iterator, Sequence

_MAX_DRAWN = 2000
_MAX_REDUCED = 20_000
_ALL_EDGES_CROWDING = 150
_MAX_CROWDING = 4000

Sources = Sequence[Collection[int]]
"""For each subgraph, the earlier ones that it reads from."""


def telling_edges(sources: Sources) -> Sources:
    """All the edges of a simple graph. Of a crowded one, only those that no longer path implies."""
    if len(sources) > _MAX_REDUCED or max(_crowding(sources)) <= _ALL_EDGES_CROWDING:
        return sources
    # The transitive reduction, in O(E * N / 64): each subgraph's ancestors are the bits of one integer.
    ancestors: list[int] = []
    kept: list[list[int]] = []
    for direct in sources:
        reached = 0
        kept.append([])
        for source in sorted(direct, reverse=True):
            if not reached >> source & 1:
                kept[-1].append(source)
                reached |= ancestors[source] | 1 << source
        ancestors.append(reached)
    return kept


def drawable(sources: Sources) -> Sources:
    """The telling edges of as many of the first subgraphs as can be laid out quickly."""
    edges = telling_edges(sources[:_MAX_DRAWN])
    return edges[: sum(crowding <= _MAX_CROWDING for crowding in _crowding(edges))]


def _crowding(sources: Sources) -> Iterator[int]:
    """After each subgraph: the nodes, hidden nodes and edges so far beyond those of a plain chain."""
    ranks: list[int] = []
    spans = deepest = 0
    for direct in sources:
        rank = max((ranks[source] + 1 for source in direct), default=0)
        ranks.append(rank)
        spans += sum(rank - ranks[source] for source in direct) or 1
        deepest = max(deepest, rank)
        yield spans - deepest
