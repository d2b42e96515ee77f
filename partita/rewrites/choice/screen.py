"""Searches the sets of rewrites, pricing each with a fast strategy.

It starts from everything rewritten, since rewrites often pay only together, and takes groups out while the plan is no
worse for it: each rule's, each run of neighbours, then each one alone, with the most doubtful first. Then it tries to
put groups back. Each trial infers and plans the whole model, so their number falls as the model grows.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import networkx as nx

from partita.basics.progress import Progress
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.clock import Clock
from partita.rewrites.choice.offers import Offer
from partita.rewrites.choice.trials import Choice, Score, Trial, Trials, compatible, score_of

NODE_VISITS = 40_000
FEWEST_TRIALS = 8
MOST_TRIALS = 150


class Screen:
    def __init__(self, trials: Trials, offers: Sequence[Offer], effort: float, progress: Progress) -> None:
        self._trials, self._offers, self._progress = trials, offers, progress
        self._effort = effort
        self._budget, self._clock = MOST_TRIALS, Clock(None)
        self._scores: dict[Choice, Score] = {}
        self._required = [offer for offer in offers if offer.is_required]
        self._best: Trial | None = None

    def search(
        self, plain: Trial | None, everything: Trial | None, size: int, deadline_s: float | None
    ) -> Trial | None:
        """The best that it finds, from the trials with no rewrite and with all. `size` is the latter's node count."""
        self._budget = max(FEWEST_TRIALS, min(MOST_TRIALS, int(self._effort * NODE_VISITS / max(size, 1))))
        self._best, self._clock = everything, Clock(deadline_s)
        self._scores = {trial.choice: trial.score for trial in (plain, everything) if trial}
        # What the new nodes themselves save. Launches and moves come on top.
        gains = dict.fromkeys(self._offers, 0.0)
        if plain and everything:
            gains |= {offer: plain.node_ms(offer) - everything.node_ms(offer) for offer in everything.choice}
        for device in dict.fromkeys(offer.device for offer in self._offers):
            self._consider(offer for offer in self._offers if offer.device == device)
        self._consider(offer for offer in self._offers if gains[offer] >= 0)
        groups: list[list[Offer]] = []
        for level in self._groups():
            groups += sorted(level, key=lambda group: sum(gains[offer] for offer in group))
        self._descend(groups)
        if plain and not score_of(self._best).beats(plain.score):
            self._best = plain
            self._descend(groups)
        return self._best

    def _descend(self, groups: list[list[Offer]]) -> None:
        start = None
        while start != (chosen := self._chosen()):
            start = chosen
            for group in groups:
                if self._is_spent:
                    return
                if not self._chosen().isdisjoint(group):
                    self._consider(self._trials.ordered(self._chosen().difference(group)), may_tie=True)
                if not start.issuperset(group) and not self._chosen().issuperset(group):
                    self._consider([*group, *self._trials.ordered(self._chosen())])

    def _chosen(self) -> Choice:
        return self._best.choice if self._best else frozenset()

    @property
    def _is_spent(self) -> bool:
        return len(self._scores) >= self._budget or (self._clock.is_out and self._best is not None)

    def _consider(self, offers: Iterable[Offer], may_tie: bool = False) -> None:
        choice = compatible([*offers, *self._required])
        known, best = self._scores.get(choice), score_of(self._best)

        def is_better(score: Score) -> bool:
            return score.beats(best) or (may_tie and score == best and choice < self._chosen())

        if self._is_spent or (known and not is_better(known)):
            return
        self._progress("choosing rewrites", len(self._scores) / self._budget)
        trial = self._trials.run(choice, GreedyFirstSupport())
        self._scores[choice] = score_of(trial)
        if trial and is_better(trial.score):
            self._best = trial

    def _groups(self) -> Iterator[list[list[Offer]]]:
        yield _grouped((offer, (offer.device, offer.expansion.rules)) for offer in self._offers)
        yield self._neighbourhoods()
        yield [[offer] for offer in self._offers]

    def _neighbourhoods(self) -> list[list[Offer]]:
        """Offers for one device that share a tensor, directly or through others."""
        joined: Any = nx.utils.UnionFind()
        for offer in self._offers:
            joined.union(offer, *((offer.device, name) for n in offer.nodes for name in (*n.inputs, *n.outputs)))
        return [group for group in _grouped((offer, joined[offer]) for offer in self._offers) if len(group) > 1]


def _grouped(keyed: Iterable[tuple[Offer, Hashable]]) -> list[list[Offer]]:
    groups: dict[Hashable, list[Offer]] = {}
    for offer, key in keyed:
        groups.setdefault(key, []).append(offer)
    return list(groups.values())
