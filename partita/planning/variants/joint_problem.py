"""Plans all variants at once: a strategy places their joint graph, and each gets its part of that placement."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from partita.basics.errors import NoPlanError, quoted
from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph
from partita.modelgraph.model import Model
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import Subgraph
from partita.planning.limits.misfit import explain_misfit
from partita.planning.limits.repair import Fitted
from partita.planning.moving_state import solve_moving_state
from partita.planning.plan import Plan, PlannedVariant
from partita.planning.planner import Solution, plan_of
from partita.planning.problem import Problem
from partita.planning.simulation.in_flight import planned_in_flight
from partita.planning.simulation.memory import loaded_weight_bytes, weight_bytes
from partita.planning.simulation.simulator import completed, simulate
from partita.planning.variants.joint_graph import joint_costs, joint_graph, with_common_support
from partita.planning.variants.variant import Planned, PlannedModel, Variant
from partita.planning.variants.variant_checks import check_state_stays


def plan_variants(
    variants: Sequence[Variant[Model]],
    devices: DeviceList,
    problem_of: Callable[[Graph], Problem],
    partitioner: ModelPartitioner,
) -> Planned:
    joint = JointProblem(variants, [problem_of(graph) for graph in with_common_support(variants, devices)])
    try:
        joint, solution = joint.solved(partitioner, joint.problem.options["deadline_s"])
    except NoPlanError as error:
        raise explain_misfit(joint.problem, partitioner.name, error) from None
    return joint.planned(partitioner.name, solution, joint.parts)


class JointProblem:
    """The problem that stands for all the variants. With one variant, that is its own problem."""

    def __init__(self, variants: Sequence[Variant[Model]], parts: Sequence[Problem]) -> None:
        """`parts` has each variant's problem, on its graph from `with_common_support`."""
        self.variants, self.parts = variants, parts
        self.problem, self._positions = _joined(parts) if len(parts) > 1 else (parts[0], [])

    def solved(self, partitioner: ModelPartitioner, deadline_s: float | None) -> tuple["JointProblem", Solution]:
        """A solution with its problem, which differs from this one where state is faster to move than to keep."""

        @cache
        def with_moving(moving: frozenset[str]) -> JointProblem:
            return JointProblem(self.variants, [part.with_moving(moving) for part in self.parts]) if moving else self

        moving, solution = solve_moving_state(lambda moving: with_moving(moving).problem, partitioner, deadline_s)
        return with_moving(moving), solution

    def split(self, solution: Solution) -> list[Solution]:
        """Each variant's part of a solution of `problem`."""
        if len(self.parts) == 1:
            return [solution]
        return [_part_of(solution, part, own) for part, own in zip(self.parts, self._positions, strict=True)]

    def planned(self, partitioner_name: str, solution: Solution, unrewritten: Sequence[Problem | None]) -> Planned:
        """Each variant's plan, from a solution of `problem`. `unrewritten` is by variant too."""
        in_flight = planned_in_flight(self.problem, solution.layout, solution.timing)
        planned = [
            PlannedModel(variant.model, part, own, plan_of(part, partitioner_name, own, before, in_flight), before)
            for variant, part, own, before in zip(
                self.variants, self.parts, self.split(solution), unrewritten, strict=True
            )
        ]
        if self.variants[0].name:
            planned = list(self._with_labels(planned, solution))
        check_state_stays([each.plan for each in planned])
        return Planned(tuple(planned))

    def _with_labels(self, planned: Sequence[PlannedModel], solution: Solution) -> Iterator[PlannedModel]:
        weights = weight_bytes(self.problem, solution.layout)
        loaded = loaded_weight_bytes(self.problem, solution.layout)
        for number, (variant, each) in enumerate(zip(self.variants, planned, strict=True)):
            own_loaded = loaded_weight_bytes(each.problem, each.solution.layout)
            others = [size - own_size for size, own_size in zip(loaded, own_loaded, strict=True)]
            yield replace(each, plan=_labelled(each.plan, number, variant, weights, others))


def _joined(parts: Sequence[Problem]) -> tuple[Problem, list[list[int]]]:
    """The joint problem, and for each part its nodes' positions there."""
    first, (graph, positions) = parts[0], joint_graph(parts)
    joint = Problem(
        graph, first.devices, joint_costs(parts, graph, positions), first.options, first.progress, moving=first.moving
    )
    # What may run a node can differ with the sizes: whether it only computes on shapes, for one.
    for part, own in zip(parts, positions, strict=True):
        for node, allowed, position in zip(part.nodes, part.allowed, own, strict=True):
            if joint.allowed[position] != allowed:
                joint.allowed[position] = tuple(each for each in joint.allowed[position] if each in allowed)
            if not joint.allowed[position]:
                message = f"No one device may run node {quoted(node.name)} in all the variants. Pin it to one."
                raise NoPlanError("no-plan-exists", message, "variant", node.name)
    return joint, positions


def _part_of(solution: Solution, part: Problem, positions: Sequence[int]) -> Solution:
    """The joint subgraphs, without the nodes that only other variants have."""
    own = {position: node for node, position in enumerate(positions)}
    subgraphs = (Subgraph(at, [own[node] for node in nodes if node in own]) for at, nodes in solution.layout)
    moves = {own[node]: move for node, move in solution.fitted.moves.items() if node in own}
    fitted = Fitted([subgraph for subgraph in subgraphs if subgraph.nodes], moves)
    layout = completed(part, fitted.layout)
    # The strategy's bound is on the sum, and says nothing of one variant.
    return replace(solution, fitted=fitted, layout=layout, timing=simulate(part, layout), proved_bound_ms=0.0)


def _labelled(plan: Plan, number: int, variant: Variant[Model], weights: Sequence[int], others: Sequence[int]) -> Plan:
    """The plan with the variant's name, file names of its own, and each instance's `weights` for all the variants.

    `others` is the memory that the other variants' weights add to each instance, since all are loaded at once.
    """
    prefix = f"variant_{number}_" if number else ""
    subgraphs = [each.model_copy(update={"file": f"{prefix}{each.file}"}) for each in plan.subgraphs]
    instances = [
        each.model_copy(update={"weight_bytes": size, "peak_bytes": each.peak_bytes + added})
        for each, size, added in zip(plan.instances, weights, others, strict=True)
    ]
    label = PlannedVariant(
        name=variant.name, dims=dict(variant.dims), file_prefix=prefix, subgraphs=[], predicted=plan.predicted
    )
    return plan.model_copy(update={"subgraphs": subgraphs, "instances": instances, "variants": [label]})
