"""The strategy that puts idle instances to work on independent branches."""

from partita.basics.errors import NoPlanError
from partita.partitioners.greedy import GreedyFirstSupport
from partita.partitioners.search.branches import offer_branches
from partita.partitioners.search.ranking import Ranking
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import Layout
from partita.planning.limits.repair import fit
from partita.planning.placement import Placement
from partita.planning.problem import Problem


class BranchParallel(ModelPartitioner):
    """Spreads independent branches over the instances that support them, where that pays."""

    name = "branch-parallel"

    def place(self, problem: Problem) -> Placement:
        ranking = Ranking(problem)
        greedy = rank_branches(ranking)
        best = ranking.best
        # Greedy's own answer keeps its reasons for moving nodes, and its error where nothing fits.
        if best is None or best.layout is greedy:
            return GreedyFirstSupport().place(problem)
        return problem.placement_of(best.layout)


def rank_branches(ranking: Ranking) -> Layout | None:
    """Offer greedy-first-support's layout, which is returned, and then those with branches side by side."""
    problem = ranking.problem
    try:
        greedy = ranking.offer(fit(problem, [allowed[0] for allowed in problem.allowed]).layout, True).layout
    except NoPlanError:
        greedy = None
    if problem.nodes and len(problem.instances) > 1:
        offer_branches(ranking)
    return greedy
