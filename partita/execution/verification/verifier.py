"""Runs a bundle and the whole model on the same inputs, and finds the piece at fault where they differ.

To find it, each piece is run on the whole model's own tensors. An error then shows in the piece that makes it,
however small it is there, and in no piece after it.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from partita.basics.errors import InputError, PartitaError, RunError, listed, quoted
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted
from partita.bundles.bundle import Bundle
from partita.execution.context_nodes import check_contained
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.editable_model import EditableModel
from partita.execution.engine import EngineOptions
from partita.execution.loaded_piece import LoadedPiece, check_runnable, piece_title
from partita.execution.local_engine import local_engine
from partita.execution.piece_settings import PieceSettings, piece_settings
from partita.execution.run_settings import check_compiled, planned_runtimes
from partita.execution.variant_picker import VariantPicker
from partita.execution.verification.criteria import DEFAULT_TOP_K, Criteria, criteria_for
from partita.execution.verification.findings import Culprit, VerifyResult
from partita.execution.verification.later_steps import STEPS, Step, outputs_of_sequence, steps_of_model, with_state
from partita.execution.verification.reproduction import save_reproduction
from partita.execution.verification.whole_model import WholeModel
from partita.planning.plan import Plan
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.comparison.gates import AccuracyGates
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Fuser, Runtime
from partita.runtime.sessions import run_options
from partita.runtime.value_text import form_of
from partita.runtime.values import for_python, for_session

_AMPLIFIED = "Given the whole model's own tensors, each piece is within tolerance: the model amplifies small errors."


@dataclass(frozen=True)
class VerifyOptions:
    inputs: Mapping[str, Any] | None = None
    fuser: Fuser | None = None
    """For both sides. Without it, the whole model has none."""
    rtol: float | None = None
    atol: float | None = None
    gates: AccuracyGates = field(default_factory=AccuracyGates)
    top_k: int = DEFAULT_TOP_K
    provider_option: ProviderOption = ()
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    save_repro: Path | None = None


def verify_bundle(
    bundle: Bundle, model: Path, options: VerifyOptions, progress: Progress = no_progress
) -> VerifyResult:
    """Given inputs check the variant that they fit, and made-up ones every other."""
    if not bundle.plan.variants:
        return _verified(bundle, model, options, progress)
    fitting = None if options.inputs is None else VariantPicker(bundle.plan).pick(options.inputs)
    results: dict[str, VerifyResult] = {}
    for number, (name, variant) in enumerate(bundle.by_variant().items()):
        is_saved = any(each.culprit for each in results.values())
        inputs = options.inputs if number == fitting else None
        own = replace(options, inputs=inputs, save_repro=None if is_saved else options.save_repro)
        try:
            results[name] = _verified(variant, model, own, progress)
        except InputError as error:
            if fitting is None or error.code != "inputs-needed":
                raise
    shown = min(results.values(), key=lambda each: each.passed)
    warnings = list(dict.fromkeys(warning for each in results.values() for warning in each.warnings))
    if skipped := [each.name for each in bundle.plan.variants if each.name not in results]:
        warnings.append(f"Not checked, since the model fails on made-up inputs: {listed(skipped)}. Give each --inputs.")
    return shown.model_copy(update={"variants": results, "warnings": warnings})


def _verified(bundle: Bundle, model: Path, options: VerifyOptions, progress: Progress) -> VerifyResult:
    """On the CPU it never holds both the model and the pieces, so it needs about the memory of the model."""
    plan = bundle.plan
    check_runnable(plan)
    runtimes = planned_runtimes(plan, options.fuser, options.provider_option)
    real = [runtime for runtime in runtimes.values() if not runtime.is_cpu]
    if not real:
        # A cut changes what is fused. Without fusion, the pieces and the model run the same kernels.
        runtimes = planned_runtimes(plan, options.fuser or "none", options.provider_option)
    check_compiled(plan.instances, runtimes)
    progress("running the model", None)
    file = EditableModel(model)
    random_operators = file.seed()
    whole = WholeModel(file, plan, Runtime(fuser=options.fuser or "none"), options.custom_ops)
    feed = whole.feed(with_state(plan, options.inputs))
    if random_operators and options.inputs is None:
        # Trying inputs drew random numbers. The pieces will draw their first.
        del whole
        whole = WholeModel(file, plan, Runtime(fuser=options.fuser or "none"), options.custom_ops)
    del file
    wanted = whole.run(feed)
    has_steps = plan.state and not random_operators
    steps = steps_of_model(whole, plan, Step(feed, wanted), options.inputs is None) if has_steps else []
    del whole
    criteria, notes = criteria_for(plan, runtimes, wanted, options.rtol, options.atol, options.gates, options.top_k)
    if random_operators:
        notes.append(
            f"The model is random ({', '.join(random_operators)}): its outputs differ from run to run. "
            "For this check, the model and the pieces were given the same seed."
        )
    walk = _Walk(bundle, options, runtimes, bool(random_operators), progress)
    fault = None
    try:
        got = walk.outputs_as_run(feed) if real and not random_operators else walk.outputs(feed)
        outputs = {name: criteria.judge(name, got[name], wanted[name]) for name in plan.outputs}
        if steps and all(difference.passed for difference in outputs.values()):
            for number, (step, got) in enumerate(zip(steps, walk.outputs_of_steps(steps), strict=True), 1):
                later = {name: criteria.judge(name, got[name], step.wanted[name]) for name in plan.outputs}
                if not all(difference.passed for difference in later.values()):
                    (feed, wanted), outputs = step, later
                    notes.append(f"The difference is in step {number} of a sequence.")
                    break
            else:
                short = " The model or --up-to allows no more on these inputs." * (len(steps) < STEPS)
                notes.append(f"A sequence matches too, with its state, over {counted(len(steps), 'step')}.{short}")
    except _PieceFailedError as error:
        fault, outputs = error.culprit, {}
    notes += _blind_spots(outputs, criteria)
    changed = bundle.changed_files()
    passed = not fault and not changed and all(difference.passed for difference in outputs.values())
    culprit = None
    if not passed:
        progress("finding the cause", None)
        culprit = _find_culprit(walk, model, feed, wanted, criteria, changed) or fault
        if not fault and not changed:
            notes += _sensitivity(_whole(model, plan, options), feed, wanted, criteria)
    if culprit and options.save_repro:
        save_reproduction(bundle, culprit, options.save_repro)
        culprit = culprit.model_copy(update={"reproduction": str(options.save_repro)})
    declined = list(walk.declined)
    return VerifyResult(
        passed=passed and not any(each.strict for each in declined),
        outputs=outputs,
        tolerance=criteria.tolerance,
        accuracy_gates=criteria.gates,
        top_k=criteria.top_k,
        fuser=real[0].fuser if real else options.fuser or "none",
        declined=declined,
        warnings=fallback_messages([each for each in declined if not each.strict]),
        made_up_inputs=options.inputs is None,
        inputs={name: form_of(value) for name, value in feed.items()},
        random_operators=random_operators,
        changed_files=changed,
        notes=notes,
        culprit=culprit,
    )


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


class _PieceFailedError(Exception):
    def __init__(self, culprit: Culprit) -> None:
        self.culprit = culprit


_Inspector = Callable[[int, dict[str, Any], dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class _Walk:
    """Runs the pieces in the listed order, loading one at a time."""

    bundle: Bundle
    options: VerifyOptions
    runtimes: dict[str, Runtime]
    seeded: bool
    progress: Progress
    declined: dict[Declined, None] = field(default_factory=dict)
    """Those of the pieces that it has loaded."""

    def outputs_as_run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """By the executor's own engine, where tensors stay on their devices."""
        plan = self.bundle.plan
        self.progress("running the pieces", None)
        options = EngineOptions(self.runtimes, True, plan.in_flight, self.options.custom_ops, None)
        try:
            with closing(local_engine(self.bundle, options)) as engine:
                self.declined.update(dict.fromkeys(engine.declined))
                return dict(
                    zip(plan.outputs, engine.run([feed[name] for name in plan.inputs], 0, 1, None), strict=True)
                )
        except RunError as error:
            fault = error
        # This names the piece, with its inputs, unless the fault shows only with all pieces loaded.
        self.outputs(feed)
        raise fault

    def outputs_of_steps(self, steps: list[Step]) -> list[dict[str, Any]]:
        self.progress("running a sequence", None)
        options = EngineOptions(self.runtimes, False, 1, self.options.custom_ops, None)
        try:
            with closing(local_engine(self.bundle, options)) as engine:
                return outputs_of_sequence(engine, self.bundle.plan, steps)
        except RunError:
            # This names the piece, with its inputs.
            for step in steps[1:]:
                self.outputs(step.feed)
            raise

    def outputs(self, feed: Mapping[str, Any], inspect: _Inspector | None = None) -> dict[str, Any]:
        """`inspect` sees each subgraph's number, inputs and outputs, and returns the outputs to go on with."""
        plan = self.bundle.plan
        values = {-position - 1: feed[name] for position, name in enumerate(plan.inputs)}
        readers = Counter(index for subgraph in plan.subgraphs for index in subgraph.input_indexes)
        outputs = {}
        for number, subgraph in enumerate(plan.subgraphs):
            self.progress("running the pieces", number / len(plan.subgraphs))
            given = [values[index] for index in subgraph.input_indexes]
            named = dict(zip(subgraph.input_names, given, strict=True))
            try:
                # The model's thread count: a sum may round differently under another.
                piece = self._piece(number, self.runtimes[subgraph.device].model_copy(update={"threads": None}))
                self.declined.update(dict.fromkeys(piece.declined))
                results = piece.run([for_session(value) for value in given], run_options())
                del piece
            except RunError as error:
                raise _PieceFailedError(self.culprit(number, message=str(error), inputs=named)) from None
            made: Mapping[str, Any] = dict(zip(subgraph.output_names, map(for_python, results), strict=True))
            made = inspect(number, named, dict(made)) if inspect else made
            for name, index in zip(subgraph.output_names, subgraph.output_indexes, strict=True):
                if index < 0:
                    outputs[plan.outputs[-index - 1]] = made[name]
                else:
                    values[index] = made[name]
            readers.subtract(subgraph.input_indexes)
            for index in subgraph.input_indexes:
                if not readers[index]:
                    values.pop(index, None)
        return outputs

    def culprit(self, number: int, **facts: Any) -> Culprit:
        subgraph = self.bundle.plan.subgraphs[number]
        return Culprit(subgraph=number, file=subgraph.file, device=subgraph.device, **facts)

    def _piece(self, number: int, runtime: Runtime) -> LoadedPiece:
        subgraph = self.bundle.plan.subgraphs[number]
        path = self.bundle.folder / str(subgraph.file)
        source: Path | bytes = path
        adjust = None
        if self.seeded:
            try:
                check_contained(path, subgraph.data_files)
                file = EditableModel(path)
            except InputError as error:
                raise RunError("piece-load-failed", f"Can't load {piece_title(number, subgraph)}: {error}") from None
            if file.seed():
                source, adjust = file.proto.SerializeToString(), file.point_to_data
        slow_fusions = self._settings[number].slow_fusions
        return LoadedPiece(number, subgraph, source, runtime, self.options.custom_ops, adjust, None, slow_fusions)

    @cached_property
    def _settings(self) -> list[PieceSettings]:
        return piece_settings(self.bundle.plan)


def _find_culprit(
    walk: _Walk,
    model: Path,
    feed: Mapping[str, Any],
    wanted: Mapping[str, Any],
    criteria: Criteria,
    changed: Sequence[str],
) -> Culprit | None:
    plan = walk.bundle.plan
    reference = {**wanted, **_tensors_at_cuts(model, plan, walk.options, feed)}
    suspects: dict[int, Culprit] = {}
    """The first subgraph under each kind of evidence. The lowest key is the strongest."""

    def inspect(number: int, inputs: dict[str, Any], made: dict[str, Any]) -> Mapping[str, Any]:
        subgraph = plan.subgraphs[number]
        expected = {name: reference[name] for name in made if name in reference}
        differences = {name: criteria.judge(name, made[name], value) for name, value in expected.items()}
        failing = [name for name, difference in differences.items() if not difference.passed]
        inexact = [name for name, difference in differences.items() if difference.max_error]
        altered = [name for name in (subgraph.file, *subgraph.data_files) if name in changed]
        title, blamed = piece_title(number, subgraph), partial(walk.culprit, number, inputs=inputs, expected=expected)
        if failing or inexact:
            name = (failing or inexact)[0]
            finding = f"The first difference is in {title}, at the tensor {quoted(name)}: {differences[name]}."
            strength = (0 if failing else 1) if altered else (2 if failing else 4)
            if strength == 4:
                finding += f" {_AMPLIFIED}"
            suspects.setdefault(strength, blamed(message=finding, tensor=name, max_error=differences[name].max_error))
        elif altered:
            finding = (
                f"These inputs show no difference in {title}, but its file {quoted(altered[0] or '')} was changed."
            )
            suspects.setdefault(3, blamed(message=finding))
        return made | expected

    try:
        walk.outputs(feed, inspect)
    except _PieceFailedError as error:
        suspects.setdefault(0 if not suspects else 2, error.culprit)
    return suspects[min(suspects)] if suspects else None


def _whole(model: Path, plan: Plan, options: VerifyOptions, exposed: Collection[str] = ()) -> WholeModel:
    """Loaded afresh, so that it draws its first random numbers again."""
    file = EditableModel(model)
    file.seed()
    file.expose(set(exposed))
    return WholeModel(file, plan, Runtime(fuser=options.fuser or "none"), options.custom_ops)


def _tensors_at_cuts(model: Path, plan: Plan, options: VerifyOptions, feed: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return _whole(model, plan, options, [name for each in plan.subgraphs for name in each.output_names]).run(feed)
    except PartitaError:
        # The model's own outputs still narrow it down.
        return {}


def _sensitivity(
    whole: WholeModel, feed: Mapping[str, Any], wanted: Mapping[str, Any], criteria: Criteria
) -> list[str]:
    """A note if the model fails against itself when its inputs move by one rounding step."""
    moved = {
        name: np.asarray(np.nextafter(value, 0))
        for name, value in feed.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    with suppress(PartitaError):
        for name, value in whole.run({**feed, **moved}).items():
            if not (difference := criteria.judge(name, value, wanted[name])).passed:
                return [
                    f"The whole model differs from itself when its inputs move by one rounding step ({quoted(name)}: "
                    f"{difference}). So its outputs can't show whether pieces that round differently are right."
                ]
    return []
