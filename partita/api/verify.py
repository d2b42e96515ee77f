"""Checks that a bundle gives the whole model's outputs."""

from collections.abc import Sequence

from partita.api.arguments import (
    AnyInputs,
    AnyModel,
    AnyPath,
    as_list,
    as_path,
    check_number,
    job,
    model_file,
    paths_among,
)
from partita.api.result import Result
from partita.api.run import feed_of
from partita.basics.errors import check_choice, listed, printable
from partita.basics.output_files import check_out
from partita.basics.progress import Progress, no_progress
from partita.bundles.bundle import bundle_paths, open_bundle
from partita.bundles.staged_output import check_replaceable
from partita.execution.run_settings import FUSERS
from partita.execution.verification.differences import Tolerance, ValueDifference, form_of, named_forms
from partita.execution.verification.reproduction import save_reproduction
from partita.execution.verification.verifier import VerifyOptions, verify_bundle
from partita.planning.plan import Record
from partita.runtime.runtime_settings import Fuser

_MOST_ROWS = 12


class PieceAtFault(Record):
    subgraph: int
    file: str | None
    device: str
    tensor: str | None
    max_error: float | None
    message: str
    reproduction: str | None


class VerifyResult(Result):
    passed: bool
    outputs: dict[str, ValueDifference]
    """Empty if a piece failed."""
    tolerance: Tolerance
    fuser: Fuser
    made_up_inputs: bool
    inputs: dict[str, str]
    random_operators: Sequence[str]
    changed_files: Sequence[str]
    notes: Sequence[str]
    culprit: PieceAtFault | None

    @property
    def ok(self) -> bool:
        return self.passed

    def text(self) -> str:
        if self.passed:
            lines = ["OK: the pieces match the whole model."]
        elif self.outputs and all(each.passed for each in self.outputs.values()):
            lines = ["FAILED: the outputs match, but the bundle is not as it was written."]
        else:
            lines = ["FAILED: the pieces don't give the whole model's outputs."]
        worst_first = sorted(self.outputs.items(), key=lambda item: (item[1].passed, -item[1].max_error))
        lines += [f"  {printable(name)}: {difference}" for name, difference in worst_first[:_MOST_ROWS]]
        if len(worst_first) > _MOST_ROWS:
            lines.append(f"  and {len(worst_first) - _MOST_ROWS} more outputs")
        if self.culprit:
            lines.append(self.culprit.message)
        if self.changed_files:
            lines.append(f"Changed since the bundle was written: {listed(self.changed_files)}.")
        if self.culprit and (saved := self.culprit.reproduction):
            lines.append(f"Saved that piece with inputs.npz and expected.npz in {printable(saved)}.")
        elif self.culprit:
            lines.append("Add --save-repro DIR to save that piece with its inputs.")
        if self.made_up_inputs and self.inputs:
            lines.append(f"Made-up inputs: {named_forms(self.inputs)}.")
        bounds = self.tolerance
        lines.append(f"Tolerance: rtol {bounds.rtol:g}, atol {bounds.atol:g}. Optimization level: {self.fuser}.")
        return "\n".join([*lines, *self.notes, ""])


@job
def verify(
    bundle: AnyPath,
    model: AnyModel,
    inputs: AnyInputs | None = None,
    *,
    fuser: Fuser = "none",
    rtol: float | None = None,
    atol: float | None = None,
    save_repro: AnyPath | None = None,
    custom_ops: Sequence[AnyPath] = (),
    progress: Progress = no_progress,
) -> VerifyResult:
    """Runs the pieces and the whole `model` on `inputs`, or on made-up ones. A difference makes `ok` false."""
    check_choice("fuser", fuser, FUSERS)
    check_number(rtol or 0, "rtol")
    check_number(atol or 0, "atol")
    path, repro = as_path(bundle, "bundle"), None if save_repro is None else as_path(save_repro, "save_repro")
    with open_bundle(path) as opened, model_file(model) as whole:
        plan = opened.plan
        if repro:
            check_out(repro, [*paths_among(inputs, model), *bundle_paths(path, plan)], "save_repro", folder=True)
            check_replaceable(repro, "save_repro")
        options = VerifyOptions(feed_of(inputs, plan.inputs), fuser, rtol, atol, as_list(custom_ops))
        found = verify_bundle(opened, whole, options, progress)
        if (culprit := found.culprit) and repro:
            save_reproduction(opened, culprit, repro)
    at_fault = culprit and PieceAtFault(
        subgraph=culprit.subgraph,
        file=plan.subgraphs[culprit.subgraph].file,
        device=plan.subgraphs[culprit.subgraph].device,
        tensor=culprit.tensor,
        max_error=culprit.difference.max_error if culprit.difference else None,
        message=culprit.finding,
        reproduction=str(repro) if repro else None,
    )
    forms = {name: form_of(value) for name, value in found.feed.items()}
    return VerifyResult(**vars(found) | {"culprit": at_fault}, fuser=fuser, made_up_inputs=inputs is None, inputs=forms)
