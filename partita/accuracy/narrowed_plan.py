"""The part of a plan that lies on devices which narrow, and what the plan would cost with less of it there."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

from partita.devices.number_types import emulated_types, narrows_floats
from partita.devices.spec import Device
from partita.modelgraph.graph import Node
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.planning.layout import Layout, assignment_of
from partita.planning.problem import Problem
from partita.planning.subgraph_groups import group
from partita.planning.variants.variant import PlannedModel

Names: TypeAlias = frozenset[str]
"""Nodes, as the user's model names them. Such names hold in every variant, and through rewrites."""
NarrowTypes: TypeAlias = tuple[str, ...]


def narrow_types_of(device: Device) -> NarrowTypes:
    return emulated_types(device.computes_in or (), device.runtime)


def names_of(node: Node) -> Names:
    """The names that keep a node off. A quantized unit shares its other members with its neighbours."""
    return frozenset([node.name] if node.name in node.user_names else node.user_names)


@dataclass(frozen=True)
class NarrowedPlan:
    """One variant's placement, seen as a choice between narrow and full precision for each node."""

    model: OnnxModel
    problem: Problem
    assignment: list[int]

    @classmethod
    def of(cls, planned: PlannedModel) -> Self:
        assert isinstance(planned.model, OnnxModel)
        return cls(planned.model, planned.problem, assignment_of(planned.solution.layout))

    def widest(self) -> Self:
        """The placement that narrows every node which some other plan could."""
        assignment = [
            next((each for each in (placed, *allowed) if self._types[each]), placed)
            for placed, allowed in zip(self.assignment, self.problem.allowed, strict=True)
        ]
        return type(self)(self.model, self.problem, assignment)

    def narrowed(self, kept_off: Set[str] = frozenset()) -> dict[str, NarrowTypes]:
        """The types of each planning node that is still narrowed when `kept_off` leave."""
        pairs = zip(self.problem.nodes, self.assignment, self.assignment_without(kept_off), strict=True)
        return {node.name: self._types[old] for node, old, new in pairs if self._types[old] and old == new}

    def rounded_nodes(self) -> list[Node]:
        """The nodes on devices that narrow floats."""
        pairs = zip(self.problem.nodes, self.assignment, strict=True)
        return [node for node, placed in pairs if narrows_floats(self._types[placed])]

    def assignment_without(self, kept_off: Set[str]) -> list[int]:
        assignment = list(self.assignment)
        for position, instance in self.alternatives.items():
            if not kept_off.isdisjoint(self.problem.nodes[position].user_names):
                assignment[position] = instance
        return assignment

    def layout_without(self, kept_off: Set[str]) -> Layout:
        return group(self.problem, self.assignment_without(kept_off))

    @cached_property
    def alternatives(self) -> Mapping[int, int]:
        """For each narrowed node that can leave its device, the instance that it would go to."""
        found = {}
        for position, placed in enumerate(self.assignment):
            if self._types[placed]:
                others = [each for each in self._may_run(position) if self._types[each] != self._types[placed]]
                if others:
                    found[position] = min(others, key=lambda each: (len(self._types[each]), each))
        return found

    def movable(self) -> Iterator[tuple[Node, NarrowTypes]]:
        """Each narrowed node that can leave its device, with that device's types."""
        return ((self.problem.nodes[each], self._types[self.assignment[each]]) for each in self.alternatives)

    def movable_names(self) -> Names:
        return frozenset(name for node, _ in self.movable() for name in names_of(node))

    def device_of(self, node: Node) -> Device:
        return self.problem.instances[self.assignment[self.problem.node_index[node.name]]].device

    def _may_run(self, position: int) -> Iterator[int]:
        """The instances that support a node, apart from those that the user ruled out."""
        yield from self.problem.allowed[position]
        for restriction in self.problem.restrictions.get(position, ()):
            if restriction.kind not in ("pinned", "rule"):
                yield from restriction.removed

    @cached_property
    def _types(self) -> list[NarrowTypes]:
        return [narrow_types_of(instance.device) for instance in self.problem.instances]
