"""Measures what a model's nodes and cuts cost on this machine."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Unpack

from pydantic import Field

from partita.api.argument_types import LONGEST_SECONDS, AnyDevices, AnyForm, AnyInputs, AnyModel, AnyPath
from partita.api.arguments import as_list, as_path, check_number, job, known_keywords, paths_among
from partita.api.keywords import request_of
from partita.api.options import CacheKeywords
from partita.api.request import variants_of
from partita.api.run import feed_of
from partita.basics.errors import InputError, listed, printable, quoted
from partita.basics.output_files import atomic_file, check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import duration
from partita.basics.records import Record, Result
from partita.basics.text_tables import text_table
from partita.devices.cost_tables import CostTable, StandIn
from partita.devices.spec import DeviceList, Link
from partita.devices.table_builder import merge_tables, table_json
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.profiler.measurement import DEFAULT_SECONDS, Measured, measure_costs
from partita.execution.profiler.profile_inputs import open_shapes
from partita.modelgraph.graph import Graph
from partita.modelgraph.input_options import InputKeywords
from partita.modelgraph.open_sizes import open_sizes
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores

_NOISY_SPREAD = 0.15
_STAND_INS = {
    "cpu": ("this machine's CPU", "Give it a runtime.provider that takes its nodes, or `cpu` if it is a CPU."),
    "simulator": ("a simulator", "Profile on the hardware, or use `partita costs import`."),
}


class ProfileKeywords(InputKeywords[AnyForm], CacheKeywords, total=False):
    """The options of `partition` that decide which nodes there are to time."""


class DeviceTimes(Record):
    runtime: Runtime
    whole_ms: float
    spread: float
    cut_ms: float
    pieces: int
    launch_ms: float
    link: Link
    stand_in: StandIn | None
    declined: list[Declined]


class ProfileResult(Result):
    table: CostTable = Field(exclude=True)
    """The cost table, which `partition` takes as `costs`."""
    out: str | None
    devices: dict[str, DeviceTimes]
    warnings: list[str]

    def text(self) -> str:
        rows = [["device", "threads", "whole model", "spread", "trial cut", "launch", "transfer"]]
        for name, each in self.devices.items():
            whole = [str(each.runtime.threads), duration(each.whole_ms), f"{each.spread:.0%}"]
            link = f"{1e3 * each.link.latency_ms:.1f} us, {each.link.gb_per_s:.4g} GB/s"
            rows.append(
                [name, *whole, f"{duration(each.cut_ms)} in {each.pieces}", f"{1e3 * each.launch_ms:.1f} us", link]
            )
        wrote = f"Wrote {printable(self.out)}. Plan with it by --costs.\n" if self.out else ""
        return f"{text_table(rows)}\n{wrote}"


@job
def profile(
    model: AnyModel,
    devices: AnyDevices,
    inputs: AnyInputs | None = None,
    *,
    out: AnyPath | None = None,
    seconds: float = DEFAULT_SECONDS,
    custom_ops: Sequence[AnyPath] = (),
    provider_option: ProviderOption = (),
    progress: Progress = no_progress,
    **options: Unpack[ProfileKeywords],
) -> ProfileResult:
    """Measures for about `seconds` under each device's runtime settings. The cost table goes to `out`, if given.

    With `cache`, the table has both variants' nodes, and the other figures are those of a token.
    """
    check_number(seconds, "seconds", 1e-6, LONGEST_SECONDS)
    if target := None if out is None else as_path(out, "out"):
        check_out(target, paths_among(model, devices, inputs, custom_ops))
    with (
        request_of(model, devices, known_keywords(options, ProfileKeywords)) as request,
        atomic_file(target) if target else nullcontext() as file,
    ):
        if request.options["cache"] and inputs is not None:
            raise InputError("bad-option", "--cache fixes the shapes that are timed. Leave out --inputs.", "inputs")
        read = request.read(progress)
        feed = feed_of(inputs, read.graph.inputs)
        shapes = open_shapes(read.graph, feed or {})
        if shapes:
            fixed = request.options | {"shape": request.options["shape"] | shapes, "assume": {}, "up_to": {}}
            read = replace(request, options=fixed).read(progress)
        tables = []
        for variant in variants_of(read, request, progress):
            table, by_device = measure_costs(
                variant.model, request.devices, feed, as_list(custom_ops), seconds, progress, provider_option
            )
            tables.append(table)
        table = merge_tables(tables) if tables[1:] else table
        if file:
            file.write(table_json(table))
    return ProfileResult(
        table=table,
        out=str(target) if target else None,
        devices={name: DeviceTimes(**vars(each), **vars(each.overheads)) for name, each in by_device.items()},
        warnings=_warnings(variant.model.graph, request.devices, by_device, shapes),
    )


def _warnings(
    graph: Graph, devices: DeviceList, by_device: dict[str, Measured], shapes: dict[str, tuple[int, ...]]
) -> list[str]:
    warnings = fallback_messages([node for each in by_device.values() for node in each.declined])
    for name, each in by_device.items():
        if each.stand_in:
            what, fix = _STAND_INS[each.stand_in]
            warnings.append(f"{quoted(name)} ran on {what}, so its times were not measured on such a device. {fix}")
        if each.divided_by_estimates:
            warnings.append(
                f"The provider of {quoted(name)} reports no times from its device. The whole model's time is "
                "measured, and estimates divide it among the nodes."
            )
    if shapes:
        flags = " ".join(f"--shape {name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())
        warnings.append(f"The times are for the shapes of --inputs. Partition with {flags}.")
    elif (graph.assumed_dimensions.keys() - graph.stated_dimensions) & set(open_sizes(graph)):
        sizes = listed([f"{name}={size}" for name, size in graph.assumed_dimensions.items()])
        warnings.append(
            f"The times are for assumed sizes: {sizes}. Give the real ones with --assume, --shape, --dim or --inputs."
        )
    threads = sum(device.count * (by_device[device.name].runtime.threads or 1) for device in devices.devices[:-1])
    if threads > usable_cores():
        warnings.append(
            f"The accelerators were measured one at a time, and have {threads} threads in all on {usable_cores()} "
            "cores. Subgraphs that overlap here will slow each other down. Set runtime.threads so that they fit."
        )
    if (spread := max(each.spread for each in by_device.values())) > _NOISY_SPREAD:
        warnings.append(f"The times varied by {spread:.0%}. Stop other work, or measure for more --seconds.")
    return warnings
