"""Plans the model with one set of rewrites."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from partita.basics.errors import InputError, NoPlanError
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.planning.contract import ModelPartitioner
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.limits.misfit import explain_misfit
from partita.planning.planner import Solution, solve
from partita.planning.problem import Problem
from partita.rewrites.choice.offers import Offer
from partita.rewrites.choice.user_constraints import UserConstraints
from partita.rewrites.expansion import sharing_weights

Choice = frozenset[Offer]
_ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Score:
    ms: float = math.inf
    subgraphs: int = 0

    def beats(self, other: "Score") -> bool:
        """Faster; or no slower, in fewer subgraphs."""
        return self.ms < other.ms * (1 - _ROUNDING) or (self.ms <= other.ms and self.subgraphs < other.subgraphs)


@dataclass(frozen=True)
class Trial:
    choice: Choice
    model: OnnxModel
    problem: Problem
    solution: Solution

    @cached_property
    def score(self) -> Score:
        return Score(self.solution.timing.of(self.problem.objective), len(self.solution.layout))

    @cached_property
    def _placed(self) -> dict[str, list[tuple[int, int]]]:
        placed: dict[str, list[tuple[int, int]]] = {}
        for instance, nodes in self.solution.layout:
            for node in nodes:
                for name in self.problem.nodes[node].user_names:
                    placed.setdefault(name, []).append((instance, node))
        return placed

    def places(self, offer: Offer) -> list[tuple[int, int]]:
        """The instance and the index of each node that stands for the offer's own."""
        return list(dict.fromkeys(place for node in offer.nodes for place in self._placed.get(node.name, ())))

    def node_ms(self, offer: Offer) -> float:
        return sum(self.problem.instances[instance].node_ms[node] for instance, node in self.places(offer))


class Trials:
    def __init__(
        self,
        model: OnnxModel,
        offers: Sequence[Offer],
        constraints: UserConstraints,
        problem_of: Callable[[Graph, PlanOptions], Problem],
    ) -> None:
        self._model, self._constraints, self._problem_of = model, constraints, problem_of
        self._ranks = {offer: rank for rank, offer in enumerate(offers)}
        self._errors: dict[Choice, NoPlanError | InputError] = {}

    def ordered(self, offers: Iterable[Offer]) -> list[Offer]:
        return sorted(offers, key=self._ranks.__getitem__)

    def model(self, choice: Choice) -> OnnxModel:
        replacements = list(sharing_weights(offer.replacement for offer in self.ordered(choice)))
        return self._model.replaced(replacements) if replacements else self._model

    def run(
        self,
        choice: Choice,
        partitioner: ModelPartitioner,
        model: OnnxModel | None = None,
        deadline_s: float | None = None,
    ) -> Trial | None:
        """None where no plan fits, or the model would grow too large."""
        try:
            model = model or self.model(choice)
            problem = self._problem(choice, model)
            return Trial(choice, model, problem, solve(_within(problem, deadline_s), partitioner, with_remedies=False))
        except (NoPlanError, InputError) as error:
            if isinstance(error, InputError) and error.code != "too-many-nodes":
                raise
            self._errors[choice] = error
            return None

    def failure(self, choice: Choice, partitioner: ModelPartitioner) -> NoPlanError | InputError:
        """Why a choice that was run has no plan, with the remedies that `run` doesn't look for."""
        try:
            problem = self._problem(choice, self.model(choice))
        except (NoPlanError, InputError) as error:
            return error
        cause = self._errors[choice]
        return explain_misfit(problem, partitioner.name, cause) if isinstance(cause, NoPlanError) else cause

    def _problem(self, choice: Choice, model: OnnxModel) -> Problem:
        replaced = [node for offer in self.ordered(choice) for node in offer.nodes]
        return self._problem_of(model.graph, self._constraints.options_after(model.graph, replaced))


def _within(problem: Problem, deadline_s: float | None) -> Problem:
    """A copy for the search alone, since the bundle records the user's own deadline."""
    if deadline_s is None:
        return problem
    options = problem.options | {"deadline_s": deadline_s}
    return Problem(problem.graph, problem.devices, problem.costs, options, problem.progress, problem.topology)


def score_of(trial: Trial | None) -> Score:
    return trial.score if trial else Score()


def compatible(offers: Iterable[Offer]) -> Choice:
    """Each offer whose nodes no earlier one has taken."""
    taken: set[str] = set()
    chosen = []
    for offer in offers:
        if taken.isdisjoint(names := [node.name for node in offer.nodes]):
            taken.update(names)
            chosen.append(offer)
    return frozenset(chosen)
