"""A local search over the sets of rewrites, which prices each set with a fast strategy.

It starts from everything rewritten, since rewrites often pay only together, and takes groups out while the plan is no
worse for it: each rule's, each run of neighbours, then each one alone, starting with those that gain least. Then it
tries to put groups back. Where cuts have no price, it ends by adding the groups that save subgraphs. Pricing a set
infers and plans the whole model, so fewer sets are priced as the model grows.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import networkx as nx

from partita.basics.progress import Progress
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.clock import Clock
from partita.rewrites.choice.candidates import CandidateRewrite, Candidates, RewriteSet, compatible
from partita.rewrites.choice.rewrite_planner import RewritePlanner, RewrittenPlan, Score, score_of

# The sets to price are this number divided by the model's nodes. More can find a better set, in more time.
NODE_VISITS = 40_000
# The fewest leave room for the starting sets and for dropping whole rules. The most keep a small model quick.
FEWEST_SETS, MOST_SETS = 8, 150


class LocalSearch:
    def __init__(self, planner: RewritePlanner, candidates: Candidates, effort: float, progress: Progress) -> None:
        self._planner, self._candidates, self._progress = planner, candidates, progress
        self._effort = effort
        self._budget, self._clock = MOST_SETS, Clock(None)
        self._scores: dict[RewriteSet, Score] = {}
        self._required = [each for each in candidates.all if each.is_required]
        self._best: RewrittenPlan | None = None

    def search(
        self, plain: RewrittenPlan | None, everything: RewrittenPlan | None, size: int, deadline_s: float | None
    ) -> RewrittenPlan | None:
        """The best plan that it finds, from those with no rewrite and with all. `size` is the latter's node count."""
        candidates = self._candidates.all
        self._budget = max(FEWEST_SETS, min(MOST_SETS, int(self._effort * NODE_VISITS / max(size, 1))))
        self._best, self._clock = everything, Clock(deadline_s)
        self._scores = {plan.chosen: plan.score for plan in (plain, everything) if plan}
        # What the new nodes themselves save. Launches and moves come on top.
        gains = dict.fromkeys(candidates, 0.0)
        if plain and everything:
            for each in everything.chosen:
                gains[each] = plain.places.node_ms(each.nodes) - everything.places.node_ms(each.nodes)
        for device in dict.fromkeys(each.device for each in candidates):
            self._consider(each for each in candidates if each.device == device)
        if self._candidates.with_cuts:
            self._consider(each for each in candidates if each not in self._candidates.with_cuts)
        self._consider(each for each in candidates if gains[each] >= 0)
        groups: list[list[CandidateRewrite]] = []
        for level in self._groups():
            groups += sorted(level, key=lambda group: sum(gains[each] for each in group))
        self._descend(groups)
        if plain and not score_of(self._best).beats(plain.score):
            self._best = plain
            self._descend(groups)
        if everything and everything.has_unpriced_cuts:
            self._save_subgraphs(groups)
            if everything.is_worth_its_time(self._best):
                self._best = everything
        return self._best

    def _save_subgraphs(self, groups: list[list[CandidateRewrite]]) -> None:
        """Puts in each group that saves subgraphs, the smallest first. It takes none out, so nothing is undone."""
        for group in sorted(groups, key=len):
            chosen = compatible([*self._candidates.ordered(self._chosen()), *group])
            known, best = self._scores.get(chosen), score_of(self._best)
            if self._is_spent:
                return
            if chosen != self._chosen() and not (known and known.subgraphs >= best.subgraphs):
                plan = self._planner.plan(chosen, GreedyFirstSupport())
                self._scores[chosen] = score_of(plan)
                if plan and plan.is_worth_its_time(self._best):
                    self._best = plan

    def _descend(self, groups: list[list[CandidateRewrite]]) -> None:
        """Takes each group out or puts it in, until a round of them changes nothing."""
        start = None
        while start != (chosen := self._chosen()):
            start = chosen
            for group in groups:
                if self._is_spent:
                    return
                if not self._chosen().isdisjoint(group):
                    self._consider(self._candidates.ordered(self._chosen().difference(group)), may_tie=True)
                if not start.issuperset(group) and not self._chosen().issuperset(group):
                    self._consider([*group, *self._candidates.ordered(self._chosen())])

    def _chosen(self) -> RewriteSet:
        return self._best.chosen if self._best else frozenset()

    @property
    def _is_spent(self) -> bool:
        return len(self._scores) >= self._budget or (self._clock.is_out and self._best is not None)

    def _consider(self, candidates: Iterable[CandidateRewrite], may_tie: bool = False) -> None:
        """Prices the set, and keeps it if it is the best so far. With `may_tie`, a subset needs only to equal it."""
        chosen = compatible([*candidates, *self._required])
        known, best = self._scores.get(chosen), score_of(self._best)

        def is_better(score: Score) -> bool:
            return score.beats(best) or (may_tie and score == best and chosen < self._chosen())

        if self._is_spent or (known and not is_better(known)):
            return
        self._progress("choosing rewrites", len(self._scores) / self._budget)
        plan = self._planner.plan(chosen, GreedyFirstSupport())
        self._scores[chosen] = score_of(plan)
        if plan and is_better(plan.score):
            self._best = plan

    def _groups(self) -> Iterator[list[list[CandidateRewrite]]]:
        yield _grouped((each, (each.device, each.rules)) for each in self._candidates.all)
        yield self._neighbourhoods()
        yield [[each] for each in self._candidates.all]

    def _neighbourhoods(self) -> list[list[CandidateRewrite]]:
        """The groups of candidates for one device that share a tensor, directly or through others."""
        joined: Any = nx.utils.UnionFind()
        for each in self._candidates.all:
            joined.union(each, *((each.device, name) for node in each.nodes for name in (*node.inputs, *node.outputs)))
        return [group for group in _grouped((each, joined[each]) for each in self._candidates.all) if len(group) > 1]


def _grouped(keyed: Iterable[tuple[CandidateRewrite, Hashable]]) -> list[list[CandidateRewrite]]:
    groups: dict[Hashable, list[CandidateRewrite]] = {}
    for candidate, key in keyed:
        groups.setdefault(key, []).append(candidate)
    return list(groups.values())
