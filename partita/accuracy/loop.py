"""The loop around planning: plan, measure, keep nodes off the devices that get them wrong, and plan again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from partita.accuracy.attempt import Attempt, KeptOff
from partita.accuracy.feeds import WITHOUT_ACCURACY
from partita.accuracy.hazards.analysis import hazards
from partita.accuracy.judge import Judge
from partita.accuracy.narrowed_plan import NarrowTypes, names_of, narrow_types_of
from partita.accuracy.pricing import Pricer
from partita.accuracy.records import starting_findings, starts_rescaled, with_accuracy
from partita.accuracy.suspects import HEADROOM
from partita.basics.errors import NoPlanError
from partita.devices.findings import Finding
from partita.devices.spec import Device, DeviceList
from partita.modelgraph.graph import Node
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.variants.variant import Planned
from partita.rewrites.choice.candidates import Variants
from partita.rewrites.rescaling.ranges import LARGEST
from partita.rewrites.rescaling.rescaler import Rescaled, rescaled

_NO_ROOM = (
    f"The plan is accurate, but values {HEADROOM:g} times as large as those measured would overflow float16. "
    "Plan it with your largest inputs in --samples."
)


@dataclass(frozen=True)
class AccuracyLoop:
    """Makes one request's plan right. It ends, since every round but the last keeps another node off some device."""

    variants: Variants
    options: PlanOptions
    plan: Callable[[Variants, DeviceList], Planned]
    judge: Judge

    def made_right(self, unconstrained: Planned) -> Planned:
        """`unconstrained` is the plan without any findings, which stays if it is right."""
        is_rescaled = starts_rescaled(self.judge.devices, self.judge.wanted)
        first = Attempt(self._rescaled if is_rescaled else Rescaled(self.variants), {}, unconstrained)
        saved = {each.name: starting_findings(each, self.judge.wanted) for each in self._narrowing}
        first = self._replanned(first, saved) if is_rescaled or any(saved.values()) else self._without_hazards(first)
        verdict = self.judge.verdict(first)
        if not verdict.is_right:
            best = self._best_with_rescaling(first) if self._may_rescale(first) else self._mended(first, self.judge)
            return self._recorded(best, unconstrained)
        if not (verdict.scores and self.judge.lacks_room(first)):
            return self._recorded(first, unconstrained)
        if roomier := self._with_room(first):
            return self._recorded(roomier, unconstrained)
        return self._recorded(first, unconstrained, [_NO_ROOM])

    def _mended(self, attempt: Attempt, judge: Judge) -> Attempt:
        """Keeps more and more nodes off, until the plan is right."""
        while not (verdict := judge.verdict(attempt)).is_right:
            more = judge.nodes_to_keep_off(attempt, verdict)
            attempt = self._replanned(replace(attempt, searches=attempt.searches + 1), more)
        return attempt

    def _may_rescale(self, attempt: Attempt) -> bool:
        return self.options["rewrite"] and not attempt.source.tensors and bool(self._rescaled.tensors)

    def _best_with_rescaling(self, first: Attempt) -> Attempt:
        """The better of the right plans for the rescaled model and for the model as it is."""
        best = self._mended(self._replanned(replace(first, source=self._rescaled), {}), self.judge)
        if not best.searches:
            return best
        try:
            # A provider is slow, so it gets only a rival that is no worse on the emulation.
            rival = self._mended(first, replace(self.judge, providers=None))
            if not best.price.beats(rival.price):
                rival = self._mended(rival, self.judge)
        except NoPlanError:
            return best
        return best if best.price.beats(rival.price) else rival

    def _with_room(self, attempt: Attempt) -> Attempt | None:
        """The plan for the rescaled model, if that is allowed, right, far from overflow and in no more pieces."""
        if not self._may_rescale(attempt):
            return None
        other = self._replanned(replace(attempt, source=self._rescaled), {})
        if other.price.subgraphs > attempt.price.subgraphs or self.judge.lacks_room(other):
            return None
        return other if self.judge.verdict(other).is_right else None

    def _replanned(self, attempt: Attempt, more: KeptOff) -> Attempt:
        """A plan of the attempt's source, with its findings and these."""
        kept_off = {
            each.name: {**more.get(each.name, {}), **attempt.kept_off.get(each.name, {})} for each in self._narrowing
        }

        def with_findings(device: Device) -> Device:
            findings = self.judge.wanted.model_copy(update={"kept_off": kept_off[device.name]})
            return device.model_copy(update={"findings": findings})

        devices = [with_findings(each) if each.narrows else each for each in self.judge.devices.devices]
        try:
            planned = self.plan(attempt.source.variants, self.judge.devices.model_copy(update={"devices": devices}))
        except NoPlanError as error:
            # An error about one node names its finding already.
            if error.node:
                raise
            cause = f"That is because accuracy keeps some nodes off their devices. You can {WITHOUT_ACCURACY}."
            raise NoPlanError(error.code, f"{error.message}\n{cause}", error.field) from None
        return self._without_hazards(replace(attempt, kept_off=kept_off, planned=planned))

    def _without_hazards(self, attempt: Attempt) -> Attempt:
        """The attempt itself, unless it gives some device a node that it must never have."""
        placed: dict[str, Finding] = {}
        for plan in attempt.plans:
            for name, types in plan.narrowed().items():
                found = self._hazards[types]
                node = plan.problem.nodes[plan.problem.node_index[name]]
                placed |= {each: found[each] for each in names_of(node) if each in found}
        if not placed:
            return attempt
        gaps = self.judge.by_device(attempt, _stranded(attempt, placed))
        more = {each.name: {**gaps[each.name], **self._hazards[narrow_types_of(each)]} for each in self._narrowing}
        return self._replanned(attempt, more)

    def _recorded(self, attempt: Attempt, unconstrained: Planned, warnings: Sequence[str] = ()) -> Planned:
        verdict = self.judge.verdict(attempt)
        # A plan that a probe ran has no scores, and there may be no inputs on which to measure its ranges.
        may_gain = bool(verdict.scores) and not self.options["rewrite"]
        planned = with_accuracy(
            attempt.source.listed_in(attempt.planned),
            self.judge.devices,
            self.judge.wanted,
            verdict.scores,
            rescaled=bool(attempt.source.tensors),
            on_device=verdict.on_device,
            unconstrained=unconstrained,
            with_rewrite=self._as_if_rescaled(attempt, unconstrained) if may_gain else None,
        )
        warnings = [*verdict.warnings, *self.judge.meter.feeds.warnings, *warnings]
        return planned.map(lambda each: each.with_warnings(warnings))

    def _as_if_rescaled(self, attempt: Attempt, unconstrained: Planned) -> Planned | None:
        """The plan without the findings that rescaling would remove. It is an estimate, which is not measured."""
        causes = {finding.cause for findings in attempt.kept_off.values() for finding in findings.values()}
        if causes.isdisjoint(("overflow", "underflow", "rounding")) or not (scaled := self._rescaled.tensors):
            return None
        in_range = {name for name, seen in self.judge.meter.ranges().items() if seen.largest < LARGEST / HEADROOM}

        def is_mended(finding: Finding) -> bool:
            if finding.cause in ("overflow", "cut") and finding.tensor in in_range:
                return True
            return finding.cause in ("overflow", "cut", "underflow", "rounding") and finding.tensor in scaled

        left = {
            device: {name: finding for name, finding in findings.items() if not is_mended(finding)}
            for device, findings in attempt.kept_off.items()
        }
        return self._replanned(replace(attempt, kept_off={}), left).planned if any(left.values()) else unconstrained

    @property
    def _narrowing(self) -> list[Device]:
        return [each for each in self.judge.devices.devices if each.narrows]

    @cached_property
    def _hazards(self) -> dict[NarrowTypes, dict[str, Finding]]:
        found: dict[NarrowTypes, dict[str, Finding]] = {narrow_types_of(each): {} for each in self._narrowing}
        for types, findings in found.items():
            for model in (each.model for each in self.variants):
                own = hazards(model, types)
                for node in (each for each in model.graph.nodes if each.name in own):
                    findings |= dict.fromkeys(sorted(names_of(node)), own[node.name])
        return found

    @cached_property
    def _rescaled(self) -> Rescaled:
        if not any("float16" in narrow_types_of(each) for each in self._narrowing):
            return Rescaled(self.variants)
        ranges = self.judge.meter.ranges()
        self.judge.progress("rescaling", None)
        return rescaled(self.variants, ranges, self.judge.devices, self.options)


def _stranded(attempt: Attempt, kept_off: Mapping[str, Finding]) -> dict[str, Finding]:
    """The copies, and the arithmetic on shapes and masks, that aren't worth their cuts once these nodes have left."""
    found = Pricer(attempt.plans).with_gaps_closed(kept_off)
    nodes = (node for plan in attempt.plans for node, _ in plan.movable() if not _does_real_work(node))
    return {name: found[name] for node in nodes for name in names_of(node) if name in found}


def _does_real_work(node: Node) -> bool:
    is_integer = all(each.dtype in ("int64", "int32", "bool") for each in (*node.operands, *node.results) if each)
    return bool(node.flops) and not is_integer
