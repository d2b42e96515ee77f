"""Finds, by trials on the emulation, the nodes that a wrong plan must keep off its devices."""

import math
from collections.abc import Sequence
from functools import cached_property

from partita.accuracy.meter import Case, Meter
from partita.accuracy.narrowed_plan import Names, NarrowedPlan
from partita.accuracy.pricing import Pricer
from partita.accuracy.scores import Scores, lowest, worst_of
from partita.accuracy.search import SuspectSearch
from partita.accuracy.suspects import HEADROOM, PLAIN_NOISE, Surveyed, Suspect, by_own_error, out_of_range
from partita.basics.progress import Progress
from partita.devices.findings import Finding
from partita.planning.clock import Clock

MARGIN_DB = 3.0
"""What a plan must have to spare once nodes are kept off. More is safer on other inputs, and keeps more nodes off."""
# How much of that margin a case may lack without a search of its own. More spares searches among similar cases.
_SLACK_DB = 1.0
# By how much a suspect must pass when it alone narrows, to be cleared. It can still leave later, as plain rounding.
_HARMLESS_DB = 3.0
# How many suspects that are out of range get such a trial. More would spare later trials only where there are masks.
_MOST_TRIED_ALONE = 8
# The arithmetic that one search may spend on trials, and the bounds on their number. More give a cheaper set.
_TRIAL_FLOPS = 1e12
_FEWEST_TRIALS, _MOST_TRIALS = 32, 256
# The arithmetic that takes as long as it does to start a node.
_FLOPS_PER_NODE = 5e6


class EmulatedPlan:
    """The variants of one plan, on the emulation."""

    def __init__(self, meter: Meter, plans: Sequence[NarrowedPlan], progress: Progress) -> None:
        self._meter, self._plans, self._progress = meter, plans, progress

    def scores(self, kept_off: Names = frozenset(), headroom: float = 1) -> Scores:
        """Each output's worst score over all cases."""
        return worst_of(self._by_case(kept_off, headroom).values())

    def worst_failure(
        self, limit_db: float, kept_off: Names = frozenset(), headroom: float = 1, but: Sequence[Case] = ()
    ) -> Case | None:
        """The case with the lowest score, if that is below the limit."""
        scores = {case: lowest(each) for case, each in self._by_case(kept_off, headroom).items() if case not in but}
        return min((case for case in scores if scores[case] < limit_db), key=scores.__getitem__, default=None)

    def nodes_to_keep_off(self, min_sqnr_db: float, clock: Clock) -> dict[str, Finding]:
        """The cheapest set that is found. It is empty if the plan is wrong even without all the nodes that can leave.

        Trials run only the hardest case. If another fails with the set that was found, it joins the trials, and the
        search adds to the set. When trials or time run out, the set is larger than need be, and still right.
        """
        demands = [(min_sqnr_db + MARGIN_DB, HEADROOM), (min_sqnr_db, HEADROOM), (min_sqnr_db, 1.0)]
        met = ((db, headroom) for db, headroom in demands if lowest(self.scores(self._movable, headroom)) >= db)
        if (demand := next(met, None)) is None:
            return {}
        target_db, headroom = demand
        pricer, hardest = Pricer(self._plans), list[Case]()
        found: dict[str, Finding] = {}
        worst = self.worst_failure(min_sqnr_db)
        while worst:
            hardest.insert(0, worst)
            trials = _Trials(self, hardest, target_db, headroom, clock, self._progress)
            search = SuspectSearch(pricer, trials.passes, frozenset(found))
            found = search.cheapest(*self._suspects(worst, target_db, headroom)) | found
            closed = pricer.with_gaps_closed(found)
            # Fewer narrowed nodes are seldom worse, but rounding errors can cancel.
            if all(lowest(self.score_of(case, frozenset(closed), headroom)) >= min_sqnr_db for case in hardest):
                found = closed
            worst = self.worst_failure(max(min_sqnr_db, target_db - _SLACK_DB), frozenset(found), headroom, hardest)
        return found

    def score_of(self, case: Case, kept_off: Names, headroom: float) -> Scores:
        plan = self._plans[case.variant]
        return self._meter.scores(case, plan.model, plan.narrowed(kept_off), headroom)

    def flops_of(self, case: Case) -> float:
        nodes = self._plans[case.variant].problem.nodes
        return len(self._meter.steps(case)) * sum(node.flops + _FLOPS_PER_NODE for node in nodes)

    def _by_case(self, kept_off: Names, headroom: float) -> dict[Case, Scores]:
        cases, scores = self._meter.cases, {}
        narrowed = [plan.narrowed(kept_off) for plan in self._plans]
        for done, case in enumerate(cases):
            self._progress("measuring accuracy", done / len(cases))
            scores[case] = self._meter.scores(case, self._plans[case.variant].model, narrowed[case.variant], headroom)
        return scores

    def _suspects(self, case: Case, target_db: float, headroom: float) -> tuple[list[Suspect], list[Suspect]]:
        """Those that are out of range, and all the others.

        A mask has the largest values and errors of all, and does no harm. Narrowing only its nodes shows that.
        """
        surveyed = [
            Surveyed(plan, self._meter.survey(variant, plan.model, plan.narrowed()))
            for variant, plan in enumerate(self._plans)
        ]
        large = sorted(out_of_range(surveyed), key=lambda each: each.suspicion, reverse=True)
        harmless_db = min(target_db + _HARMLESS_DB, -10 * math.log10(PLAIN_NOISE))
        harmless = [
            each
            for each in large[:_MOST_TRIED_ALONE]
            if lowest(self.score_of(case, self._movable.difference(each.findings), headroom)) >= harmless_db
        ]
        cleared = frozenset(name for each in harmless for name in each.findings)
        return [each for each in large if each not in harmless], by_own_error(surveyed, cleared)

    @cached_property
    def _movable(self) -> Names:
        return frozenset().union(*(plan.movable_names() for plan in self._plans))


class _Trials:
    """The test of one search. It counts its trials, so that the result doesn't depend on what was measured before."""

    def __init__(
        self,
        plan: EmulatedPlan,
        cases: Sequence[Case],
        target_db: float,
        headroom: float,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._plan, self._cases, self._target_db, self._headroom = plan, cases, target_db, headroom
        self._clock, self._progress = clock, progress
        affordable = _TRIAL_FLOPS / sum(map(plan.flops_of, cases))
        self._most = max(_FEWEST_TRIALS, min(_MOST_TRIALS, math.floor(affordable)))
        self._verdicts: dict[Names, bool] = {}

    def passes(self, kept_off: Names) -> bool:
        # Without the first trials all the nodes would leave, so no deadline stops those.
        most = _FEWEST_TRIALS if self._clock.is_out else self._most
        if kept_off not in self._verdicts and len(self._verdicts) < most:
            self._progress("searching for nodes to keep off", len(self._verdicts) / self._most)
            scores = (self._plan.score_of(case, kept_off, self._headroom) for case in self._cases)
            self._verdicts[kept_off] = all(lowest(each) >= self._target_db for each in scores)
        return self._verdicts.get(kept_off, False)
