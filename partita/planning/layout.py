"""A placement in the form that the algorithms share: integer indexes, grouped and ordered."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class Subgraph(NamedTuple):
    instance: int
    """A position in `Problem.instances`."""
    nodes: Sequence[int]
    """Positions in `Problem.nodes`, in an order that runs."""


Layout: TypeAlias = Sequence[Subgraph]
"""Subgraphs in an order that runs."""


def assignment_of(layout: Layout) -> list[int]:
    """Each node's instance."""
    assignment = [0] * sum(len(subgraph.nodes) for subgraph in layout)
    for instance, nodes in layout:
        for node in nodes:
            assignment[node] = instance
    return assignment


def homes_of(layout: Layout) -> list[int]:
    """For each node, the position in `layout` of the subgraph that holds it."""
    return assignment_of([Subgraph(position, nodes) for position, (_, nodes) in enumerate(layout)])
