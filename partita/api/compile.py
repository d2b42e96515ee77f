"""Compiles a bundle's pieces for their chips, ahead of time."""

from collections.abc import Sequence

from partita.api.argument_types import AnyPath
from partita.api.arguments import as_path, job, paths_among
from partita.api.plan_id import result_id
from partita.basics.errors import printable
from partita.basics.output_files import check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted
from partita.basics.records import Result
from partita.bundles.bundle import bundle_paths, open_bundle
from partita.bundles.plan_file import PLAN_FILE
from partita.bundles.staged_output import staged_bundle
from partita.execution.compiler import compile_pieces
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.loaded_piece import check_runnable, check_unchanged
from partita.execution.run_settings import planned_runtimes
from partita.planning.plan import CompiledFor
from partita.runtime.provider_options import ProviderOption


class CompileResult(Result):
    out: str
    subgraphs: list[int]
    """The subgraphs whose pieces were compiled. The other pieces were copied."""
    devices: dict[str, CompiledFor]
    declined: list[Declined]
    warnings: list[str]

    def text(self) -> str:
        lines = [f"{name}: compiled for {target}." for name, target in self.devices.items()]
        lines.append(f"Wrote {self.out}, with {counted(len(self.subgraphs), 'compiled piece')}.")
        return "".join(f"{printable(line)}\n" for line in lines)


@job
def compile(  # noqa: A001
    bundle: AnyPath,
    out: AnyPath,
    *,
    separate_weights: bool = False,
    provider_option: ProviderOption = (),
    custom_ops: Sequence[AnyPath] = (),
    progress: Progress = no_progress,
) -> CompileResult:
    """Writes a copy of the bundle to `out`, in which each piece that its provider can compile is an EPContext model.

    On QNN, a piece's variants share one binary, unless `separate_weights` is set.
    """
    path, target, libraries = as_path(bundle, "bundle"), as_path(out, "out"), paths_among(custom_ops)
    with open_bundle(path) as opened:
        check_runnable(opened.plan)
        check_out(target, [*libraries, *bundle_paths(path, opened.plan)], folder=True)
        runtimes = planned_runtimes(opened.plan, None, provider_option)
        check_unchanged(opened)
        with staged_bundle(target) as folder:
            compiled = compile_pieces(opened, runtimes, libraries, folder, progress, separate_weights)
            plan = compiled.plan
            (folder / PLAN_FILE).write_bytes(plan.model_copy(update={"id": result_id(plan.id, plan)}).to_json())
    return CompileResult(
        out=str(target),
        subgraphs=compiled.subgraphs,
        devices={each.name: each.compiled for each in plan.instances if each.compiled},
        declined=compiled.declined,
        warnings=[*fallback_messages(compiled.declined), *compiled.warnings],
    )
