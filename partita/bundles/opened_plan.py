"""A bundle's plan in the planner's own terms, without its model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from partita.bundles.bundle import read_bundle_file, read_plan
from partita.bundles.plan_file import damaged, variant_named
from partita.bundles.problem_file import PROBLEM_FILE, load_problem, problem_file_of
from partita.planning.layout import Layout, Subgraph
from partita.planning.plan import Plan
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import Timing, simulate


@dataclass(frozen=True, slots=True)
class OpenedPlan:
    plan: Plan
    problem: Problem
    layout: Layout
    """By position, the same as `plan.subgraphs` and `timing.steps`."""
    timing: Timing

    @property
    def ms(self) -> float:
        return self.timing.of(self.problem.objective)


def open_plan(path: Path, field: str = "bundle", variant: str | None = None) -> OpenedPlan:
    """`path` is a bundle's folder, its zip or its plan.json. No piece is read. The default variant is the first."""
    return _opened(path, variant_named(read_plan(path, field), variant), field)


def open_variants(path: Path, field: str = "bundle", only: str | None = None) -> dict[str, OpenedPlan]:
    """Every variant, or `only` that one, by name as in `Plan.by_variant`."""
    plan = read_plan(path, field)
    chosen = plan if only is None else variant_named(plan, only)
    return {name: _opened(path, each, field) for name, each in chosen.by_variant().items()}


def _opened(path: Path, plan: Plan, field: str) -> OpenedPlan:
    return opened_from(read_bundle_file(path, problem_file_of(plan), field), plan, field)


def opened_from(record: bytes, plan: Plan, field: str) -> OpenedPlan:
    """`plan` is one variant, and `record` the bytes of its `problem.json`."""
    if plan.sha256.get(problem_file_of(plan)) != hashlib.sha256(record).hexdigest():
        raise damaged(field, f"its {PROBLEM_FILE} is not the one that the plan was made from")
    problem = load_problem(record, plan.state, plan.cache)
    planned = [(each.name, each.device.name, each.is_fallback) for each in problem.instances]
    if [(each.name, each.device, each.fallback) for each in plan.instances] != planned:
        raise damaged(field, f"the instances of its plan are not those of its {PROBLEM_FILE}")
    layout = _layout(plan, problem)
    if layout is None:
        raise damaged(field, f"the subgraphs of its plan don't fit its {PROBLEM_FILE}")
    return OpenedPlan(plan, problem, layout, simulate(problem, layout))


def _layout(plan: Plan, problem: Problem) -> Layout | None:
    """None unless the plan has each node once, where it may run, in an order that runs."""
    instances = {instance.name: index for index, instance in enumerate(problem.instances)}
    # A unit is named after its operator's node. Its other members, which units may share, are skipped, as copies are.
    shared = {member.name for node in problem.nodes for member in node.members if member.name != node.name}
    shared.update(node.name for node in problem.graph.weight_nodes)
    done = [False] * len(problem.nodes)
    layout = []
    for subgraph in plan.subgraphs:
        instance, nodes = instances.get(subgraph.device), []
        if instance is None:
            return None
        for name in subgraph.nodes:
            node = problem.node_index.get(name)
            is_due = (
                node is not None
                and not done[node]
                and instance in problem.allowed[node]
                and all(done[before] for before in problem.topology.predecessors[node])
            )
            if node is not None and is_due:
                done[node] = True
                nodes.append(node)
            elif name not in shared:
                return None
        layout.append(Subgraph(instance, nodes))
    return layout if all(done) and layout else None
