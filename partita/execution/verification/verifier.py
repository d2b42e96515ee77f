"""Checks that a bundle, run as `partita run` runs it, gives the whole model's outputs, and reports on each variant.

The whole model and the pieces are never loaded at the same time, so a check needs about the memory of the model.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, listed
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted
from partita.bundles.bundle import Bundle
from partita.devices.number_types import narrowed_types
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.loaded_piece import check_runnable
from partita.execution.run_settings import check_compiled, engine_options, instance_named
from partita.execution.verification.bundle_check import BundleCheck, Verdict
from partita.execution.verification.criteria import DEFAULT_TOLERANCE, UserCriteria, criteria_for
from partita.execution.verification.culprit_search import find_culprit
from partita.execution.verification.expected import Expected
from partita.execution.verification.later_steps import stays_empty
from partita.execution.verification.node_search import NodeSearch
from partita.execution.verification.reproduction import save_reproduction
from partita.execution.verification.result import Culprit, VerifyResult
from partita.execution.verification.spread import decibels_of, spreads
from partita.feeds.original_form import original_form
from partita.feeds.part_feeds import is_of_whole_model, variants_for, without_unneeded
from partita.feeds.steps import STEPS
from partita.feeds.variant_picker import VariantPicker
from partita.planning.plan import Plan
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Fuser, Runtime
from partita.runtime.value_text import form_of


@dataclass(frozen=True)
class VerifyOptions:
    inputs: Sequence[tuple[str, Mapping[str, Any]]] = ()
    """The user's feeds, each with its name."""
    fuser: Fuser | None = None
    """The optimization level of both sides. Without it, each piece has its device's, and the whole model has none."""
    criteria: UserCriteria = field(default_factory=UserCriteria)
    provider_option: ProviderOption = ()
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    save_repro: Path | None = None


def verify_bundle(
    bundle: Bundle, model: Path, options: VerifyOptions, progress: Progress = no_progress
) -> VerifyResult:
    """Given inputs check the variant that they fit, and made-up ones every other. With a fixed cache, they fit all."""
    check_runnable(bundle.plan)
    plan = original_form(bundle.plan)
    picker = VariantPicker(plan)
    fitting = [
        (number, (name, feed))
        for name, feed in ((name, without_unneeded(plan, feed)) for name, feed in options.inputs)
        for number in (variants_for(plan, feed) if is_of_whole_model(plan, feed) else [picker.pick(feed)])
    ]
    results: dict[str, VerifyResult] = {}
    for number, (name, variant) in enumerate(bundle.by_variant().items()):
        is_saved = any(each.culprit for each in results.values())
        inputs = [feed for fits, feed in fitting if fits == number or bundle.plan.cache]
        own = replace(options, inputs=inputs, save_repro=None if is_saved else options.save_repro)
        try:
            results[name] = _verify_variant(variant, model, own, progress)
        except InputError as error:
            if not fitting or error.code != "inputs-needed":
                raise
            results[name] = _unchecked(variant.plan, options, error)
    shown = min(results.values(), key=lambda each: each.passed)
    warnings = list(dict.fromkeys(warning for each in results.values() for warning in each.warnings))
    stand_in = list(dict.fromkeys(device for each in results.values() for device in each.stand_in))
    narrowing = {name: types for each in results.values() for name, types in each.narrowing_unchecked.items()}
    named = {name: result for name, result in results.items() if name}
    joined = {"variants": named, "warnings": warnings, "stand_in": stand_in, "narrowing_unchecked": narrowing}
    return shown.model_copy(update=joined)


def _verify_variant(bundle: Bundle, model: Path, options: VerifyOptions, progress: Progress) -> VerifyResult:
    plan = bundle.plan
    as_run = engine_options(
        plan, fuser=options.fuser, custom_ops=options.custom_ops, provider_option=options.provider_option
    )
    check_compiled(plan.instances, as_run.runtimes)
    progress("running the model", None)
    expected = Expected(model, plan, [feed for _, feed in options.inputs], options.fuser or "none", options.custom_ops)
    changed_files = bundle.changed_files()
    check = BundleCheck(bundle, expected, options.criteria, progress)
    verdict = check.verdict(as_run, is_model_optimized=options.fuser not in (None, "none"))
    criteria, given = verdict.criteria, verdict.differences[: len(options.inputs)]
    position = _shown_feed(verdict, given)
    outputs = verdict.differences[position] if position < len(verdict.differences) else {}
    sample, culprit = expected.samples[position], None
    # The model that a fixed cache was made from has other tensors than the pieces, so it can't show where they differ.
    if (changed_files or not verdict.matches) and not plan.cache:
        progress("finding the cause", None)
        failed = {name: difference for name, difference in outputs.items() if not difference.passed}
        reference = expected.tensors_at_cuts(sample)
        search = NodeSearch(bundle, verdict.options, sample.feed, reference, criteria, failed, progress)
        culprit = _culprit(search, model, changed_files)
    if culprit and options.save_repro:
        save_reproduction(bundle, culprit, options.save_repro)
        culprit = culprit.model_copy(update={"reproduction": str(options.save_repro)})
    notes = [*criteria.notes, *verdict.notes, *_notes(plan, expected, verdict)]
    if verdict.error and not (culprit and culprit.message == verdict.error):
        notes.append(verdict.error)
    steps = [each for each in expected.samples if each.step]
    state_faults = [*expected.state_faults, *stays_empty(original_form(plan), steps)]
    if len(steps) == 1:
        state_faults.append(
            f"The model or {_limit(plan)} allows no second step on these inputs. Give --inputs that do."
        )
    is_declined = any(each.strict for each in verdict.declined)
    accelerators_first = sorted(verdict.options.runtimes.values(), key=lambda runtime: runtime.is_cpu)
    stand_in = _stand_ins(plan, verdict.declined, as_run.runtimes)
    return VerifyResult(
        passed=verdict.matches and not (changed_files or is_declined or verdict.not_shown or state_faults),
        outputs=outputs,
        samples=len(given),
        over_samples=spreads([name for name, _ in options.inputs], given),
        not_shown=verdict.not_shown,
        state_faults=state_faults,
        stand_in=stand_in,
        narrowing_unchecked={
            each.device: types
            for each in plan.instances
            if each.device in stand_in and (types := list(narrowed_types(each.computes_in)))
        },
        tolerance=max(map(criteria.tolerance_of, plan.outputs), key=lambda each: each.atol, default=DEFAULT_TOLERANCE),
        accuracy_gates=criteria.gates,
        top_k=options.criteria.top_k,
        fuser=accelerators_first[0].fuser if accelerators_first else options.fuser or "default",
        declined=verdict.declined,
        warnings=fallback_messages([each for each in verdict.declined if not each.strict]),
        made_up_inputs=not sample.is_given,
        inputs={name: form_of(value) for name, value in sample.feed.items()},
        feeds=len(expected.samples),
        random_operators=expected.random_operators,
        changed_files=changed_files,
        notes=notes,
        culprit=culprit,
    )


def _shown_feed(verdict: Verdict, given: Sequence[Mapping[str, ValueDifference]]) -> int:
    """The position of the user's worst sample, unless a piece failed, or only another feed did."""
    first = verdict.failed_sample
    if not given or verdict.error or (first or 0) >= len(given):
        return first or 0

    def quality(position: int) -> tuple[bool, float]:
        return min(((each.passed, decibels_of(each)) for each in given[position].values()), default=(True, 0))

    return min(range(len(given)), key=quality)


def _culprit(search: NodeSearch, model: Path, changed_files: Sequence[str]) -> Culprit | None:
    """Looks for a node that a provider gets wrong, and else for a piece that differs, and for the node in that."""
    bundle, runtimes = search.bundle, search.options.runtimes
    is_compiled = any(each.compiled for each in bundle.plan.instances)
    if search.failed and not (changed_files or is_compiled or all(each.is_cpu for each in runtimes.values())):
        diagnosis = search.on_devices()
        if diagnosis.faults:
            return search.culprit_of(diagnosis)
        if diagnosis.values and search.margin(diagnosis.values) < 0:
            # The pieces are wrong on the CPU too, where no device's rounding hides it.
            runtimes = dict.fromkeys(runtimes, Runtime(fuser="none"))
            criteria = criteria_for(bundle.plan, runtimes, search.criteria.user)
            search = replace(search, options=replace(search.options, runtimes=runtimes), criteria=criteria)
    culprit = find_culprit(
        bundle, search.options, search.feed, search.reference, search.criteria, changed_files, search.progress
    )
    if not (culprit and culprit.tensor and search.failed):
        return culprit
    if instance_named(bundle.plan, culprit.device).compiled:
        message = f"{culprit.message}\nTo find the node at fault, verify the bundle that this one was compiled from."
        return culprit.model_copy(update={"message": message})
    return search.with_node(culprit, model) if changed_files or runtimes[culprit.device].is_cpu else culprit


def _unchecked(plan: Plan, options: VerifyOptions, cause: InputError) -> VerifyResult:
    return VerifyResult(
        passed=False,
        not_shown=plan.outputs,
        tolerance=DEFAULT_TOLERANCE,
        accuracy_gates=options.criteria.gates,
        top_k=options.criteria.top_k,
        fuser=options.fuser or "default",
        made_up_inputs=True,
        notes=[str(cause)],
    )


def _stand_ins(plan: Plan, declined: Sequence[Declined], runtimes: Mapping[str, Runtime]) -> list[str]:
    """The devices that aren't meant as the CPU, and of which the CPU ran a whole piece."""
    on_cpu = {each.node for each in declined}
    devices = [
        instance.device
        for subgraph in plan.subgraphs
        for instance in [instance_named(plan, subgraph.device)]
        if (subgraph.nodes and on_cpu.issuperset(subgraph.nodes))
        or (runtimes[subgraph.device].is_cpu and not instance.fallback and "cpu" not in instance.device.lower())
    ]
    return list(dict.fromkeys(devices))


def _limit(plan: Plan) -> str:
    return "--cache" if plan.cache else "--up-to"


def _notes(plan: Plan, expected: Expected, verdict: Verdict) -> list[str]:
    notes, steps = list(expected.notes), expected.samples[-1].step
    if expected.random_operators:
        notes.append(
            f"The model is random ({', '.join(expected.random_operators)}): its outputs differ from run to run. "
            "For this check, the model and the pieces were given the same seed."
        )
    if step := expected.samples[verdict.failed_sample or 0].step:
        notes.append(f"The difference is in step {step} of a sequence.")
    elif verdict.matches and steps > 1:
        short = f" The model or {_limit(plan)} allows no more on these inputs." if steps < STEPS else ""
        notes.append(f"A sequence matches too, with its state, over {counted(steps, 'step')}.{short}")
    if plan.cache and not verdict.matches:
        notes.append(
            "With a fixed cache, the node at fault is not looked for. To find it, partition without --cache, with "
            "each size fixed by --dim, and verify that bundle."
        )
    first = verdict.differences[0] if verdict.differences else {}
    atol = verdict.criteria.user.atol or 0
    if tiny := [name for name, each in first.items() if each.passed and each.max_error and 0 < each.peak <= atol]:
        notes.append(f"The model's {listed(tiny)} is smaller than atol here, so zeros would pass. Give a lower --atol.")
    cuts = sorted({each.name for each in plan.tensors if each.role == "internal" and each.dtype == "float16"})
    if cuts and not verdict.matches:
        notes.append(
            f"The plan cuts at float16 ({listed(cuts, 3)}). The CPU provider computes in float32 between such "
            "operators, so a cut rounds, and overflows above 65504, where the whole model may not."
        )
    unranked = [name for name, each in first.items() if each.top_k is None]
    if verdict.criteria.gates.min_top_k and unranked:
        notes.append(f"--min-top-k was not checked for {listed(unranked)}, which has no rows longer than --top-k.")
    return notes
