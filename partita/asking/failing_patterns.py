"""Finds the few nodes that keep a model from compiling, and the other places where the model has the same nodes."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import networkx as nx

from partita.basics.errors import listed
from partita.modelgraph.graph import Node
from partita.rewrites.catalog import BUILT_IN_RULES

Fault: TypeAlias = Callable[[Sequence[Node]], str | None]
"""Compiles the nodes as one model, and returns why that fails, or None."""

_WIDEST_PATTERN = 48
"""Nodes that fail only further apart than this are just cut apart. More would take more compiles, of larger models."""


@dataclass(frozen=True)
class Pattern:
    """Nodes that don't compile together, though they do without any one of them."""

    nodes: tuple[Node, ...]
    culprit: Node
    """The one to keep off the device."""
    reason: str

    def culprits_in(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """The culprit of each copy among `nodes`: of nodes with the same signatures, connected in the same way."""
        signatures = {node.signature for node in self.nodes}
        own, whole = _wiring(self.nodes), _wiring([node for node in nodes if node.signature in signatures])
        reach = max(nx.single_source_shortest_path_length(own.to_undirected(), self.culprit.name).values())
        undirected = whole.to_undirected(as_view=True)
        for node in nodes:
            if node.signature == self.culprit.signature:
                near = whole.subgraph(nx.single_source_shortest_path_length(undirected, node.name, reach))
                graphs = _marked(near, node), _marked(own, self.culprit)
                matcher: Any = nx.isomorphism.DiGraphMatcher(*graphs, node_match=operator.eq)
                if matcher.subgraph_is_monomorphic():
                    # Without it, a later copy that overlaps this one is broken too.
                    whole.remove_node(node.name)
                    yield node


@dataclass(frozen=True)
class Cut:
    """A node that fails only with nodes far before it, as when a model is too large to compile."""

    position: int
    reason: str


def find_failure(nodes: Sequence[Node], fault_of: Fault) -> Pattern | Cut:
    """The first place at which `nodes` fail to compile. All of them together must fail.

    It finds the shortest start of the list that fails, whose last node is therefore needed. It keeps that node, and
    repeats on the nodes before it in reverse, until the kept ones fail alone. Each search doubles its length and then
    bisects. So a run of k nodes that ends at position p takes O(log p + k) compiles, of at most 2p nodes each.
    """
    needed: list[int] = []

    def fault_with(more: Sequence[int]) -> str | None:
        return fault_of([nodes[position] for position in sorted([*needed, *more])])

    left: Sequence[int] = range(len(nodes))
    while left and not (needed and fault_with([])):
        if len(needed) == 1 and len(left) > _WIDEST_PATTERN and not fault_with(left[:_WIDEST_PATTERN]):
            return Cut(needed[0], f"with the nodes before it, {fault_with(left)}")
        # Between a pattern's two ends, most nodes belong to it, and one compile shows that.
        is_last_needed = len(needed) >= 2 and not fault_with(left[:-1])
        last = len(left) - 1 if is_last_needed else _last_needed(left, fault_with)
        needed.append(left[last])
        left = left[:last][::-1]
    found, fault = tuple(nodes[position] for position in sorted(needed)), str(fault_with([]))
    if not nx.is_weakly_connected(_wiring(found)):
        return Cut(needed[0], f"with the nodes before it, {fault}")
    culprit = min(reversed(found), key=_cost_of_keeping_off)
    others = list(dict.fromkeys(node.op for node in found if node is not culprit))
    return Pattern(found, culprit, f"together with {listed(others, 8)}, {fault}" if others else fault)


def _last_needed(left: Sequence[int], fault_with: Callable[[Sequence[int]], str | None]) -> int:
    """The index at which the shortest failing start of `left` ends."""
    passing, length = 0, 1
    while length < len(left) and not fault_with(left[:length]):
        passing, length = length, 2 * length
    lengths = range(passing + 1, min(length, len(left)))
    return passing + bisect_left(lengths, True, key=lambda each: bool(fault_with(left[:each])))


def _cost_of_keeping_off(node: Node) -> tuple[bool, int]:
    """Any node would break the pattern. The best has a rewrite rule, and then the least data."""
    return not any(rule.covers(node) for rule in BUILT_IN_RULES), node.accessed_bytes


def _wiring(nodes: Sequence[Node]) -> Any:
    graph: Any = nx.DiGraph()
    graph.add_nodes_from((node.name, {"signature": node.signature}) for node in nodes)
    writers = {name: node.name for node in nodes for name in node.outputs}
    graph.add_edges_from((writers[name], node.name) for node in nodes for name in node.inputs if name in writers)
    return graph


def _marked(graph: Any, culprit: Node) -> Any:
    """A copy in which `culprit` matches only another graph's."""
    marked = graph.copy()
    marked.nodes[culprit.name]["is_culprit"] = True
    return marked
