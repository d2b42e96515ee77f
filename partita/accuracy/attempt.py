"""One plan of the loop, with the findings that it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from partita.accuracy.narrowed_plan import NarrowedPlan
from partita.devices.findings import Finding
from partita.planning.variants.variant import Planned
from partita.rewrites.choice.rewrite_planner import Score
from partita.rewrites.rescaling.rescaler import Rescaled

KeptOff: TypeAlias = Mapping[str, Mapping[str, Finding]]
"""Findings by device, and then by node."""


@dataclass(frozen=True)
class Attempt:
    source: Rescaled
    """The variants that were planned: the user's own, or rescaled ones."""
    kept_off: KeptOff
    planned: Planned
    searches: int = 0
    """How many searches its findings took."""

    @cached_property
    def plans(self) -> list[NarrowedPlan]:
        return [NarrowedPlan.of(each) for each in self.planned.variants]

    @property
    def price(self) -> Score:
        variants = self.planned.variants
        ms = sum(each.problem.objective.ms(each.solution.timing) for each in variants)
        return Score(ms, sum(len(each.solution.layout) for each in variants))

    def lacks_any_of(self, more: KeptOff) -> bool:
        return any(findings.keys() - self.kept_off.get(device, {}).keys() for device, findings in more.items())

    def roughest_approximations(self) -> dict[str, Finding]:
        """The nodes that the approximate rule with the largest error replaced. Once they are kept off, it is no use."""
        made = [(each, part.problem) for part in self.planned.variants for each in part.plan.rewrites if each.max_error]
        if not made:
            return {}
        roughest = max((each for each, _ in made), key=lambda each: each.max_error or 0).rule
        return {
            name: Finding(cause="rounding", tensor=problem.nodes[problem.node_index[new]].outputs[0])
            for each, problem in made
            if each.rule == roughest
            for name in each.nodes
            for new in each.new_nodes[-1:]
        }
