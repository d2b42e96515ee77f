"""Finds a graph's branches, from whole towers down to single chains, and offers layouts that run them side by side."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from partita.basics.errors import NoPlanError
from partita.partitioners.search.contraction import Contraction, cluster_of
from partita.partitioners.search.list_scheduler import ListScheduler
from partita.partitioners.search.ranking import Ranking
from partita.partitioners.search.timetable import joined, reordered
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.limits.repair import fit
from partita.planning.problem import Problem
from partita.planning.subgraph_groups import group

# At each level, a side branch with less than this share of the work stays with its fork or its join.
# More levels would try more ways to divide the graph, at one list schedule each.
_LEAST_SHARES = (0.0, *(4.0**-power for power in range(7, 0, -1)))
# Finer branches are laid out only if they promise this share of the time that coarser ones do.
_WORTHWHILE = 0.995
# A join with more inputs isn't tested for being a residual connection, which keeps the contraction near-linear.
_MOST_COMPARED = 8


def offer_branches(ranking: Ranking) -> None:
    """Offer a layout for each level of branches that promises a gain, coarsest first."""
    problem = ranking.problem
    promised = math.inf
    for branches in reversed(list(_levels(problem))):
        scheduler = ListScheduler(problem, branches)
        if scheduler.schedule() and scheduler.latency_ms < promised * _WORTHWHILE:
            promised = scheduler.latency_ms
            if not _offer(ranking, group(problem, scheduler.assignment), branches):
                with suppress(NoPlanError):
                    _offer(ranking, fit(problem, scheduler.assignment).layout, branches)


def _offer(ranking: Ranking, grouped: Layout, branches: Sequence[Sequence[int]]) -> bool:
    """Offer `grouped` as it is, and cut at its forks and joins. False if neither keeps the limits."""
    problem = ranking.problem
    is_valid = not ranking.offer(grouped).broken
    if not problem.objective.is_streamed and len(set(assignment_of(grouped))) > 1:
        branch_of = cluster_of(branches).__getitem__
        cut = [
            Subgraph(instance, list(part))
            for instance, nodes in grouped
            for _, part in groupby(sorted(nodes, key=branch_of), key=branch_of)
        ]
        is_valid |= not ranking.offer(joined(problem, reordered(problem, cut))).broken
    return is_valid


def _levels(problem: Problem) -> Iterator[list[list[int]]]:
    contraction = _Branching(problem)
    total, count = sum(contraction.ms), 0
    for share in _LEAST_SHARES:
        contraction.contract(share * total)
        if len(contraction.members) != count:
            count = len(contraction.members)
            yield contraction.clusters()


class _Branching(Contraction):
    """Merges what gives up the least parallel work: chains first, then ever longer side branches."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.topology)
        self.ms = [problem.instances[allowed[0]].node_ms[node] for node, allowed in enumerate(problem.allowed)]

    def loss(self, tail: int, head: int) -> float:
        return min(self._loss(tail, head, self.before, self.after), self._loss(head, tail, self.after, self.before))

    def _loss(self, side: int, main: int, behind: list[dict[int, int]], ahead: list[dict[int, int]]) -> float:
        """The parallel work lost by merging `side` into `main`. Infinite unless `main` is all that lies ahead of it."""
        if len(ahead[side]) > 1:
            return math.inf
        others = behind[main]
        # Edges that only skip over `side`, as a residual connection does, lead to no parallel work.
        if len(others) <= _MOST_COMPARED and all(each == side or each in behind[side] for each in others):
            return 0.0
        # The light end of a tower waits until the tower is whole.
        return math.inf if any(len(ahead[each]) == 1 for each in behind[side]) else self.ms[side]

    def absorb(self, kept: int, gone: int) -> None:
        self.ms[kept] += self.ms[gone]
