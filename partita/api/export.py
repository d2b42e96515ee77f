"""Exports a bundle for a stock runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from partita.api.accuracy_options import AccuracyOptions
from partita.api.argument_types import AnyPath, AnySamples
from partita.api.arguments import as_path, job, paths_among
from partita.api.keywords import parse_keywords
from partita.basics.errors import InputError, check_choice, listed, printable, quoted
from partita.basics.output_files import check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.bundles.bundle import bundle_paths, open_bundle
from partita.execution.loaded_piece import check_runnable, check_unchanged
from partita.execution.run_settings import engine_options
from partita.exporting.genai.config import CONFIG_FILE
from partita.exporting.genai.genai_export import export_genai
from partita.exporting.onnx_export import export_onnx
from partita.exporting.staging import session_name
from partita.feeds.given_samples import checked_samples
from partita.feeds.original_form import original_form
from partita.feeds.part_feeds import is_of_whole_model
from partita.runtime.provider_options import ProviderOption
from partita.runtime.sessions import ort

ExportFormat = Literal["onnx", "genai"]


class ExportResult(Result):
    out: str
    session_file: str
    """The path of the file with the session's settings, or of `genai_config.json`."""
    files: list[str]
    """The name of each file that the app needs. They are all beside `session_file`."""
    devices: dict[str, str]
    """The provider that runs each instance's nodes."""
    min_onnxruntime: str
    """The oldest onnxruntime that has the model's opset, kernels and settings. It may still have faults."""
    checked_on: str
    """The version of onnxruntime that ran the export."""
    warnings: list[str]

    def text(self) -> str:
        lines = [f"{name}: runs on {provider}." for name, provider in self.devices.items()]
        lines.append(f"On onnxruntime {self.checked_on}, the placement and the outputs are the bundle's.")
        lines.append(f"It needs at least onnxruntime {self.min_onnxruntime}.")
        lines.append(f"Wrote {listed(self.files, 8)}.")
        return "".join(f"{printable(line)}\n" for line in lines)


@job
def export(
    bundle: AnyPath,
    out: AnyPath,
    *,
    format: ExportFormat = "onnx",  # noqa: A002
    model_dir: AnyPath | None = None,
    samples: AnySamples | None = None,
    provider_option: ProviderOption = (),
    custom_ops: Sequence[AnyPath] = (),
    progress: Progress = no_progress,
) -> ExportResult:
    """Joins the bundle into one model, `out`, which a stock session runs with the settings in `NAME.session.json`.

    It writes nothing unless that session keeps the plan's placement, and gives the bundle's outputs for `samples` or
    for made-up inputs.

    With the format `genai`, `out` is a folder that onnxruntime-genai runs. The bundle is a decoder's, and `model_dir`
    has its config.json and tokenizer.
    """
    path, target, libraries = as_path(bundle, "bundle"), as_path(out, "out"), paths_among(custom_ops)
    source = None if model_dir is None else as_path(model_dir, "model_dir")
    _check_format(format, source, target)
    files = parse_keywords(AccuracyOptions, {} if samples is None else {"samples": samples})["samples"]
    with open_bundle(path) as opened:
        plan = opened.plan
        check_runnable(plan)
        check_out(target, [*libraries, *bundle_paths(path, plan)], folder=source is not None)
        options = engine_options(plan, custom_ops=libraries, provider_option=provider_option)
        given = checked_samples(original_form(plan), files)
        if any(is_of_whole_model(plan, each.feed) for each in given):
            message = f"The export is of a part of the model, so its samples must hold {listed(plan.inputs)}."
            raise InputError("bad-input", message, "samples")
        check_unchanged(opened)
        if source is not None:
            folder = export_genai(opened, source, target, options, given, progress)
            return ExportResult(
                out=str(target),
                session_file=str(target / CONFIG_FILE),
                files=folder.files,
                devices=folder.providers,
                min_onnxruntime=folder.min_onnxruntime,
                checked_on=ort.__version__,
                warnings=folder.warnings,
            )
        exported = export_onnx(opened, target, options, given, progress)
    return ExportResult(
        out=str(target),
        session_file=str(target.with_name(session_name(target))),
        files=[*exported.session.sha256, session_name(target)],
        devices=exported.providers,
        min_onnxruntime=exported.session.min_onnxruntime,
        checked_on=ort.__version__,
        warnings=exported.warnings,
    )


def _check_format(chosen: str, model_dir: Path | None, out: Path) -> None:
    check_choice("format", chosen, get_args(ExportFormat))
    if chosen == "genai" and model_dir is None:
        message = "--format genai needs --model-dir: the folder with the model's config.json and tokenizer."
        raise InputError("bad-option", message, "model_dir")
    if chosen == "onnx" and model_dir is not None:
        raise InputError(
            "bad-option", "--model-dir is only for --format genai. Add that, or leave it out.", "model_dir"
        )
    if chosen == "onnx" and out.suffix != ".onnx":
        raise InputError("bad-out", f"--out should end in .onnx, and {quoted(str(out))} doesn't.", "out")
