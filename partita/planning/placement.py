"""What a strategy returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Where each node runs.

    `instances` maps each node's name to one of its `Problem.candidates`.

    Without `subgraphs`, the framework groups the nodes into few subgraphs, and meets groups and limits by moving
    nodes to later candidates. With them (lists of node names, in running order), it checks them, and neither merges
    nor reorders.
    """

    instances: Mapping[str, str]
    subgraphs: Sequence[Sequence[str]] | None = None


@dataclass(frozen=True)
class BoundedPlacement(Placement):
    """A built-in search's result, with the bound that it proved for every valid plan."""

    lower_bound_ms: float = 0.0
