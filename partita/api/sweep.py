"""One model, which is read once, on many settings of its devices."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Unpack

from partita.analysis.gates.gate_checks import Gates
from partita.analysis.sweeps.grid import Grid, Point, SweepOptions, grid_of, settings_text
from partita.analysis.sweeps.sweep_page import sweep_html
from partita.analysis.sweeps.sweep_results import Sweep
from partita.analysis.sweeps.sweep_text import sweep_text
from partita.analysis.sweeps.sweeper import PointPlanner, sweep_grid
from partita.api.argument_types import AnyDevices, AnyModel, AnyPath
from partita.api.arguments import as_json, as_path, job, known_keywords, paths_among
from partita.api.keywords import AnyPartitioner, request_of
from partita.api.partition import PartitionKeywords, gates_of
from partita.api.request import PartitionRequest, planner_for
from partita.basics.errors import InputError, quoted
from partita.basics.output_files import atomic_file, check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.basics.validation import validated
from partita.devices.spec import DeviceList
from partita.modelgraph.model import Model
from partita.planning.objective import Objective
from partita.planning.plan import Plan


class SweepResult(Sweep, Result):
    def text(self) -> str:
        return sweep_text(self)


@job
def sweep(
    model: AnyModel,
    devices: AnyDevices,
    *,
    vary: Mapping[str, Any] | Sequence[str],
    partitioner: AnyPartitioner | None = None,
    out: AnyPath | None = None,
    progress: Progress = no_progress,
    **options: Unpack[PartitionKeywords],
) -> SweepResult:
    """Plans `model` for every combination of the values in `vary`, such as `{"npu.count": [1, 2, 4]}`.

    The options and gates are those of `partition`, but the default partitioner is cost-based, and the default objective
    is throughput if `max_period_ms` is the only limit on time. `out` is an HTML file to write, with a plot.
    """
    keywords = known_keywords(options, PartitionKeywords)
    texts = validated(SweepOptions, {"vary": json.loads(as_json(vary, "vary"))}, None, "The options").vary
    page = None if out is None else as_path(out, "out")
    if page and page.suffix.lower() not in (".html", ".htm", ""):
        message = f"A sweep's page is HTML, and {quoted(str(out))} names another kind of file. Use .html, or --json."
        raise InputError("bad-out", message, "out")
    if page:
        check_out(page, paths_among(model, devices, *keywords.values()))
    # The file is opened first, so that a bad `out` fails before the work.
    with (
        atomic_file(page) if page else nullcontext() as file,
        request_of(model, devices, keywords, partitioner) as request,
    ):
        result = sweep_request(request, texts, *gates_of(request, keywords), progress)
        if file:
            file.write(sweep_html(result, "".join(path.name for path in paths_among(model))).encode())
    return result


def sweep_request(
    request: PartitionRequest, vary: Sequence[str], gates: Gates, baseline: Plan | None, progress: Progress
) -> SweepResult:
    grid = grid_of(vary, request.devices, request.costs)
    request = _with_defaults(request, gates)
    request.partitioner()
    model = _read(request, grid, progress)
    # Sizes that don't fit the model are refused before any search.
    models = {tuple(grid.dims(family[0]).values()): family[0] for family in grid.families()}
    sized = {sizes: _sized(model, grid, point, progress) for sizes, point in models.items()}

    @contextmanager
    def family_planner(strongest: Point) -> Iterator[PointPlanner]:
        dims = grid.dims(strongest)
        shared = replace(_fixing(request, dims), devices=grid.devices_at(strongest))
        with planner_for(shared, sized[tuple(dims.values())], progress) as plan_with:
            yield lambda point, start: plan_with(replace(shared, devices=grid.devices_at(point)), start, no_progress)

    objective = request.options.objective
    return SweepResult(
        **dict(sweep_grid(grid, family_planner, request.partitioner, objective, gates, baseline, progress))
    )


def _with_defaults(request: PartitionRequest, gates: Gates) -> PartitionRequest:
    """greedy-first-support ignores speeds, and leaves a second instance idle."""
    is_about_period = gates.max_period_ms is not None and gates.max_latency_ms is None
    objective = Objective.THROUGHPUT if is_about_period else Objective.LATENCY
    defaults = {"partitioner": "cost-based", "objective": objective}
    unset = {name: value for name, value in defaults.items() if name not in request.options.model_fields_set}
    return replace(request, options=request.options.model_copy(update=unset))


def _fixing(request: PartitionRequest, dims: Mapping[str, int | None]) -> PartitionRequest:
    """A varied dimension overrides --dim, as a varied field does the devices file. None leaves it open."""
    kept = [text for text in request.options.dim if text.rpartition("=")[0].strip() not in dims]
    fixed = [f"{name}={size}" for name, size in dims.items() if size is not None]
    return replace(request, options=request.options.model_copy(update={"dim": [*kept, *fixed]}))


def _read(request: PartitionRequest, grid: Grid, progress: Progress) -> Model:
    """With the varied dimensions open, and for each opset that any point has."""
    firsts = [grid.devices_at(family[0]).devices for family in grid.families()]
    by_target = {(device.name, device.target): device for devices in firsts for device in devices}
    devices = DeviceList.model_construct(devices=list(by_target.values()))
    return replace(_fixing(request, dict.fromkeys(grid.dims(grid.points()[0]))), devices=devices).read(progress)


def _sized(model: Model, grid: Grid, point: Point, progress: Progress) -> Model:
    if not (dims := grid.dims(point)):
        return model
    if not model.graph.runnable:
        raise InputError("bad-option", "A JSON graph has no dimensions to vary. Vary a device's field.", "vary")
    progress("fixing the sizes", None)
    try:
        return model.with_dims(dims)
    except InputError as error:
        where = settings_text({f"dim.{name}": size for name, size in dims.items()})
        raise InputError(error.code, f"At {where}: {error.message}", "vary") from None
