"""Runs one variant's pieces through the executor, and compares their outputs with the whole model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from partita.basics.errors import InputError, RunError, quoted
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle
from partita.execution.declined_nodes import Declined
from partita.execution.engine import EngineOptions
from partita.execution.executor import Executor
from partita.execution.verification.criteria import Criteria, UserCriteria, criteria_for
from partita.execution.verification.expected import Expected
from partita.execution.verification.later_steps import outputs_of_sequence
from partita.execution.verification.rounding import Allowance, rounds_otherwise
from partita.execution.verification.samples import shows
from partita.feeds.original_form import original_form
from partita.runtime.comparison.differences import ValueDifference, compare
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores
from partita.runtime.values import Array


@dataclass(frozen=True)
class Verdict:
    """What the bundle gave under one set of options."""

    options: EngineOptions
    criteria: Criteria
    declined: list[Declined]
    differences: list[dict[str, ValueDifference]]
    """Those of each sample's outputs, up to the sample for which a piece failed."""
    error: str | None = None
    allowances: Mapping[tuple[int, str], Allowance] = field(default_factory=dict)
    """By sample and output, where one was needed."""
    not_shown: Sequence[str] = ()
    """The outputs for which a wrong bundle would have passed too."""
    notes: Sequence[str] = ()

    @property
    def failed_sample(self) -> int | None:
        """The position of the first sample that failed."""
        failed = (
            at for at, outputs in enumerate(self.differences) if not all(each.passed for each in outputs.values())
        )
        return next(failed, len(self.differences) if self.error else None)

    @property
    def matches(self) -> bool:
        return self.failed_sample is None


@dataclass(frozen=True)
class BundleCheck:
    bundle: Bundle
    expected: Expected
    user: UserCriteria
    progress: Progress

    def verdict(self, as_run: EngineOptions, is_model_optimized: bool = False) -> Verdict:
        """An output passes if it meets the criteria, or differs no more than rounding moves the whole model's.

        The rounding of optimized kernels could hide a small fault. So where the CPU's pieces need to be allowed that,
        they must also pass without optimization, where their kernels are the model's own.
        """
        as_run = replace(as_run, is_seeded=bool(self.expected.random_operators))
        verdict = self._run(as_run)
        if verdict.matches or self.user.sets_limits:
            return self._with_not_shown(verdict)
        runtimes = as_run.runtimes
        other_kernels = [name for name, runtime in runtimes.items() if runtime.fuser != "none" or not runtime.is_cpu]
        if is_model_optimized or not other_kernels or not all(runtime.is_cpu for runtime in runtimes.values()):
            return self._with_not_shown(self._allowing_for_rounding(verdict, other_kernels))
        # These are the whole model's settings. Under another thread count, a sum may round differently.
        plain = replace(as_run, runtimes=dict.fromkeys(runtimes, Runtime(fuser="none", threads=usable_cores())))
        unoptimized = self._allowing_for_rounding(self._run(plain), ())
        if not unoptimized.matches:
            return unoptimized
        verdict = self._allowing_for_rounding(verdict, other_kernels)
        note = "Without optimization the pieces match the whole model"
        note += " too." if verdict.matches else ", so the cut is right. --fuser none runs and checks them that way."
        return replace(verdict, not_shown=self._with_not_shown(unoptimized).not_shown, notes=[*verdict.notes, note])

    def _run(self, options: EngineOptions) -> Verdict:
        self.progress("running the pieces", None)
        plan, samples = self.bundle.plan, self.expected.samples
        criteria = criteria_for(plan, options.runtimes, self.user)
        differences: list[dict[str, ValueDifference]] = []
        declined = []

        def add(got: Mapping[str, Any]) -> None:
            wanted = samples[len(differences)].wanted
            differences.append({name: criteria.compare(name, got[name], wanted[name]) for name in plan.outputs})

        try:
            with Executor(self.bundle, options) as executor:
                declined = executor.declined
                for sample in samples:
                    if not sample.step:
                        add(executor.run(sample.feed))
                if steps := samples[len(differences) :]:
                    for outputs in outputs_of_sequence(executor, original_form(plan), steps):
                        add(outputs)
        except (RunError, InputError) as error:
            if isinstance(error, InputError) and error.code != "bad-input":
                raise
            return Verdict(options, criteria, declined, differences, str(error))
        return Verdict(options, criteria, declined, differences)

    def _allowing_for_rounding(self, verdict: Verdict, other_kernels: Sequence[str]) -> Verdict:
        """Passes the outputs that differ no more than rounding moves the model's. It stops as soon as all do."""
        plan, samples = self.bundle.plan, self.expected.samples
        if verdict.matches or verdict.error or not rounds_otherwise(plan, other_kernels):
            return verdict
        if _misses_planned_limit(verdict):
            return verdict
        self.progress("measuring the model's rounding", None)
        differences = [dict(outputs) for outputs in verdict.differences]
        failing = {at for at, outputs in enumerate(differences) if not all(each.passed for each in outputs.values())}
        allowances: dict[tuple[int, str], Allowance] = {}
        for at, moved in self.expected.with_rounding_errors(other_kernels, failing):
            for name, difference in [each for each in differences[at].items() if not each[1].passed]:
                effect = verdict.criteria.compare(name, moved[name], samples[at].wanted[name])
                allowance = allowances.get((at, name), Allowance()).including(effect)
                if samples[at].is_given:
                    # On the user's own inputs, a NaN or an infinity in place of a number is a wrong result.
                    allowance = replace(allowance, unmatched=0)
                allowances[at, name] = allowance
                differences[at][name] = replace(difference, by_rounding=allowance.covers(difference))
            if all(each.passed for each in differences[at].values()):
                failing.discard(at)
        notes = [
            f"Rounding{' and approximation' * any(each.max_error for each in plan.rewrites)} alone can move the whole "
            f"model's {quoted(name)} by {allowance.max_error:.3g}."
            for (_, name), allowance in sorted(allowances.items(), key=lambda item: -item[1].max_error)[:1]
            if allowance.max_error
        ]
        return replace(verdict, differences=differences, allowances=allowances, notes=notes)

    def _with_not_shown(self, verdict: Verdict) -> Verdict:
        if not verdict.matches:
            return verdict
        samples, criteria = self.expected.samples, verdict.criteria

        def passes(at: int, name: str, got: Array, wanted: Array) -> bool:
            if (allowance := verdict.allowances.get((at, name))) is None:
                return compare(got, wanted, criteria.default_tolerance(name)).passed
            difference = criteria.compare(name, got, wanted)
            return not (difference.wrong or difference.mismatch) or allowance.covers(difference)

        not_shown = [
            name
            for name in self.expected.varying
            if not any(shows(name, each, samples, partial(passes, at, name)) for at, each in enumerate(samples))
        ]
        return replace(verdict, not_shown=not_shown)


def _misses_planned_limit(verdict: Verdict) -> bool:
    """Whether an output is worse than the plan was made for. That the model amplifies rounding is no excuse then."""
    return any(
        difference.failed_gates or difference.mismatch
        for outputs in verdict.differences
        for name, difference in outputs.items()
        if name in verdict.criteria.planned
    )
