"""Measure what a model's nodes and cuts cost on this machine, and write a cost table.

Pass the table to `partita partition --costs`, with the same devices and shapes. Run it on an otherwise idle machine.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partita.cli.option_flags import add_model_flags, request_of

if TYPE_CHECKING:
    from partita.devices.spec import DeviceList
    from partita.execution.profiler.measurement import Measured
    from partita.modelgraph.graph import Graph

_MOST_SECONDS = 3600
_NOISY_SPREAD = 0.15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--out", metavar="COSTS.json", type=Path, required=True, help="the cost table")
    parser.add_argument("--inputs", metavar="IN.npz", type=Path, help="they fix open shapes (default: made-up inputs)")
    parser.add_argument(
        "--seconds", metavar="S", type=seconds, default=3.0, help="how long to measure each runtime (default: 3)"
    )
    parser.add_argument(
        "--custom-ops",
        metavar="LIBRARY",
        type=Path,
        action="append",
        default=[],
        help="a shared library of custom operators; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print what was measured as JSON")


def seconds(text: str) -> float:
    if not 0 < float(text) <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"should be above 0 and at most {_MOST_SECONDS}")
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    from partita.basics.errors import printable
    from partita.basics.output_files import atomic_file, check_out
    from partita.cli.progress_line import shown_progress
    from partita.devices.table_builder import table_json
    from partita.execution.profiler.measurement import profile
    from partita.execution.profiler.profile_inputs import open_shapes
    from partita.execution.tensor_files import read_tensors

    request = request_of(arguments)
    check_out(arguments.out, [arguments.model, Path(arguments.devices), arguments.inputs, *arguments.custom_ops])
    with shown_progress() as progress, atomic_file(arguments.out) as file:
        model = request.read(progress)
        feed = read_tensors(arguments.inputs, model.graph.inputs) if arguments.inputs else None
        shapes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in open_shapes(model.graph, feed or {}).items()]
        if shapes:
            options = request.options.model_copy(update={"shape": [*request.options.shape, *shapes]})
            model = replace(request, options=options).read(progress)
        found = profile(model, request.devices, feed, arguments.custom_ops, arguments.seconds, progress)
        file.write(table_json(found.table))
    warnings = _warnings(model.graph, request.devices, found.by_device, shapes)
    if arguments.json:
        devices = {name: _figures(measured) for name, measured in found.by_device.items()}
        print(json.dumps({"out": str(arguments.out), "devices": devices, "warnings": warnings}))
    else:
        print(f"{_table(found.by_device)}\nWrote {printable(str(arguments.out))}. Plan with it by --costs.")
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    return 0


def _figures(measured: "Measured") -> dict[str, Any]:
    return {
        "runtime": measured.runtime.model_dump(),
        "whole_ms": measured.whole_ms,
        "spread": measured.spread,
        "cut_ms": measured.cut_ms,
        "pieces": measured.pieces,
        "launch_ms": measured.overheads.launch_ms,
        "link": measured.overheads.link.model_dump(),
    }


def _table(by_device: "dict[str, Measured]") -> str:
    from partita.basics.quantities import duration
    from partita.basics.text_tables import text_table

    rows = [["device", "threads", "whole model", "spread", "trial cut", "launch", "hand-over"]]
    for name, each in by_device.items():
        link = each.overheads.link
        rows.append(
            [
                name,
                str(each.runtime.threads),
                duration(each.whole_ms),
                f"{each.spread:.0%}",
                f"{duration(each.cut_ms)} in {each.pieces}",
                f"{1e3 * each.overheads.launch_ms:.1f} us",
                f"{1e3 * link.latency_ms:.1f} us, {link.gb_per_s:.4g} GB/s",
            ]
        )
    return text_table(rows)


def _warnings(graph: "Graph", devices: "DeviceList", by_device: "dict[str, Measured]", shapes: list[str]) -> list[str]:
    from partita.basics.errors import listed
    from partita.runtime.sessions import usable_cores

    warnings = []
    if shapes:
        flags = " ".join(f"--shape {shape}" for shape in shapes)
        warnings.append(f"The times are for the shapes of --inputs. Partition with {flags}.")
    elif not all(graph.tensors[name].is_static for name in graph.inputs) and graph.assumed_dimensions:
        sizes = listed([f"{name}={size}" for name, size in graph.assumed_dimensions.items()])
        warnings.append(
            f"The times are for assumed sizes: {sizes}. Give the real ones with --shape, --dim or --inputs."
        )
    threads = sum(device.count * (by_device[device.name].runtime.threads or 1) for device in devices.devices[:-1])
    if threads > usable_cores():
        warnings.append(
            f"The accelerators were measured one at a time, and have {threads} threads in all on {usable_cores()} "
            "cores. Subgraphs that overlap here will be slower than predicted. Set runtime.threads so that they fit."
        )
    if (spread := max(each.spread for each in by_device.values())) > _NOISY_SPREAD:
        warnings.append(f"The times varied by {spread:.0%}. Stop other work, or measure for more --seconds.")
    return warnings
