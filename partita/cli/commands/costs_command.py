"""Merge cost tables, or make one from an onnxruntime profile of a real device."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from partita.cli.option_flags import add_input_flags, given_flags

if TYPE_CHECKING:
    from partita.devices.cost_tables import CostTable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="merge|import", required=True)
    summary = "Merge tables into one that keeps the fastest of each time."
    merging = actions.add_parser("merge", help=summary, description=summary, allow_abbrev=False)
    merging.add_argument("tables", metavar="TABLE", type=Path, nargs="+", help="a cost table")
    merging.set_defaults(make_table=_merged)

    summary = "Make a table from the JSON file that onnxruntime writes with enable_profiling."
    importing = actions.add_parser("import", help=summary, description=summary, allow_abbrev=False)
    importing.add_argument("profile", metavar="PROFILE", type=Path, help="the profile")
    importing.add_argument("--model", type=Path, required=True, help="the ONNX model that was profiled")
    importing.add_argument("--kind", metavar="NAME", required=True, help="the kind, or name, of the devices to price")
    importing.add_argument("--provider", metavar="NAME", help="whose times to take, where several ran")
    add_input_flags(importing)
    importing.set_defaults(make_table=_imported)

    for action in (merging, importing):
        action.add_argument("--out", metavar="COSTS.json", type=Path, required=True, help="the table to write")
        action.add_argument("--json", action="store_true", help="print what it holds as JSON")


def run(arguments: argparse.Namespace) -> int:
    from partita.basics.errors import printable
    from partita.basics.output_files import atomic_file
    from partita.basics.quantities import counted
    from partita.devices.table_builder import table_json

    table = arguments.make_table(arguments)
    with atomic_file(arguments.out) as file:
        file.write(table_json(table))
    if arguments.json:
        kinds = [{**kind.model_dump(exclude={"nodes"}), "nodes": len(kind.nodes)} for kind in table.kinds]
        print(json.dumps({"out": str(arguments.out), "kinds": kinds}))
    else:
        held = ", ".join(f"{counted(len(kind.nodes), 'node time')} for {kind.kind}" for kind in table.kinds)
        print(printable(f"Wrote {arguments.out}: {held or 'empty'}."))
    return 0


def _merged(arguments: argparse.Namespace) -> "CostTable":
    from partita.basics.errors import InputError, quoted
    from partita.basics.text_files import read_bytes
    from partita.devices.cost_tables import MAX_TABLE_BYTES, parse_cost_table
    from partita.devices.table_builder import merge_tables

    tables = []
    for path in arguments.tables:
        data = read_bytes(path, "costs", MAX_TABLE_BYTES)
        try:
            tables.append(parse_cost_table(data, "costs"))
        except InputError as error:
            raise InputError(error.code, f"{quoted(str(path))}: {error}", error.field) from None
    return merge_tables(tables)


def _imported(arguments: argparse.Namespace) -> "CostTable":
    from partita.api.options import Options
    from partita.api.request import PartitionRequest
    from partita.basics.errors import InputError
    from partita.basics.output_files import check_out
    from partita.basics.text_files import read_bytes
    from partita.basics.validation import validated
    from partita.devices.spec import Device, DeviceList
    from partita.execution.profiler.kernels import MAX_TRACE_BYTES, read_kernels
    from partita.execution.profiler.trace_import import import_profile, with_planning_names

    check_out(arguments.out, [arguments.profile, arguments.model])
    kernels = read_kernels(read_bytes(arguments.profile, "profile", MAX_TRACE_BYTES))
    options = validated(Options, given_flags(arguments, Options.model_fields), None, "The options")
    anywhere = DeviceList(devices=[Device(name="profiled", ops="*")])
    graph = PartitionRequest(arguments.model, anywhere, options, trusted=True).read().graph
    if not graph.runnable:
        raise InputError("not-runnable", "onnxruntime runs no JSON graph. Give the ONNX model that it ran.", "model")
    return import_profile(graph, with_planning_names(kernels, arguments.model), arguments.kind, arguments.provider)
