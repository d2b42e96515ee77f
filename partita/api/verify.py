"""Checks that a bundle gives the whole model's outputs."""

from collections.abc import Sequence

from partita.api.argument_types import AnyInputs, AnyModel, AnyPath
from partita.api.arguments import as_list, as_path, check_number, job, model_file, paths_among
from partita.api.run import feed_of
from partita.basics.errors import check_choice
from partita.basics.output_files import check_out
from partita.basics.progress import Progress, no_progress
from partita.bundles.bundle import bundle_paths, open_bundle
from partita.bundles.staged_output import check_replaceable
from partita.execution.run_settings import FUSERS
from partita.execution.verification.findings import VerifyResult
from partita.execution.verification.verifier import VerifyOptions, verify_bundle
from partita.runtime.runtime_settings import Fuser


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
        options = VerifyOptions(feed_of(inputs, plan.inputs), fuser, rtol, atol, as_list(custom_ops), repro)
        return verify_bundle(opened, whole, options, progress)
