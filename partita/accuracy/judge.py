"""Decides whether a plan is right, and if it isn't, which nodes must leave which devices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from partita.accuracy.attempt import Attempt, KeptOff
from partita.accuracy.emulated_search import MARGIN_DB, EmulatedPlan
from partita.accuracy.feeds import WITHOUT_ACCURACY
from partita.accuracy.meter import Meter
from partita.accuracy.narrowed_plan import NarrowedPlan, NarrowTypes, narrow_types_of
from partita.accuracy.provider_runs import ProviderError, ProviderRuns
from partita.accuracy.records import was_probed
from partita.accuracy.scores import Scores, lowest
from partita.accuracy.suspects import HEADROOM
from partita.basics.errors import InputError, NoPlanError, listed, quoted
from partita.basics.progress import Progress
from partita.devices.findings import Finding, Findings
from partita.devices.spec import DeviceList
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.planning.clock import Clock


@dataclass(frozen=True)
class Verdict:
    is_right: bool
    scores: Scores
    """Each output's worst. It is empty if an earlier probe measured the plan."""
    on_device: frozenset[str] = frozenset()
    """The devices whose providers ran their pieces."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Judge:
    """A provider that is asked has the last word, then an earlier probe of the same plan, and then the emulation."""

    devices: DeviceList
    """The request's devices, with any saved findings."""
    wanted: Findings
    deadline_s: float | None
    meter: Meter
    providers: ProviderRuns | None
    progress: Progress

    def verdict(self, attempt: Attempt) -> Verdict:
        """It runs nothing that has been run before."""
        limit = self.wanted.min_sqnr_db
        asked = self.providers.devices_in(attempt.planned) if self.providers else frozenset()
        if not asked and was_probed(attempt.planned, self.devices, self.wanted):
            return Verdict(True, {})
        if self._is_exact_without_a_run(attempt, asked):
            return Verdict(True, dict.fromkeys(attempt.planned.plan.outputs, math.inf))
        emulated, warnings = self._emulated(attempt.plans), self._blank_output_warnings(attempt)
        if self.providers and asked:
            try:
                scores = self.providers.scores(attempt.planned, limit, emulated.worst_failure(limit))
                return Verdict(lowest(scores) >= limit, scores, asked, warnings)
            except ProviderError as error:
                warnings.append(f"Accuracy was checked only on an emulation, since {error}")
        scores = emulated.scores()
        return Verdict(lowest(scores) >= limit, scores, warnings=warnings)

    def lacks_room(self, attempt: Attempt) -> bool:
        """Whether the plan is right on the emulation, and slightly larger values would ruin it there."""
        if not any("float16" in types for plan in attempt.plans for types in plan.narrowed().values()):
            return False
        emulated, limit = self._emulated(attempt.plans), self.wanted.min_sqnr_db
        return lowest(emulated.scores()) >= limit > lowest(emulated.scores(headroom=HEADROOM))

    def nodes_to_keep_off(self, attempt: Attempt, verdict: Verdict) -> KeptOff:
        """Findings for a wrong plan, of which some are new. The emulation goes first, since its runs are cheap."""
        limit, emulated = self.wanted.min_sqnr_db, self._emulated(attempt.plans)
        more: KeptOff = {}
        if emulated.worst_failure(limit):
            # A strategy that has filled the gaps with other nodes would do so again, so then all of them are searched.
            widest = [self._emulated([plan.widest() for plan in attempt.plans])] * bool(attempt.searches)
            searches = (each.nodes_to_keep_off(limit, Clock(self.deadline_s)) for each in (*widest, emulated))
            found = next((each for each in searches if each), None) or attempt.roughest_approximations()
            more = self.by_device(attempt, found)
        if self.providers and verdict.on_device and not attempt.lacks_any_of(more):
            more = self.providers.nodes_to_keep_off(attempt.planned, [limit + MARGIN_DB, limit])
        if not attempt.lacks_any_of(more):
            raise self._unattainable(attempt, verdict.scores)
        return more

    def _emulated(self, plans: Sequence[NarrowedPlan]) -> EmulatedPlan:
        return EmulatedPlan(self.meter, plans, self.progress)

    def by_device(self, attempt: Attempt, found: Mapping[str, Finding]) -> KeptOff:
        """Each finding holds for all the devices that compute as the one does which had the node."""
        by_types: dict[NarrowTypes, dict[str, Finding]] = {}
        for plan in attempt.plans:
            for node, types in plan.widest().movable():
                by_types.setdefault(types, {}).update({name: found[name] for name in node.user_names if name in found})
        return {each.name: by_types.get(narrow_types_of(each), {}) for each in self.devices.devices if each.narrows}

    def _is_exact_without_a_run(self, attempt: Attempt, asked: frozenset[str]) -> bool:
        """Whether the plan rounds no float, and neither samples nor a provider could show more than the graph does.

        Integers that may not fit are hazards, and have left already.
        """
        if attempt.roughest_approximations() or any(plan.rounded_nodes() for plan in attempt.plans):
            return False
        if not attempt.planned.narrowing_devices:
            return True
        return not self.wanted.samples and not (asked and self.meter.can_measure)

    def _blank_output_warnings(self, attempt: Attempt) -> list[str]:
        """An output that stays empty or zero proves nothing. That is an error, unless real samples show some other."""
        warnings = []
        for index, plan in enumerate(attempt.plans):
            if not (blank := self.meter.blank_outputs(index)):
                continue
            made = [name for node in plan.rounded_nodes() for name in node.outputs]
            affected = reached_from(plan.model.ir.graph, made).intersection(plan.model.graph.outputs)
            if not (unknown := sorted(blank & affected)):
                continue
            is_given = self.meter.has_given_samples(index)
            cause = f"{'the samples' if is_given else 'made-up inputs'} leave {listed(unknown)} empty, zero or NaN"
            if not is_given or affected <= blank:
                fix = f"Give {'other' if is_given else 'real'} ones with --samples, or {WITHOUT_ACCURACY}."
                raise InputError("accuracy-unknown", f"Accuracy can't be measured, since {cause}. {fix}", "samples")
            warnings.append(f"Accuracy is known only for the other outputs, since {cause}. Add a sample that doesn't.")
        return list(dict.fromkeys(warnings))

    def _unattainable(self, attempt: Attempt, scores: Scores) -> NoPlanError:
        output = min(scores, key=scores.__getitem__)
        reached = f"only {scores[output]:.1f} dB" if math.isfinite(scores[output]) else "nothing"
        cause = ""
        if all(device.narrows for device in self.devices.devices):
            cause = ' All the devices narrow: add a last one that does not, such as {name: cpu, ops: "*"}.'
        elif stuck := sorted({name for plan in attempt.plans for name in plan.narrowed(plan.movable_names())}):
            cause = f" {listed(stuck)} can't leave: remove their pins, or have another device support them."
        message = (
            f"The output {quoted(output)} reaches {reached} of {self.wanted.min_sqnr_db:g} dB, whichever nodes are "
            f"kept off the devices that narrow.{cause} You can also lower --min-sqnr-db, or {WITHOUT_ACCURACY}."
        )
        return NoPlanError("inaccurate", message, "min_sqnr_db")
