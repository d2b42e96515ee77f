"""Runs a bundle once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypedDict, Unpack

from partita.api.argument_types import AnyInputs, AnyPath
from partita.api.arguments import as_path, job, known_keywords, paths_among
from partita.basics.errors import InputError
from partita.basics.output_files import atomic_file, check_out
from partita.basics.progress import Progress, no_progress
from partita.bundles.bundle import bundle_paths, open_bundle
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.executor import Executor
from partita.execution.loaded_piece import check_runnable
from partita.execution.run_settings import EngineKind, ExecutorKind
from partita.feeds.original_form import original_form
from partita.feeds.variant_picker import VariantPicker
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Fuser
from partita.runtime.tensor_files import TensorFile, write_tensors
from partita.runtime.value_text import form_of


class ExecutorKeywords(TypedDict, total=False):
    """The keywords that are passed on to `Executor.open`."""

    fuser: Fuser | None
    executor: ExecutorKind
    custom_ops: Sequence[AnyPath]
    trace: AnyPath | None
    on_trace: Callable[[str], object]
    engine: EngineKind
    ray_address: str | None
    provider_option: ProviderOption


class Outputs(dict[str, Any]):
    """The model's outputs by name, with the nodes that providers left to the CPU."""

    declined: Sequence[Declined] = ()

    @property
    def warnings(self) -> list[str]:
        return fallback_messages(self.declined)

    def forms(self) -> dict[str, str]:
        """Each output's type and shape, in words."""
        return {name: form_of(value) for name, value in self.items()}


@job
def run(
    bundle: AnyPath,
    inputs: AnyInputs | None = None,
    *,
    out: AnyPath | None = None,
    progress: Progress = no_progress,
    **options: Unpack[ExecutorKeywords],
) -> Outputs:
    """The outputs by name, which are also saved to the .npz file `out` if that is given.

    It checks and loads the bundle on each call. To run many requests, use `Executor`.
    """
    path, target = as_path(bundle, "bundle"), None if out is None else as_path(out, "out")
    keywords = executor_keywords(options, path, inputs, out)
    with open_bundle(path) as opened:
        plan, original = opened.plan, original_form(opened.plan)
        check_runnable(plan)
        if target:
            check_out(target, [*paths_among(inputs, keywords.get("custom_ops")), *bundle_paths(path, plan)])
        feed = feed_of(inputs, original.inputs) or {}
        # Before the pieces load, which can take a while.
        VariantPicker(original).checked(feed)
        progress("running", None)
        with (
            atomic_file(target) if target else nullcontext() as file,
            Executor.open(opened.folder, **keywords) as executor,
        ):
            outputs = Outputs(executor.run(feed))
            outputs.declined = executor.declined
            if file:
                write_tensors(file, outputs)
    return outputs


def feed_of(inputs: AnyInputs | None, names: Sequence[str]) -> Mapping[str, Any] | None:
    if isinstance(inputs, Mapping | None):
        return inputs
    path = as_path(inputs, "inputs")
    return TensorFile(path, str(path), "inputs").values(names)


def executor_keywords(options: ExecutorKeywords, bundle: Path, *files: object) -> dict[str, Any]:
    """The keywords for `Executor.open`. The trace must overwrite none of `files`, which the job also uses."""
    keywords = dict.fromkeys(["on_trace", "on_warning"], lambda text: None) | known_keywords(options, ExecutorKeywords)
    if "trace" in keywords:
        trace = as_path(keywords["trace"], "trace")
        if any(other.resolve() == trace.resolve() for other in paths_among(*files)):
            raise InputError("bad-out", "--trace names a file that this command also uses. Give another.", "trace")
        check_out(trace, paths_among(bundle, keywords.get("custom_ops")), "trace")
    return keywords
