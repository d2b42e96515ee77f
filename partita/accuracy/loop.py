"""The loop around planning: plan, measure, keep nodes off the devices that get them wrong, and plan again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from partita.accuracy.emulated_search import MARGIN_DB, EmulatedPlan
from partita.accuracy.hazards.analysis import hazards
from partita.accuracy.meter import WITHOUT_ACCURACY, Meter
from partita.accuracy.narrowed_plan import NarrowedPlan, NarrowTypes, names_of, narrow_types_of
from partita.accuracy.provider_runs import ProviderRuns
from partita.accuracy.records import starting_findings, starts_rescaled, was_probed, with_accuracy
from partita.accuracy.scores import Scores, lowest
from partita.accuracy.suspects import HEADROOM
from partita.basics.errors import InputError, NoPlanError, listed, quoted
from partita.basics.progress import Progress
from partita.devices.findings import Finding, Findings
from partita.devices.spec import DeviceList
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.planning.clock import Clock
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.variants.variant import Planned
from partita.rewrites.choice.candidates import Variants
from partita.rewrites.choice.rewrite_planner import Score
from partita.rewrites.rescaling.ranges import LARGEST
from partita.rewrites.rescaling.rescaler import Rescaled, rescaled

KeptOff: TypeAlias = Mapping[str, Mapping[str, Finding]]
"""Findings by device, and then by node."""


@dataclass(frozen=True)
class _Attempt:
    """One plan of the loop, with what it was made from."""

    source: Rescaled
    kept_off: KeptOff
    planned: Planned
    searches: int = 0
    """How many searches its findings took."""
    scores: Scores = field(default_factory=dict)

    @cached_property
    def plans(self) -> list[NarrowedPlan]:
        return [NarrowedPlan.of(each) for each in self.planned.variants]

    @property
    def price(self) -> Score:
        variants = self.planned.variants
        ms = sum(each.problem.objective.ms(each.solution.timing) for each in variants)
        return Score(ms, sum(len(each.solution.layout) for each in variants))


@dataclass(frozen=True)
class AccuracyLoop:
    """Makes one request's plan right.

    The loop ends, since every round but the last keeps another node off some device.
    """

    variants: Variants
    devices: DeviceList
    options: PlanOptions
    wanted: Findings
    """What the request checks, with no node kept off yet."""
    plan: Callable[[Variants, DeviceList], Planned]
    meter: Meter
    providers: ProviderRuns
    progress: Progress

    def made_right(self, unconstrained: Planned) -> Planned:
        """`unconstrained` is the plan without any findings, which stays if it is right."""
        start = _Attempt(Rescaled(self.variants), {}, unconstrained)
        saved = {each.name: starting_findings(each, self.wanted) for each in self.devices.devices if each.narrows}
        if starts_rescaled(self.devices, self.wanted):
            start = replace(start, source=self._rescaled())
        if start.source.tensors or any(saved.values()):
            start = self._replanned(start, saved)
        first = self._measured(self._without_hazards(start))
        if self._is_right(first):
            return self._recorded(first, unconstrained).map(lambda each: each.with_warnings(self._no_room(first)))
        may_rescale = self.options["rewrite"] and not first.source.tensors
        best = self._best_with_rescaling(first) if may_rescale else self._mended(first)
        return self._recorded(best, unconstrained)

    def _best_with_rescaling(self, first: _Attempt) -> _Attempt:
        """The better of the right plans for the rescaled model and for the model as it is."""
        source = self._rescaled()
        if not source.tensors:
            return self._mended(first)
        start = replace(first, source=source)
        best = self._mended(self._measured(self._without_hazards(self._replanned(start, {}))))
        if not best.searches:
            return best
        try:
            # The provider is slow, so it gets only a rival that the emulation finds better.
            rival = self._mended(first, with_providers=False)
            if not best.price.beats(rival.price) and self.providers.devices_in(rival.planned):
                rival = self._mended(self._measured(rival))
        except NoPlanError:
            return best
        return best if best.price.beats(rival.price) else rival

    def _mended(self, attempt: _Attempt, with_providers: bool = True) -> _Attempt:
        """Keeps more and more nodes off, until the plan is right. The attempt must have been measured."""
        while not self._is_right(attempt):
            found = self._found_on_emulation(attempt)
            if found is None and not with_providers:
                break
            more = self._found_on_providers(attempt) if found is None else self._by_device(attempt, found)
            if not _adds_to(attempt.kept_off, more):
                raise self._unattainable(attempt)
            attempt = replace(self._replanned(attempt, more), searches=attempt.searches + 1)
            attempt = self._measured(self._without_hazards(attempt), with_providers)
        return attempt

    def _found_on_emulation(self, attempt: _Attempt) -> dict[str, Finding] | None:
        """What a search finds, or None if the emulation shows no fault."""
        limit, emulated = self.wanted.min_sqnr_db, self._emulated(attempt.plans)
        if lowest(emulated.scores()) >= limit:
            return None
        # A strategy that has filled the gaps with other nodes would do so again, so then all of them are searched.
        widest = [self._emulated([plan.widest() for plan in attempt.plans])] * bool(attempt.searches)
        searches = (each.nodes_to_keep_off(limit, Clock(self.options["deadline_s"])) for each in (*widest, emulated))
        return next(filter(None, searches), None) or _roughest_approximations(attempt)

    def _found_on_providers(self, attempt: _Attempt) -> KeptOff:
        limit = self.wanted.min_sqnr_db
        return self.providers.nodes_to_keep_off(attempt.planned, [limit + MARGIN_DB, limit])

    def _measured(self, attempt: _Attempt, with_providers: bool = True) -> _Attempt:
        if was_probed(attempt.planned, self.devices, self.wanted):
            return replace(attempt, scores={})
        if not any(plan.narrowed() for plan in attempt.plans) and not _roughest_approximations(attempt):
            return replace(attempt, scores=dict.fromkeys(attempt.planned.plan.outputs, math.inf))
        self._check_outputs_show_something(attempt)
        if with_providers and self.providers.devices_in(attempt.planned):
            return replace(attempt, scores=self.providers.scores(attempt.planned))
        return replace(attempt, scores=self._emulated(attempt.plans).scores())

    def _is_right(self, attempt: _Attempt) -> bool:
        return lowest(attempt.scores) >= self.wanted.min_sqnr_db

    def _without_hazards(self, attempt: _Attempt) -> _Attempt:
        """The attempt itself, unless it gives some device a node that it must never have."""
        for plan in attempt.plans:
            nodes = {node.name: node for node in plan.problem.nodes}
            if any(names_of(nodes[name]) & self._hazards[types].keys() for name, types in plan.narrowed().items()):
                more = {
                    each.name: self._hazards[narrow_types_of(each)] for each in self.devices.devices if each.narrows
                }
                return self._replanned(attempt, more)
        return attempt

    @cached_property
    def _hazards(self) -> dict[NarrowTypes, dict[str, Finding]]:
        found: dict[NarrowTypes, dict[str, Finding]] = {narrow_types_of(each): {} for each in self.devices.devices}
        for types, findings in found.items():
            for model in (each.model for each in self.variants if types):
                own = hazards(model, types)
                findings |= {name: own[n.name] for n in model.graph.nodes if n.name in own for name in names_of(n)}
        return found

    def _replanned(self, attempt: _Attempt, more: KeptOff) -> _Attempt:
        kept_off = {
            name: {**more.get(name, {}), **attempt.kept_off.get(name, {})} for name in (*more, *attempt.kept_off)
        }
        devices = [
            each.model_copy(
                update={"findings": self.wanted.model_copy(update={"kept_off": kept_off.get(each.name, {})})}
            )
            if each.narrows
            else each
            for each in self.devices.devices
        ]
        planned = self.plan(attempt.source.variants, self.devices.model_copy(update={"devices": devices}))
        return _Attempt(attempt.source, kept_off, planned, attempt.searches)

    def _by_device(self, attempt: _Attempt, found: Mapping[str, Finding]) -> KeptOff:
        """Each finding holds for all the devices that compute as the one does which had the node."""
        by_types: dict[NarrowTypes, dict[str, Finding]] = {}
        for plan in attempt.plans:
            for node, types in plan.widest().movable():
                by_types.setdefault(types, {}).update({name: found[name] for name in node.user_names if name in found})
        return {each.name: by_types.get(narrow_types_of(each), {}) for each in self.devices.devices if each.narrows}

    def _emulated(self, plans: list[NarrowedPlan]) -> EmulatedPlan:
        return EmulatedPlan(self.meter, plans, self.progress)

    def _rescaled(self) -> Rescaled:
        if not any("float16" in narrow_types_of(each) for each in self.devices.devices):
            return Rescaled(self.variants)
        self.progress("rescaling", None)
        return rescaled(self.variants, self.meter.ranges(), self.devices, self.options)

    def _recorded(self, attempt: _Attempt, unconstrained: Planned) -> Planned:
        planned = with_accuracy(
            attempt.source.listed_in(attempt.planned),
            self.devices,
            self.wanted,
            attempt.scores,
            rescaled=bool(attempt.source.tensors),
            on_device=self.providers.devices_in(attempt.planned),
            unconstrained=unconstrained,
            with_rewrite=None if self.options["rewrite"] else self._as_if_rescaled(attempt, unconstrained),
        )
        return planned.map(lambda each: each.with_warnings(self.meter.feeds.warnings))

    def _as_if_rescaled(self, attempt: _Attempt, unconstrained: Planned) -> Planned | None:
        """The plan without the findings that rescaling would remove. It is an estimate, for which nothing is run."""
        if not attempt.searches or not (scaled := self._rescaled().tensors):
            return None
        ranges = self.meter.ranges()

        def is_mended(finding: Finding) -> bool:
            is_in_range = finding.tensor in ranges and ranges[finding.tensor].largest < LARGEST / HEADROOM
            if finding.cause == "underflow":
                return finding.tensor in scaled
            return finding.cause in ("overflow", "cut") and (finding.tensor in scaled or is_in_range)

        left = {
            device: {name: finding for name, finding in findings.items() if not is_mended(finding)}
            for device, findings in attempt.kept_off.items()
        }
        return self._replanned(replace(attempt, kept_off={}), left).planned if any(left.values()) else unconstrained

    def _no_room(self, attempt: _Attempt) -> list[str]:
        """A warning for a plan that is right on these inputs, and that slightly larger values would ruin."""
        if not any("float16" in types for plan in attempt.plans for types in plan.narrowed().values()):
            return []
        if not attempt.scores or self.providers.devices_in(attempt.planned):
            return []
        if lowest(self._emulated(attempt.plans).scores(headroom=HEADROOM)) >= self.wanted.min_sqnr_db:
            return []
        return [
            f"The plan is accurate, but values {HEADROOM:g} times as large as those measured would overflow float16. "
            "Check it with your largest inputs in --samples."
        ]

    def _check_outputs_show_something(self, attempt: _Attempt) -> None:
        """Made-up inputs prove nothing about an output that they leave empty or zero."""
        for index, plan in enumerate(attempt.plans):
            if blank := self.meter.blank_outputs(index):
                narrowed, graph = plan.narrowed(), plan.model.graph
                made = [name for node in graph.nodes if node.name in narrowed for name in node.outputs]
                if unknown := sorted(blank & reached_from(plan.model.ir.graph, made)):
                    message = (
                        f"Accuracy can't be measured, since made-up inputs leave {listed(unknown)} empty, zero or NaN. "
                        f"Give real ones with --samples, or {WITHOUT_ACCURACY}."
                    )
                    raise InputError("accuracy-unknown", message, "samples")

    def _unattainable(self, attempt: _Attempt) -> NoPlanError:
        output = min(attempt.scores, key=attempt.scores.__getitem__)
        reached = f"only {attempt.scores[output]:.1f} dB" if math.isfinite(attempt.scores[output]) else "nothing"
        stuck = sorted({name for plan in attempt.plans for name in plan.narrowed(plan.movable_names())})
        if all(device.narrows for device in self.devices.devices):
            cause = ' All the devices narrow: add a last one that does not, such as {name: cpu, ops: "*"}.'
        else:
            cause = f" {listed(stuck)} can't leave: remove their pins, or have another device support them." * bool(
                stuck
            )
        message = (
            f"The output {quoted(output)} reaches {reached} of {self.wanted.min_sqnr_db:g} dB, whichever nodes are "
            f"kept off the devices that narrow.{cause} You can also lower --min-sqnr-db, or {WITHOUT_ACCURACY}."
        )
        return NoPlanError("inaccurate", message, "min_sqnr_db")


def _adds_to(kept_off: KeptOff, more: KeptOff) -> bool:
    return any(findings.keys() - kept_off.get(device, {}).keys() for device, findings in more.items())


def _roughest_approximations(attempt: _Attempt) -> dict[str, Finding]:
    """The nodes that the approximate rule with the largest error replaced. Once they are kept off, it gains nothing."""
    made = [(each, variant) for variant in attempt.planned.variants for each in variant.plan.rewrites if each.max_error]
    if not made:
        return {}
    roughest = max((each for each, _ in made), key=lambda each: each.max_error or 0).rule
    return {
        name: Finding(cause="rounding", tensor=variant.problem.nodes[variant.problem.node_index[new]].outputs[0])
        for each, variant in made
        if each.rule == roughest
        for name in each.nodes
        for new in each.new_nodes[-1:]
    }
