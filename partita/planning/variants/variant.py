"""Variants, before and after planning. A model that is planned without `--variant` is one variant, with no name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

from partita.devices.spec import DeviceList
from partita.modelgraph.model import Model
from partita.planning.plan import Plan, joined_variants
from partita.planning.planner import Solution
from partita.planning.problem import Problem

_Model_co = TypeVar("_Model_co", bound=Model, covariant=True)


@dataclass(frozen=True)
class Variant(Generic[_Model_co]):
    """A model at one set of sizes."""

    model: _Model_co
    name: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PlannedModel:
    """One variant's model, with its part of the placement."""

    model: Model
    """The model that `problem` is about: rewritten, if the request asked for that and it helped."""
    problem: Problem
    solution: Solution
    plan: Plan
    """The plan of this variant alone. It has no id or hashes yet."""
    unrewritten: Problem | None
    """The problem before any rewrite. It is None if only the rewrites make the model run at all."""

    def with_warnings(self, warnings: Iterable[str]) -> Self:
        return replace(self, plan=self.plan.model_copy(update={"warnings": [*self.plan.warnings, *warnings]}))


@dataclass(frozen=True)
class Planned:
    """The result of planning: one or more variants that share a placement."""

    variants: tuple[PlannedModel, ...]

    @cached_property
    def plan(self) -> Plan:
        return joined_variants([each.plan for each in self.variants])

    @property
    def devices(self) -> DeviceList:
        """The devices that were planned for, with what their providers answered."""
        return self.variants[0].problem.devices

    @property
    def narrowing_devices(self) -> set[str]:
        """The names of the devices that narrow, and that have some node."""
        used = {each.device for variant in self.variants for each in variant.plan.instances if each.nodes}
        return {device.name for device in self.devices.devices if device.narrows} & used

    def map(self, change: Callable[[PlannedModel], PlannedModel]) -> "Planned":
        return Planned(tuple(map(change, self.variants)))
