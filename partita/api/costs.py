"""Makes a cost table from other tables, or from a profile of a real device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from partita.api.argument_types import AnyForm, AnyModel, AnyPath, AnyTable
from partita.api.arguments import as_list, as_path, job, known_keywords, paths_among
from partita.api.cost_options import CostOptions
from partita.api.keywords import parse_keywords, request_of
from partita.basics.errors import InputError, quoted
from partita.basics.output_files import atomic_file, check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.text_files import read_bytes
from partita.devices.cost_tables import CostTable
from partita.devices.table_builder import merge_tables, table_json
from partita.execution.profiler.profile_file import MAX_PROFILE_BYTES, read_runs
from partita.execution.profiler.trace_import import import_profile
from partita.modelgraph.input_options import InputKeywords


@job
def costs(
    tables: AnyTable | Sequence[AnyTable] = (),
    *,
    profile: AnyPath | None = None,
    model: "AnyModel | None" = None,
    kind: str | None = None,
    provider: str | None = None,
    out: AnyPath | None = None,
    progress: Progress = no_progress,
    **options: Unpack[InputKeywords[AnyForm]],
) -> CostTable:
    """Merges `tables`, keeping the fastest of each time; or imports a `profile` of `model` for devices of `kind`."""
    if target := None if out is None else as_path(out, "out"):
        check_out(target, paths_among(profile, model))
    if as_list(tables) and not (profile or model or kind or provider or options):
        table = merge_tables([_named_table(each) for each in as_list(tables)])
    elif not as_list(tables) and profile and model and kind is not None:
        runs = read_runs(read_bytes(as_path(profile, "profile"), "profile", MAX_PROFILE_BYTES))
        with request_of(model, [{"name": "profiled", "ops": "*"}], known_keywords(options, InputKeywords)) as request:
            graph = request.read(progress).graph
            if not (graph.runnable and isinstance(request.model, Path)):
                message = "onnxruntime runs no JSON graph. Give the ONNX model that it ran."
                raise InputError("not-runnable", message, "model")
            table = import_profile(graph, request.model, runs, kind, provider)
    else:
        raise InputError("bad-option", "Give either tables to merge, or a profile with its model and a kind.")
    if target:
        with atomic_file(target) as file:
            file.write(table_json(table))
    return table


def _named_table(given: AnyTable) -> CostTable:
    try:
        return parse_keywords(CostOptions, {"costs": [given]})["costs"][0]
    except InputError as error:
        names = "".join(f"{quoted(str(path))}: " for path in paths_among(given) if error.code != "unreadable-file")
        raise InputError(error.code, f"{names}{error}", error.field) from None
