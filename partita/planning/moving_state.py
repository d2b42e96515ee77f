"""Decides which state moves through the host, for a strategy that chooses by cost.

Kept state ties its readers and its writer to one instance, which can cost more than moving it. So where that tie may
have cost time, the strategy searches again with those states moving and their nodes free. A state whose nodes still
share an instance is then kept after all. That makes at most three searches.
"""

from collections.abc import Callable, Set

from partita.basics.errors import NoPlanError
from partita.planning.clock import Clock
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import assignment_of
from partita.planning.planner import Solution, solve
from partita.planning.problem import Problem

# A tie that can save less than this share of the plan's time is left alone. A lower one would cost most decoders a
# second search, for the Shape node that reads their cache.
_NOTABLE_SHARE = 0.01
# What moving a state must save, since a move takes time even where no link is priced. More would keep more state.
_LEAST_SAVING_MS = 0.001


def solve_moving_state(
    with_moving: Callable[[frozenset[str]], Problem],
    partitioner: ModelPartitioner,
    deadline_s: float | None,
) -> tuple[frozenset[str], Solution]:
    """Return the inputs of the states that move, and a solution of the problem that `with_moving` makes for them."""
    problem = with_moving(frozenset())
    tied = problem.tied_state if partitioner.moves_state else frozenset()
    if not tied:
        return frozenset(), solve(problem.within(deadline_s), partitioner, with_remedies=False)
    clock, solutions, errors = Clock(deadline_s), dict[frozenset[str], Solution](), list[NoPlanError]()

    def search(moving: frozenset[str], searches_left: int) -> Solution | None:
        own = with_moving(moving)
        if len(solutions) > 1:
            own = own.starting_from(each.fitted.layout for each in solutions.values())
        try:
            solutions[moving] = solve(own.within(clock.share(searches_left)), partitioner, with_remedies=False)
        except NoPlanError as error:
            errors.append(error)
        return solutions.get(moving)

    kept = search(frozenset(), 2 if problem.restricting_state else 1)
    moving = _costly(problem, tied, kept) if kept else tied
    if moving and (free := search(moving, 1)) and (apart := _apart(problem, moving, free)) not in (moving, frozenset()):
        search(apart, 1)
    if not solutions:
        raise errors[0]
    best = min(solutions, key=lambda each: solutions[each].timing.of(problem.objective) + len(each) * _LEAST_SAVING_MS)
    return best, solutions[best]


def _costly(problem: Problem, tied: Set[str], kept: Solution) -> frozenset[str]:
    """The states that kept a node off an instance, or whose nodes could be faster elsewhere or side by side."""
    assignment, savings = assignment_of(kept.layout), {}
    for pair, nodes in problem.state.items():
        if pair.input in tied:
            spent = sum(problem.instances[assignment[node]].node_ms[node] for node in set(nodes))
            savings[pair.input] = spent - max(problem.least_ms[node] for node in nodes)
    is_notable = sum(savings.values()) > _NOTABLE_SHARE * kept.timing.of(problem.objective)
    return problem.restricting_state | {name for name, ms in savings.items() if is_notable and ms > 0}


def _apart(problem: Problem, moving: Set[str], solution: Solution) -> frozenset[str]:
    """Those of the moving states whose nodes are on more than one instance."""
    assignment = assignment_of(solution.layout)
    homes = {pair.input: {assignment[node] for node in nodes} for pair, nodes in problem.state.items()}
    return frozenset(name for name in moving if len(homes[name]) > 1)
