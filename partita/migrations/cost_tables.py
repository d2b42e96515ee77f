"""Finds nodes in the cost tables of version 0.1, which recorded a computed weight as a variable input.

Such a table can't be converted by itself: only the model says which inputs are computed weights.
"""

from partita.modelgraph.graph import Graph, Node


def earlier_forms(graph: Graph) -> dict[int, Node]:
    """The nodes that version 0.1 described differently, by position in the graph, each as it was described then."""
    computed = {name for node in graph.weight_nodes for name in node.outputs}
    return {
        position: node.with_variables(computed)
        for position, node in enumerate(graph.nodes)
        if not computed.isdisjoint(node.weights)
    }
