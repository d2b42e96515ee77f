"""Chooses the part of the graph of subgraphs that Graphviz can lay out in a moment.

`dot` puts a hidden node on each rank that an edge crosses, and its time grows faster than the number of nodes that
share a rank. A model that is cut in hundreds of places has edges that cross hundreds of ranks, and most of them are
implied by longer paths.
"""

from collections.abc import Collection, Iterator, Sequence

# The most boxes in the picture. More make the report larger, and slower to write and to open.
_MAX_DRAWN = 2000
# The most subgraphs whose implied edges are dropped. That takes memory in proportion to the square of their number.
_MAX_REDUCED = 20_000
# Up to this `_crowding`, every edge is drawn. A higher value shows more of the tensors' paths, in a denser picture.
_MAX_CROWDING_WITH_ALL_EDGES = 150
# The picture stops at this `_crowding`. A higher value shows more subgraphs, and `dot` takes much longer.
_MAX_CROWDING = 4000

Sources = Sequence[Collection[int]]
"""For each subgraph, the earlier ones that it reads from."""


def edges_to_draw(sources: Sources) -> Sources:
    """All the edges of a simple graph, or the transitive reduction of a crowded one."""
    if len(sources) > _MAX_REDUCED or max(_crowding(sources)) <= _MAX_CROWDING_WITH_ALL_EDGES:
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


def edges_to_lay_out(sources: Sources) -> Sources:
    """The edges to draw, for as many of the first subgraphs as can be laid out quickly."""
    edges = edges_to_draw(sources[:_MAX_DRAWN])
    return edges[: sum(crowding <= _MAX_CROWDING for crowding in _crowding(edges))]


def _crowding(sources: Sources) -> Iterator[int]:
    """Estimates the work of laying out the first subgraph, the first two, and so on.

    It counts the ranks that their edges span, less those of a plain chain of the same depth.
    """
    ranks: list[int] = []
    spans = deepest = 0
    for direct in sources:
        rank = max((ranks[source] + 1 for source in direct), default=0)
        ranks.append(rank)
        spans += sum(rank - ranks[source] for source in direct) or 1
        deepest = max(deepest, rank)
        yield spans - deepest
