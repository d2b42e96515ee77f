"""Plans one model, which is read once, on many settings of its devices."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Unpack

from partita.analysis.gates.gate_options import Gates
from partita.analysis.sweeps.grid import Grid, Point, grid_of, settings_text
from partita.analysis.sweeps.sweep_options import Axes, SweepOptions
from partita.analysis.sweeps.sweep_page import sweep_html
from partita.analysis.sweeps.sweep_results import Sweep
from partita.analysis.sweeps.sweep_text import sweep_text
from partita.analysis.sweeps.sweeper import PointPlanner, sweep_grid
from partita.api.argument_types import AnyDevices, AnyModel, AnyPath
from partita.api.arguments import as_path, job, known_keywords, paths_among
from partita.api.keywords import AnyPartitioner, PartitionKeywords, parse_keywords, request_of
from partita.api.partition import check_gates_fit
from partita.api.request import PartitionRequest, planner_for
from partita.basics.errors import InputError, quoted
from partita.basics.output_files import atomic_file, check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.devices.spec import DeviceList
from partita.modelgraph.model import Model
from partita.planning.objective import Objective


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
    axes = parse_keywords(SweepOptions, {"vary": vary})["vary"]
    gates = parse_keywords(Gates, keywords, "The gates")
    page = None if out is None else as_path(out, "out")
    if page and page.suffix.lower() not in (".html", ".htm", ""):
        message = f"A sweep's page is HTML, and {quoted(str(out))} names another kind of file. Use .html, or --json."
        raise InputError("bad-out", message, "out")
    if page:
        check_out(page, paths_among(model, devices, *keywords.values()))
    # The file is opened first, so that a bad `out` fails before the work.
    with (
        atomic_file(page) if page else nullcontext() as file,
        request_of(model, devices, sweep_defaults(gates) | keywords, partitioner) as request,
    ):
        check_gates_fit(gates, request)
        result = sweep_request(request, axes, gates, progress)
        if file:
            file.write(sweep_html(result, "".join(path.name for path in paths_among(model))).encode())
    return result


def sweep_request(request: PartitionRequest, vary: Axes, gates: Gates, progress: Progress) -> SweepResult:
    grid = grid_of(vary, request.devices, request.costs)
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

    objective = Objective(request.options["objective"])
    return SweepResult(**dict(sweep_grid(grid, family_planner, request.partitioner, objective, gates, progress)))


def sweep_defaults(gates: Gates) -> dict[str, str]:
    """The options for which a sweep has its own defaults: greedy-first-support would leave a second instance idle."""
    is_about_period = gates["max_period_ms"] is not None and gates["max_latency_ms"] is None
    return {"partitioner": "cost-based", "objective": Objective.THROUGHPUT if is_about_period else Objective.LATENCY}


def _fixing(request: PartitionRequest, dims: Mapping[str, int | None]) -> PartitionRequest:
    """A varied dimension overrides --dim, as a varied field does the devices file. None leaves it open."""
    merged = {**request.options["dim"], **dims}
    fixed = {name: size for name, size in merged.items() if size is not None}
    return replace(request, options=request.options | {"dim": fixed})


def _read(request: PartitionRequest, grid: Grid, progress: Progress) -> Model:
    """Reads the model once, with the varied dimensions left open, and for every opset that any point has."""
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
