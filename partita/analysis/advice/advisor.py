"""What would make a plan better, found by planning again with each change."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from partita.analysis.advice import proposals
from partita.analysis.advice.other_strategies import better_strategies
from partita.analysis.advice.parts import parts
from partita.analysis.advice.replanner import COST_BASED, Outcome, Replanner, fallback_nodes, narrowed_nodes
from partita.analysis.advice.support_gaps import Gap, SupportGaps
from partita.analysis.offloading import how_to_get_times
from partita.analysis.phrases import UNCHECKED, some
from partita.analysis.results import Advice, Suggestion
from partita.basics.errors import PartitaError, printable, quoted
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted, duration
from partita.bundles.opened_plan import OpenedPlan
from partita.devices.spec import PRESET_NAMES
from partita.planning.held_back import held_nodes, most_held_back
from partita.planning.layout import Layout
from partita.planning.warnings import slower_than_fallback

MAX_REPLANS = 20
# Budgets for the three stages, in the units of `work_to_plan`. More tries more changes, or prices more of them in full,
# and makes the user wait longer.
_SCREENING_WORK = 300_000
_SHORT_SEARCH_WORK = 600_000
_REPLANNING_WORK = 150_000
_MOST_SHORT_SEARCHES = 6
_FEWEST_TRIALS, _MOST_TRIALS = 4, 200
_MOST_DEVICES = 8
# Single operators get this share of the trials, since they are the easiest advice to follow. Sets get the rest.
_SHARE_FOR_SINGLES = 0.7
# A set is worth naming if this share of its time, or half of its subgraphs, comes only from having all of it.
_TOGETHER = 0.1
# Differences below 1% are within what a search varies by.
_NOTICEABLY = 1.01
_LEAST_GAIN = 0.01
# These pay by spreading the nodes anew, which the screen doesn't try.
_RESHAPING = ("limit", "hardware", "constraint")
_NEED_THE_MODEL = ("static-shapes", "rewrite", "part")
_ROUNDING = 1e-9
_BASES = ("replanned", "screened", "estimate")


class _TriedChange(NamedTuple):
    proposal: proposals.Proposal
    suggestion: Suggestion
    layout: Layout


def advise(opened: OpenedPlan, progress: Progress = no_progress, replan: int | None = None) -> Advice:
    """Try each change, and list those that help, the best first.

    Every change is screened by a cheap estimate. Those that it may have misjudged get a short search, and the best are
    planned in full. Work is counted and never timed, so a plan always gets the same advice.

    `replan` is how many of the best screened changes get a full search. The default is what a few seconds allow.
    """
    advisor = _Advisor(opened, progress)
    problem = opened.problem
    changes = chain(
        proposals.raised_limits(problem),
        proposals.more_hardware(problem, opened.layout),
        proposals.dropped_constraints(problem),
        proposals.keeping_state(problem),
        proposals.fixed_shapes(problem),
        proposals.rewriting(problem),
        parts(opened),
    )
    others = list(changes)
    trials = advisor.support_trials(len(others))
    trials += filter(None, map(advisor.tried, others))
    suggestions = advisor.confirmed(advisor.rechecked(trials), replan)
    for name, outcome in better_strategies(opened, search=bool(replan)):
        suggestions.append(advisor.suggestion(proposals.other_strategy(problem, name), outcome))
    suggestions += filter(_helps, _rescaling(opened))
    suggestions.sort(key=_rank)
    return Advice(
        plan_id=opened.plan.id,
        objective=problem.objective,
        ms=opened.ms,
        subgraphs=len(opened.layout),
        fallback_alone_ms=opened.plan.predicted.fallback_alone_ms,
        fallback_nodes=fallback_nodes(problem, opened.layout),
        assumed_times=opened.plan.has_assumed_times,
        warnings=list(_warnings(opened, suggestions)),
        suggestions=suggestions,
        notes=[*advisor.notes, *_notes(opened, suggestions)],
    )


def _rescaling(opened: OpenedPlan) -> Iterator[Suggestion]:
    """Suggests --rewrite for what it would rescale. That takes the model, so the figures are the plan's own."""
    accuracy = opened.plan.accuracy
    if accuracy and (after := accuracy.with_rewrite):
        gain = opened.ms - after.ms
        yield Suggestion(
            kind="rewrite",
            title="Rescale the values that accuracy keeps off a device",
            how="Add --rewrite.",
            flags=["--rewrite"],
            set_options={"rewrite": True},
            basis="estimate",
            accuracy_unchecked=True,
            after_ms=after.ms,
            gain_ms=gain,
            saves_time=_saves_time(gain, opened),
            subgraphs=after.subgraphs,
            subgraphs_saved=len(opened.layout) - after.subgraphs,
            fallback_nodes=after.fallback_nodes,
        )


def _saves_time(gain_ms: float, opened: OpenedPlan) -> bool:
    return gain_ms > 0 and gain_ms >= _LEAST_GAIN * opened.ms


def _helps(suggestion: Suggestion) -> bool:
    return suggestion.saves_time or (suggestion.gain_ms >= 0 and suggestion.subgraphs_saved > 0)


def _rank(each: Suggestion) -> tuple[bool, int, float, int]:
    """The sort key: surer gains first, and then larger ones. A floor is as sure as a plan that was made in full."""
    uncertainty = 0 if each.is_floor else _BASES.index(each.basis)
    return not each.saves_time, uncertainty, -each.gain_ms * each.saves_time, -each.subgraphs_saved


class _Advisor:
    def __init__(self, opened: OpenedPlan, progress: Progress) -> None:
        self._opened = opened
        self._progress = progress
        self._replanner = Replanner(opened)
        self._checked = narrowed_nodes(opened.problem, opened.layout)
        self.notes: list[str] = []
        if self._replanner.partitioner is None:
            name = quoted(opened.problem.options["partitioner"])
            self.notes.append(f"The partitioner {name} was not run: advice loads only installed ones.")

    def suggestion(self, proposal: proposals.Proposal, outcome: Outcome) -> Suggestion:
        opened = self._opened
        # Nodes that a part leaves out are no gain, and no loss: they run as they do in this plan.
        ms = min(outcome.ms + proposal.left_out_ms, max(outcome.ms, opened.ms))
        gain = opened.ms - ms
        is_guess = proposal.kind in _NEED_THE_MODEL or opened.problem.options["rewrite"] or opened.plan.variants
        saves_time = _saves_time(gain, opened)
        is_searched = self._replanner.is_search or proposal.set_options.get("partitioner") == COST_BASED
        is_unchecked = opened.plan.accuracy is not None and outcome.narrowed not in (self._checked, frozenset())
        return Suggestion(
            kind=proposal.kind,
            title=proposal.title,
            how=proposal.how,
            change=proposal.change,
            flags=proposal.flags,
            add_options=proposal.add_options,
            set_options=proposal.set_options,
            is_floor=saves_time and is_searched and outcome.basis == "screened" and not (is_guess or is_unchecked),
            accuracy_unchecked=is_unchecked,
            saves_time=saves_time,
            basis="estimate" if is_guess else outcome.basis,
            after_ms=ms,
            gain_ms=gain if abs(gain) > _ROUNDING * opened.ms else 0.0,
            subgraphs=len(outcome.layout),
            subgraphs_saved=len(opened.layout) - len(outcome.layout),
            fallback_nodes=outcome.fallback_nodes,
        )

    def tried(self, proposal: proposals.Proposal) -> _TriedChange | None:
        try:
            outcome = self._replanner.screened(proposal.problem())
        except PartitaError:
            return None
        return _TriedChange(proposal, self.suggestion(proposal, outcome), outcome.layout) if outcome else None

    def _closed(self, device_gaps: SupportGaps, gaps: frozenset[Gap]) -> _TriedChange | None:
        return self.tried(
            proposals.device_proposal(
                self._opened.problem, "support", device_gaps.title(gaps), device_gaps.change(gaps)
            )
        )

    def support_trials(self, others: int) -> list[_TriedChange]:
        """Screen the gaps in each accelerator's support. `others` is how many more changes share the budget."""
        accelerators = range(len(self._opened.problem.devices.devices) - 1)
        devices = [SupportGaps(self._opened, index) for index in accelerators[:_MOST_DEVICES]]
        singles = _in_turns([[(device_gaps, gaps) for gaps in device_gaps.singles()] for device_gaps in devices])
        sets = _in_turns([[(device_gaps, gaps) for gaps in device_gaps.sets()] for device_gaps in devices])
        self._replanner.choose_screen(len(singles) + len(sets) + max(1, others), _SCREENING_WORK)
        most = min(_MOST_TRIALS, max(_FEWEST_TRIALS, int(_SCREENING_WORK / self._replanner.screen_work)))
        queue = singles[: max(round(most * _SHARE_FOR_SINGLES), most - len(sets))]
        queue += sorted(sets[: most - len(queue)], key=lambda each: len(each[1]))
        kept: list[tuple[SupportGaps, frozenset[Gap], _TriedChange]] = []
        for done, (device_gaps, gaps) in enumerate(queue):
            self._progress("advising", done / len(queue))
            subsets = [(less, trial.suggestion) for owner, less, trial in kept if owner is device_gaps and less < gaps]
            if (trial := self._closed(device_gaps, gaps)) and (
                len(gaps) == 1 or _pays_together(trial.suggestion, subsets)
            ):
                kept.append((device_gaps, gaps, trial))
        if useless := [gap.op for _, gaps, each in kept for gap in gaps if gap.op and not _helps(each.suggestion)]:
            self.notes.append(
                printable(
                    f"Alone, these save no subgraph and under 1% of the time: {some(list(dict.fromkeys(useless)), 12)}."
                )
            )
        if skipped := len(singles) + len(sets) - len(queue):
            self.notes.append(f"To bound the work, {counted(skipped, 'less promising change')} went untried.")
        if devices and len(gaps := devices[0].everything()) > 1 and (trial := self._closed(devices[0], gaps)):
            whole, name = trial.suggestion, printable(devices[0].device.name)
            time = "" if self._opened.plan.has_assumed_times else f"{duration(whole.after_ms)} in "
            basis = whole.basis + ", and not checked for accuracy" * whole.accuracy_unchecked
            figures = f"{time}{counted(whole.subgraphs, 'subgraph')} ({basis})"
            self.notes.append(f"If {name} supported all {len(gaps)} things that it lacks: {figures}.")
        return [trial for _, _, trial in kept]

    def rechecked(self, trials: list[_TriedChange]) -> list[_TriedChange]:
        """The changes that help, once the strategy has planned those that the screen may have misjudged most."""
        replanner = self._replanner
        left = (
            min(_MOST_SHORT_SEARCHES, int(_SHORT_SEARCH_WORK / replanner.short_search_work))
            if replanner.partitioner
            else 0
        )
        found = []
        for trial in sorted(trials, key=lambda each: (each.proposal.kind not in _RESHAPING, -each.suggestion.gain_ms)):
            proposal, suggestion, layout = trial
            if suggestion.basis == "screened" and (proposal.kind in _RESHAPING or suggestion.saves_time):
                if left:
                    left -= 1
                    self._progress("searching again", None)
                    if not (outcome := replanner.short_search(proposal.problem(), layout)):
                        continue
                    trial = _TriedChange(proposal, self.suggestion(proposal, outcome), outcome.layout)
                elif proposal.kind in _RESHAPING and not _helps(suggestion):
                    self.notes.append(
                        f"{proposal.title}: to bound the work, that got only a quick trial. A sweep tells more."
                    )
            found.append(trial)
        return [trial for trial in found if _helps(trial.suggestion)]

    def confirmed(self, trials: list[_TriedChange], replan: int | None) -> list[Suggestion]:
        """The suggestions that still help, once the best screened ones have been planned in full."""
        left = min(MAX_REPLANS, int(_REPLANNING_WORK / self._replanner.full_work)) if replan is None else replan
        suggestions = []
        for proposal, suggestion, _ in sorted(trials, key=lambda trial: -trial.suggestion.gain_ms):
            if left and suggestion.basis == "screened" and self._replanner.partitioner:
                left -= 1
                self._progress("planning again", None)
                if not (outcome := self._replanner.in_full(proposal.problem())):
                    continue
                suggestion = self.suggestion(proposal, outcome)
            suggestions.append(suggestion)
        return list(filter(_helps, suggestions))


def _in_turns(lists: list[list[tuple[SupportGaps, frozenset[Gap]]]]) -> list[tuple[SupportGaps, frozenset[Gap]]]:
    return [item for turn in zip_longest(*lists) for item in turn if item]


def _pays_together(whole: Suggestion, parts: list[tuple[frozenset[Gap], Suggestion]]) -> bool:
    """Whether a set beats both its operators' own gains added up, and each smaller set in it."""
    singles = [part for gaps, part in parts if len(gaps) == 1]
    ms = max([sum(max(0.0, part.gain_ms) for part in singles), *(part.gain_ms for _, part in parts)])
    saved = max([sum(max(0, part.subgraphs_saved) for part in singles), *(part.subgraphs_saved for _, part in parts)])
    return _helps(whole) and (ms < (1 - _TOGETHER) * whole.gain_ms or 2 * saved < whole.subgraphs_saved)


def _warnings(opened: OpenedPlan, suggestions: list[Suggestion]) -> Iterator[str]:
    is_assumed = opened.plan.has_assumed_times
    yield from slower_than_fallback(opened.ms, opened.plan.predicted.fallback_alone_ms, is_assumed)
    by_operators = max((each.gain_ms for each in suggestions if _adds_ops(each)), default=0.0)
    for each in suggestions:
        # These rank low for being unsure, and yet take only a flag.
        if each.flags and each.saves_time and each.basis != "replanned" and each.gain_ms > _NOTICEABLY * by_operators:
            gain = "" if is_assumed else f" about {duration(each.gain_ms)},"
            caveat = f" {UNCHECKED}" * each.accuracy_unchecked
            yield f"{each.title}: that should gain{gain} more than any new operator. {each.how}{caveat}"


def _adds_ops(suggestion: Suggestion) -> bool:
    change = suggestion.change
    return suggestion.kind == "support" and bool(change and not change.remove_fields and not change.remove_require)


def _notes(opened: OpenedPlan, suggestions: list[Suggestion]) -> Iterator[str]:
    if opened.plan.has_assumed_times:
        yield f"The speeds are assumed, so the order is rough and no gain is stated. {how_to_get_times(opened.plan)}"
    devices = opened.problem.devices.devices
    change = next((each.change for each in suggestions if each.change and each.change.add_ops), None)
    if change and [device.name for device in devices] == [change.device, "cpu"] and change.device in PRESET_NAMES:
        name, ops = change.device, ", ".join(map(quoted, change.add_ops))
        file = f'devices: [{{name: {name}, preset: {name}, ops: [{ops}]}}, {{name: cpu, ops: "*"}}]'
        yield f"To extend the preset, write a devices file: {file}"
    if all(each.kind != "state" for each in suggestions):
        for each in proposals.keeping_state(opened.problem):
            yield f"{each.title}: that gains no predicted time here, but a sequence would carry it. {each.how}"
    if any(each.kind == "part" for each in suggestions):
        yield "For a part, the subgraphs and nodes are its own. Its time includes the nodes that it leaves out."
    elif most := most_held_back(opened.problem, held_nodes(opened.problem, opened.layout)):
        yield f"{most} No start after it was found that helps. You can give --start a tensor of your own choice."
    if opened.problem.options["rewrite"] and suggestions:
        yield "These figures keep the plan's rewrites. With the change, --rewrite may choose others."
