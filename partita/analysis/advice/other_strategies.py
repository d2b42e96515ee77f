"""What the other built-in strategies would make of a plan's problem."""

from collections.abc import Iterator

from partita.analysis.advice import replanner
from partita.analysis.relocation import Relocator
from partita.bundles.opened_plan import OpenedPlan
from partita.partitioners.registry import find_strategy
from partita.planning.layout import Layout, Subgraph

_WORK = 100_000
"""The most that another strategy may take, in the units of `work_to_plan`. Above it, an estimate stands in."""
_NOTICEABLY = 0.99


def better_strategies(opened: OpenedPlan, search: bool) -> Iterator[tuple[str, replanner.Outcome]]:
    """The strategies that beat the plan and each simpler one. Without `search`, only small graphs are searched."""
    problem, best = opened.problem, opened.ms
    own = problem.options["partitioner"]
    if own == replanner.COST_BASED:
        return
    layouts: list[Layout] = []
    for name in (replanner.GREEDY, replanner.BRANCH_PARALLEL, replanner.COST_BASED):
        if name == own:
            continue
        if name == replanner.GREEDY or search or replanner.work_to_plan(problem, name) <= _WORK:
            outcome = replanner.replanned(problem, find_strategy(name).create())
        else:
            outcome = (
                replanner.best_of(problem, _only_what_pays(opened), layouts) if name == replanner.COST_BASED else None
            )
        if outcome:
            layouts.append(outcome.layout)
            if outcome.ms < _NOTICEABLY * best:
                best = outcome.ms
                yield name, outcome


def _only_what_pays(opened: OpenedPlan) -> list[Layout]:
    """The fallback alone, and the plan with each subgraph that costs more than it saves given to the fallback."""
    problem = opened.problem
    fallback = problem.fallback
    relocator = Relocator(problem, opened.layout)
    moves = {
        node: fallback
        for instance, nodes in relocator.layout
        if not problem.instances[instance].is_fallback
        and all(fallback in problem.allowed[node] for node in nodes)
        and sum(relocator.time_changes(nodes, fallback).values()) < 0
        for node in nodes
    }
    layouts = relocator.layouts(moves) if moves else []
    if all(fallback in allowed for allowed in problem.allowed):
        layouts.append([Subgraph(fallback, range(len(problem.nodes)))])
    return layouts
