"""Nodes or subgraphs, joined by the tensors between them, for networkx."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from networkx import DiGraph

_Key = TypeVar("_Key", bound=Hashable)


def tensor_flow(nodes: Mapping[_Key, dict[str, Any]], flows: Iterable[tuple[_Key, _Key, str, int]]) -> "DiGraph[_Key]":
    """A graph with an edge for each pair that tensors flow between. A flow is a writer, a reader, a name and bytes."""
    import networkx

    graph: DiGraph[_Key] = networkx.DiGraph()
    graph.add_nodes_from(nodes.items())
    for writer, reader, tensor, size in flows:
        edge = graph.get_edge_data(writer, reader, {"tensors": [], "bytes": 0})
        graph.add_edge(writer, reader, tensors=[*edge["tensors"], tensor], bytes=edge["bytes"] + size)
    return graph
