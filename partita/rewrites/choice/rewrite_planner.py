"""Plans the model with one set of rewrites."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from partita.basics.errors import InputError, NoPlanError
from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph, Node
from partita.planning.contract import ModelPartitioner
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.layout import Layout
from partita.planning.limits.misfit import explain_misfit
from partita.planning.planner import Solution
from partita.planning.problem import Problem
from partita.planning.variants.joint_graph import with_common_support
from partita.planning.variants.joint_problem import JointProblem
from partita.rewrites.choice.candidates import Candidates, RewriteSet, Variants
from partita.rewrites.choice.user_constraints import UserConstraints

_ROUNDING = 1e-9
# What one subgraph fewer is worth where cuts have no price. More would keep slower rewrites, and less more cuts.
_UNPRICED_SUBGRAPH_MS = 1.0


@dataclass(frozen=True, slots=True)
class Score:
    ms: float = math.inf
    subgraphs: int = 0

    def beats(self, other: "Score") -> bool:
        """Whether it is faster, or no slower and in fewer subgraphs."""
        return self.ms < other.ms * (1 - _ROUNDING) or (self.ms <= other.ms and self.subgraphs < other.subgraphs)


class NodePlaces:
    """Finds where a layout put a model's original nodes, or the new nodes that replace them."""

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._problem = problem
        self._places: dict[str, list[tuple[int, int]]] = {}
        for instance, nodes in layout:
            for node in nodes:
                for name in problem.nodes[node].user_names:
                    self._places.setdefault(name, []).append((instance, node))

    def of(self, originals: Sequence[Node]) -> list[tuple[int, int]]:
        """The instance and the index of each node that stands for one of `originals`."""
        return list(dict.fromkeys(place for node in originals for place in self._places.get(node.name, ())))

    def node_ms(self, originals: Sequence[Node]) -> float:
        return sum(self._problem.instances[instance].node_ms[node] for instance, node in self.of(originals))


@dataclass(frozen=True)
class RewrittenPlan:
    """A set of rewrites, the variants that it makes, and a solution of their joint problem."""

    chosen: RewriteSet
    variants: Variants
    joint: JointProblem
    solution: Solution

    @cached_property
    def score(self) -> Score:
        # The variants' own times are what the plan reports. The joint problem's time only comes near their sum.
        ms = sum(self.joint.problem.objective.ms(each.timing) for each in self.joint.split(self.solution))
        return Score(ms, len(self.solution.layout))

    @property
    def has_unpriced_cuts(self) -> bool:
        return any(each.has_unpriced_cuts and not each.is_fallback for each in self.joint.problem.instances)

    def is_worth_its_time(self, other: "RewrittenPlan | None") -> bool:
        """Whether its rewrites beyond `other`'s save subgraphs, which the times don't show if cuts have no price."""
        if other is None or not (self.has_unpriced_cuts and self.chosen > other.chosen):
            return False
        saved = other.score.subgraphs - self.score.subgraphs
        return saved > 0 and self.score.ms < other.score.ms + saved * _UNPRICED_SUBGRAPH_MS

    @cached_property
    def places(self) -> NodePlaces:
        return NodePlaces(self.joint.problem, self.solution.layout)


def score_of(plan: RewrittenPlan | None) -> Score:
    return plan.score if plan else Score()


class RewritePlanner:
    def __init__(
        self,
        candidates: Candidates,
        devices: DeviceList,
        constraints: Sequence[UserConstraints],
        problem_of: Callable[[Graph, PlanOptions], Problem],
    ) -> None:
        """`constraints` is by variant."""
        self._candidates, self._devices = candidates, devices
        self._constraints, self._problem_of = constraints, problem_of
        self._errors: dict[RewriteSet, NoPlanError | InputError] = {}

    def plan(
        self,
        chosen: RewriteSet,
        partitioner: ModelPartitioner,
        variants: Variants | None = None,
        deadline_s: float | None = None,
    ) -> RewrittenPlan | None:
        """None where no plan fits, or the model would grow too large. `variants` saves applying `chosen` again."""
        try:
            variants = variants or self._candidates.applied(chosen)
            joint, solution = self._joint_problem(chosen, variants).solved(partitioner, deadline_s)
        except (NoPlanError, InputError) as error:
            if isinstance(error, InputError) and error.code != "too-many-nodes":
                raise
            self._errors[chosen] = error
            return None
        return RewrittenPlan(chosen, variants, joint, solution)

    def failure(self, chosen: RewriteSet, partitioner: ModelPartitioner) -> NoPlanError | InputError:
        """Why `plan` found none for this set, with the remedies that it doesn't look for."""
        try:
            problem = self._joint_problem(chosen, self._candidates.applied(chosen)).problem
        except (NoPlanError, InputError) as error:
            return error
        cause = self._errors[chosen]
        return explain_misfit(problem, partitioner.name, cause) if isinstance(cause, NoPlanError) else cause

    def _joint_problem(self, chosen: RewriteSet, variants: Variants) -> JointProblem:
        ordered, graphs = self._candidates.ordered(chosen), with_common_support(variants, self._devices)
        parts = []
        for variant, graph, constraints in zip(variants, graphs, self._constraints, strict=True):
            replaced = [node for each in ordered if variant.name in each.forms for node in each.nodes]
            parts.append(self._problem_of(graph, constraints.options_after(graph, replaced)))
        return JointProblem(variants, parts)
