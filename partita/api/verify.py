"""Checks that a bundle gives the whole model's outputs."""

from collections.abc import Sequence

from partita.api.accuracy_options import AccuracyOptions
from partita.api.argument_types import AnyInputs, AnyModel, AnyPath, AnySamples
from partita.api.arguments import as_list, as_path, check_number, job, model_file, paths_among
from partita.api.keywords import parse_keywords
from partita.api.run import feed_of
from partita.basics.errors import check_choice
from partita.basics.output_files import check_out
from partita.basics.progress import Progress, no_progress
from partita.bundles.bundle import bundle_paths, open_bundle
from partita.bundles.staged_output import check_replaceable
from partita.execution.run_settings import FUSERS
from partita.execution.verification.criteria import DEFAULT_TOP_K, UserCriteria
from partita.execution.verification.result import VerifyResult
from partita.execution.verification.verifier import VerifyOptions, verify_bundle
from partita.feeds.given_samples import checked_samples
from partita.feeds.original_form import original_form
from partita.runtime.comparison.gates import AccuracyGates
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Fuser


@job
def verify(
    bundle: AnyPath,
    model: AnyModel,
    inputs: AnyInputs | None = None,
    *,
    samples: AnySamples | None = None,
    fuser: Fuser | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    min_cosine: float | None = None,
    min_sqnr_db: float | None = None,
    min_top_k: float | None = None,
    top_k: int = DEFAULT_TOP_K,
    save_repro: AnyPath | None = None,
    custom_ops: Sequence[AnyPath] = (),
    provider_option: ProviderOption = (),
    progress: Progress = no_progress,
) -> VerifyResult:
    """Runs the pieces and the whole `model` on `inputs` and `samples`, or on made-up inputs.

    A difference makes `ok` false.
    """
    check_choice("fuser", fuser or "none", FUSERS)
    check_number(rtol or 0, "rtol")
    check_number(atol or 0, "atol")
    check_number(max_error or 0, "max_error")
    check_number(min_cosine or 0, "min_cosine", -1, 1)
    check_number(min_sqnr_db or 0, "min_sqnr_db")
    check_number(min_top_k or 0, "min_top_k", 0, 1)
    check_number(top_k, "top_k", 1)
    criteria = UserCriteria(rtol, atol, AccuracyGates(max_error, min_cosine, min_sqnr_db, min_top_k), int(top_k))
    path, repro = as_path(bundle, "bundle"), None if save_repro is None else as_path(save_repro, "save_repro")
    files = parse_keywords(AccuracyOptions, {} if samples is None else {"samples": samples})["samples"]
    with open_bundle(path) as opened, model_file(model) as whole:
        plan = original_form(opened.plan)
        if repro:
            check_out(
                repro,
                [*paths_among(inputs, samples, model), *bundle_paths(path, opened.plan)],
                "save_repro",
                folder=True,
            )
            check_replaceable(repro, "save_repro")
        feed = feed_of(inputs, plan.inputs)
        feeds = [] if feed is None else [("inputs", feed)]
        feeds += [(each.file.name, each.feed) for each in checked_samples(plan, files)]
        options = VerifyOptions(feeds, fuser, criteria, provider_option, as_list(custom_ops), repro)
        return verify_bundle(opened, whole, options, progress)
