"""Planning with rewrites. The plan without them always competes, so each must save time or subgraphs."""

from collections.abc import Iterator, Mapping, Sequence

from partita.basics.errors import InputError, NoPlanError
from partita.basics.progress import Progress
from partita.devices.cost_tables import CostLayers
from partita.devices.costs import DeviceCosts
from partita.devices.node_prices import price_graph
from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.clock import Clock
from partita.planning.contract import ModelPartitioner
from partita.planning.inputs.instances import instances_of
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.problem import Problem
from partita.planning.variants.variant import Planned
from partita.rewrites.choice.candidates import CandidateRewrite, Candidates, RewriteSet, Variants, compatible
from partita.rewrites.choice.local_search import LocalSearch
from partita.rewrites.choice.plan_entries import with_rewrites
from partita.rewrites.choice.rewrite_planner import RewritePlanner, RewrittenPlan, score_of
from partita.rewrites.choice.user_constraints import UserConstraints


class RewriteChooser:
    """Finds the candidate rewrites of a model's variants for some devices, and plans with the best set of them."""

    def __init__(
        self, variants: Variants, devices: DeviceList, tables: CostLayers, options: PlanOptions, progress: Progress
    ) -> None:
        self._variants, self._devices, self._tables = variants, devices, tables
        self._options, self._progress = options, progress
        self._costs = [price_graph(each.model.graph, devices, tables) for each in variants]
        constraints = [
            UserConstraints(each.model.graph, devices, instances_of(devices, costs, options), options)
            for each, costs in zip(variants, self._costs, strict=True)
        ]
        self._candidates = Candidates(variants, devices, constraints, options["approximate"], progress)
        self._planner = RewritePlanner(self._candidates, devices, constraints, self._problem)

    def models_to_ask_about(self) -> Iterator[OnnxModel]:
        """Rewritten models that have, among them, the new nodes of every candidate."""
        return (each.model for _, variants in self._candidates.batches() for each in variants)

    def planned(self, partitioner: ModelPartitioner) -> Planned:
        candidates = self._candidates
        rewritten = candidates.drop_refused()
        self._progress("planning", None)
        best = self._best(partitioner, rewritten)
        if best is None:
            raise _no_plan(self._planner.failure(compatible(candidates.all), partitioner), candidates.reasons)
        reasons = dict(candidates.reasons)
        for each in reversed(candidates.all):
            reasons |= {node.name: candidates.reason(each, "the plan would be no better") for node in each.nodes}
        graphs = [each.model.graph for each in self._variants]
        joint = best.joint.planned(partitioner.name, best.solution, list(map(self._unrewritten, graphs, self._costs)))
        planned = []
        for variant, costs, own in zip(self._variants, self._costs, joint.variants, strict=True):
            made = [each.forms[variant.name] for each in best.chosen if variant.name in each.forms]
            has_tables = any(each.priced_by.keys() - {"roofline"} for each in costs)
            planned.append(with_rewrites(own, variant.model.graph, made, reasons, has_tables))
        return Planned(tuple(planned))

    def _best(self, partitioner: ModelPartitioner, rewritten: Variants | None) -> RewrittenPlan | None:
        """Runs the user's strategy at most four times, unless that is the fast one itself."""
        plan, candidates, deadline = self._planner.plan, self._candidates.all, Clock(self._options["deadline_s"])
        plain = plan(frozenset(), partitioner, deadline_s=deadline.share(4 if candidates else 1))
        if not candidates:
            return plain
        is_fast = partitioner.name == GreedyFirstSupport.name
        everything = compatible(candidates)
        full = plan(everything, GreedyFirstSupport(), rewritten)
        start = plain if is_fast else plan(frozenset(), GreedyFirstSupport())
        search = LocalSearch(self._planner, self._candidates, self._options["effort"], self._progress)
        found = search.search(start, full, _size(full, candidates), deadline.share(1 if is_fast else 4))
        if is_fast:
            return found
        # A search uses rewrites that greedy can't, such as those that let a second device share the work.
        finalists: dict[RewriteSet, Variants | None] = {found.chosen: found.variants} if found and found.chosen else {}
        finalists[everything] = full.variants if full else rewritten
        best = plain
        for done, (chosen, variants) in enumerate(finalists.items()):
            other = plan(chosen, partitioner, variants, deadline.share(len(finalists) - done + 1))
            best = other if _is_better(other, best) else best
        if best and (unused := {each for each in best.chosen if _is_unused(best, each)}):
            leaner = (
                plain if unused == best.chosen else plan(best.chosen - unused, partitioner, None, deadline.share(1))
            )
            best = best if _is_better(best, leaner) else leaner
        return best

    def _problem(self, graph: Graph, options: PlanOptions) -> Problem:
        return Problem(graph, self._devices, price_graph(graph, self._devices, self._tables), options, self._progress)

    def _unrewritten(self, graph: Graph, costs: Sequence[DeviceCosts]) -> Problem | None:
        """The problem without rewrites, or None if the model has a plan only with them."""
        try:
            return Problem(graph, self._devices, costs, self._options)
        except NoPlanError:
            return None


def _is_better(plan: RewrittenPlan | None, other: RewrittenPlan | None) -> bool:
    return plan is not None and (plan.score.beats(score_of(other)) or plan.is_worth_its_time(other))


def _size(full: RewrittenPlan | None, candidates: Sequence[CandidateRewrite]) -> int:
    """The nodes of all the variants with everything rewritten, or the new ones alone if that has no plan."""
    if full:
        return sum(len(part.nodes) for part in full.joint.parts)
    return sum(len(form.expansion.nodes) for each in candidates for form in each.forms.values())


def _is_unused(plan: RewrittenPlan, candidate: CandidateRewrite) -> bool:
    """Whether none of the candidate's new nodes went to the device that they were made for."""
    instances = plan.joint.problem.instances
    devices = {instances[instance].device_index for instance, _ in plan.places.of(candidate.nodes)}
    return bool(devices) and candidate.device not in devices and not candidate.is_required


def _no_plan(error: NoPlanError | InputError, reasons: Mapping[str, str]) -> Exception:
    if not isinstance(error, NoPlanError) or error.node is None or error.node not in reasons:
        return error
    return NoPlanError(error.code, f"{error.message} It can't be rewritten for {reasons[error.node]}.", error.field)
