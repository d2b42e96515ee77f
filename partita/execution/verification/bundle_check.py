"""Runs one variant's pieces through the executor, and compares their outputs with the whole model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from partita.basics.errors import RunError, quoted
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle
from partita.execution.declined_nodes import Declined
from partita.execution.engine import EngineOptions
from partita.execution.executor import Executor
from partita.execution.verification.criteria import Criteria, UserCriteria, criteria_for
from partita.execution.verification.culprit_search import find_culprit
from partita.execution.verification.expected import Expected
from partita.execution.verification.later_steps import outputs_of_sequence
from partita.execution.verification.result import Culprit
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores

_RIGHT_UNOPTIMIZED = "Without optimization the pieces match the whole model"


@dataclass(frozen=True)
class BundleRun:
    """What the bundle gave under one set of options."""

    options: EngineOptions
    outputs: list[dict[str, Any]]
    """The outputs for each sample, up to the one for which a piece failed."""
    declined: list[Declined]
    error: str | None = None


@dataclass(frozen=True)
class Verdict:
    run: BundleRun
    criteria: Criteria
    sample: int
    """The position of the first sample that failed, or else 0."""
    differences: dict[str, ValueDifference]
    """The differences in that sample's outputs. There are none if a piece failed."""
    passed: bool
    culprit: Culprit | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class BundleCheck:
    bundle: Bundle
    expected: Expected
    user: UserCriteria
    changed_files: Sequence[str]
    progress: Progress

    def once(self, options: EngineOptions) -> Verdict:
        """Runs the bundle, and looks for the culprit if it fails."""
        return self._with_culprit(self._compare(self._run(options), self._criteria(options)))

    def allowing_for_optimization(self, as_run: EngineOptions) -> Verdict:
        """Checks pieces that the CPU runs with optimizations, which round otherwise than the whole model does.

        If they miss the tolerance, they are run again without. That run shows whether the cut is right, and must meet
        it. The optimized run must then meet gates that allow for rounding. Where the model amplifies rounding
        beyond those, each optimized piece must meet them on the whole model's own tensors.
        """
        # These are the whole model's settings. Under another thread count, a sum may round differently.
        runtimes = dict.fromkeys(as_run.runtimes, Runtime(fuser="none", threads=usable_cores()))
        without_optimization = replace(as_run, runtimes=runtimes)
        run = self._run(as_run)
        optimized = self._compare(run, self._criteria(without_optimization))
        if optimized.passed and not self.changed_files:
            return optimized
        unoptimized = self.once(without_optimization)
        if not unoptimized.passed or self.changed_files:
            return unoptimized

        optimized = self._with_culprit(self._compare(run, self._criteria(without_optimization, is_optimized=True)))
        if optimized.passed:
            return replace(
                optimized, notes=[f"{_RIGHT_UNOPTIMIZED}. With it they round differently, within the gates."]
            )
        if self.user.sets_limits or not _is_amplified_rounding(optimized):
            note = f"{_RIGHT_UNOPTIMIZED}, so the cut is right. --fuser none runs and checks them that way."
            return replace(optimized, notes=[note])
        name, difference = next(each for each in optimized.differences.items() if not each[1].passed)
        note = (
            "With optimization, as `partita run` has it, each piece matches on the whole model's own tensors. But the "
            f"model amplifies their rounding ({quoted(name)}: {difference})."
        )
        return replace(unoptimized, notes=[note])

    def _criteria(self, options: EngineOptions, is_optimized: bool = False) -> Criteria:
        return criteria_for(self.bundle.plan, options.runtimes, self.expected.request.wanted, self.user, is_optimized)

    def _run(self, options: EngineOptions) -> BundleRun:
        self.progress("running the pieces", None)
        outputs, declined = [], []
        try:
            with Executor(self.bundle, options) as executor:
                declined = executor.declined
                outputs.append(executor.run(self.expected.request.feed))
                if self.expected.steps:
                    outputs.extend(outputs_of_sequence(executor, self.bundle.plan, self.expected.steps))
        except RunError as error:
            return BundleRun(options, outputs, declined, str(error))
        return BundleRun(options, outputs, declined)

    def _compare(self, run: BundleRun, criteria: Criteria) -> Verdict:
        verdicts = []
        for position, (got, sample) in enumerate(zip(run.outputs, self.expected.samples, strict=False)):
            differences = {
                name: criteria.compare(name, got[name], sample.wanted[name]) for name in self.bundle.plan.outputs
            }
            passed = all(difference.passed for difference in differences.values())
            verdicts.append(Verdict(run, criteria, position, differences, passed))
        if run.error:
            verdicts.append(Verdict(run, criteria, len(run.outputs), {}, passed=False))
        return min(verdicts, key=lambda verdict: verdict.passed)

    def _with_culprit(self, verdict: Verdict) -> Verdict:
        if verdict.passed and not self.changed_files:
            return verdict
        self.progress("finding the cause", None)
        sample = self.expected.samples[verdict.sample]
        reference = self.expected.tensors_at_cuts(sample)
        culprit = find_culprit(
            self.bundle,
            verdict.run.options,
            sample.feed,
            reference,
            verdict.criteria,
            self.changed_files,
            self.progress,
        )
        return replace(verdict, culprit=culprit)


def _is_amplified_rounding(verdict: Verdict) -> bool:
    """Whether no piece is wrong by itself, and the outputs differ only in their finite numbers."""
    if verdict.run.error or not (verdict.culprit and verdict.culprit.only_rounds):
        return False
    return not any(
        each.mismatch or (each.similarity and each.similarity.unmatched) for each in verdict.differences.values()
    )
