"""Checks that a bundle, run as `partita run` runs it, gives the whole model's outputs, and reports on each variant.

The whole model and the pieces are never loaded at the same time, so a check needs about the memory of the model.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from partita.basics.errors import InputError, PartitaError, listed, quoted
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted
from partita.bundles.bundle import Bundle
from partita.execution.declined_nodes import fallback_messages
from partita.execution.loaded_piece import check_runnable
from partita.execution.run_settings import check_compiled, engine_options
from partita.execution.variant_picker import VariantPicker
from partita.execution.verification.bundle_check import BundleCheck, Verdict
from partita.execution.verification.criteria import Criteria, UserCriteria
from partita.execution.verification.expected import Expected
from partita.execution.verification.later_steps import STEPS
from partita.execution.verification.reproduction import save_reproduction
from partita.execution.verification.result import VerifyResult
from partita.execution.verification.whole_model import Sample, WholeModel
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Fuser
from partita.runtime.value_text import form_of


@dataclass(frozen=True)
class VerifyOptions:
    inputs: Mapping[str, Any] | None = None
    fuser: Fuser | None = None
    """The optimization level of both sides. Without it, each piece has its device's, and the whole model has none."""
    criteria: UserCriteria = field(default_factory=UserCriteria)
    provider_option: ProviderOption = ()
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    save_repro: Path | None = None


def verify_bundle(
    bundle: Bundle, model: Path, options: VerifyOptions, progress: Progress = no_progress
) -> VerifyResult:
    """Given inputs check the variant that they fit, and made-up ones every other."""
    check_runnable(bundle.plan)
    fitting = None if options.inputs is None else VariantPicker(bundle.plan).pick(options.inputs)
    results: dict[str, VerifyResult] = {}
    skipped = []
    for number, (name, variant) in enumerate(bundle.by_variant().items()):
        is_saved = any(each.culprit for each in results.values())
        inputs = options.inputs if number == fitting else None
        own = replace(options, inputs=inputs, save_repro=None if is_saved else options.save_repro)
        try:
            results[name] = _verify_variant(variant, model, own, progress)
        except InputError as error:
            if fitting is None or error.code != "inputs-needed":
                raise
            skipped.append(name)
    shown = min(results.values(), key=lambda each: each.passed)
    warnings = list(dict.fromkeys(warning for each in results.values() for warning in each.warnings))
    if skipped:
        warnings.append(f"Not checked, since the model fails on made-up inputs: {listed(skipped)}. Give each --inputs.")
    named = {name: result for name, result in results.items() if name}
    return shown.model_copy(update={"variants": named, "warnings": warnings})


def _verify_variant(bundle: Bundle, model: Path, options: VerifyOptions, progress: Progress) -> VerifyResult:
    plan = bundle.plan
    as_run = engine_options(
        plan, fuser=options.fuser, custom_ops=options.custom_ops, provider_option=options.provider_option
    )
    check_compiled(plan.instances, as_run.runtimes)
    progress("running the model", None)
    expected = Expected(model, plan, options.inputs, options.fuser or "none", options.custom_ops)
    as_run = replace(as_run, is_seeded=bool(expected.random_operators))
    changed_files = bundle.changed_files()
    check = BundleCheck(bundle, expected, options.criteria, changed_files, progress)
    runtimes = as_run.runtimes.values()
    is_on_cpu = all(runtime.is_cpu for runtime in runtimes)
    if is_on_cpu and options.fuser is None and any(runtime.fuser != "none" for runtime in runtimes):
        verdict = check.allowing_for_optimization(as_run)
    else:
        verdict = check.once(as_run)
    run, criteria, culprit = verdict.run, verdict.criteria, verdict.culprit
    sample = expected.samples[verdict.sample]
    notes = [*criteria.notes, *verdict.notes, *_notes(expected, verdict), *_blind_spots(verdict.differences, criteria)]
    if run.error and not (culprit and culprit.message == run.error):
        notes.append(run.error)
    if not (verdict.passed or run.error or changed_files):
        notes += _sensitivity(expected.load(), sample, criteria)
    if culprit and options.save_repro:
        save_reproduction(bundle, culprit, options.save_repro)
        culprit = culprit.model_copy(update={"reproduction": str(options.save_repro)})
    accelerators_first = sorted(run.options.runtimes.values(), key=lambda runtime: runtime.is_cpu)
    return VerifyResult(
        passed=verdict.passed and not changed_files and not any(each.strict for each in run.declined),
        outputs=verdict.differences,
        tolerance=criteria.tolerance,
        accuracy_gates=criteria.gates,
        top_k=criteria.top_k,
        fuser=accelerators_first[0].fuser if accelerators_first else options.fuser or "default",
        declined=run.declined,
        warnings=fallback_messages([each for each in run.declined if not each.strict]),
        made_up_inputs=options.inputs is None,
        inputs={name: form_of(value) for name, value in sample.feed.items()},
        random_operators=expected.random_operators,
        changed_files=changed_files,
        notes=notes,
        culprit=culprit,
    )


def _notes(expected: Expected, verdict: Verdict) -> list[str]:
    notes = []
    if expected.random_operators:
        notes.append(
            f"The model is random ({', '.join(expected.random_operators)}): its outputs differ from run to run. "
            "For this check, the model and the pieces were given the same seed."
        )
    if verdict.sample:
        notes.append(f"The difference is in step {verdict.sample} of a sequence.")
    elif verdict.passed and expected.steps:
        short = " The model or --up-to allows no more on these inputs." if len(expected.steps) < STEPS else ""
        notes.append(f"A sequence matches too, with its state, over {counted(len(expected.steps), 'step')}.{short}")
    return notes


def _blind_spots(outputs: Mapping[str, ValueDifference], criteria: Criteria) -> list[str]:
    """Notes on the outputs that a wrong piece could match too."""
    notes, tolerance = [], criteria.tolerance
    if criteria.gates.min_top_k and (short := [name for name, each in outputs.items() if each.top_k is None]):
        notes.append(f"--min-top-k was not checked for {listed(short)}, which has no rows longer than --top-k.")
    if blind := [name for name, each in outputs.items() if each.elements and not each.finite]:
        notes.append(f"The model's {listed(blind)} is all NaN or infinite, which shows little. Try other --inputs.")
    tiny = [name for name, each in outputs.items() if each.passed and each.max_error and each.peak <= tolerance.atol]
    if tiny and not (tolerance.scaled or criteria.needs_gates):
        notes.append(f"The model's {listed(tiny)} is smaller than atol here, so zeros would pass. Give a lower --atol.")
    return notes


def _sensitivity(whole: WholeModel, sample: Sample, criteria: Criteria) -> list[str]:
    """A note if the model fails against itself when its inputs move by one rounding step."""
    moved = {
        name: np.asarray(np.nextafter(value, 0))
        for name, value in sample.feed.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    with suppress(PartitaError):
        for name, value in whole.run({**sample.feed, **moved}).items():
            if not (difference := criteria.compare(name, value, sample.wanted[name])).passed:
                return [
                    f"The whole model differs from itself when its inputs move by one rounding step ({quoted(name)}: "
                    f"{difference}). So its outputs can't show whether pieces that round differently are right."
                ]
    return []
