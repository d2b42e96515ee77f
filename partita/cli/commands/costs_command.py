"""Merge cost tables, or make one from an onnxruntime profile of a real device."""

import argparse
import json
from pathlib import Path

import partita
from partita.basics.errors import printable
from partita.basics.quantities import counted
from partita.cli.calls import keywords_of
from partita.cli.option_flags import add_input_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="merge|import", required=True)
    summary = "Merge tables into one that keeps the fastest of each time."
    merging = actions.add_parser("merge", help=summary, description=summary, allow_abbrev=False)
    merging.add_argument("tables", metavar="TABLE", type=Path, nargs="+", help="a cost table")

    summary = "Make a table from the JSON file that onnxruntime writes with enable_profiling."
    importing = actions.add_parser("import", help=summary, description=summary, allow_abbrev=False)
    importing.add_argument("profile", metavar="PROFILE", type=Path, help="the profile")
    importing.add_argument("--model", type=Path, required=True, help="the ONNX model that was profiled")
    importing.add_argument("--kind", metavar="NAME", required=True, help="the kind, or name, of the devices to price")
    importing.add_argument("--provider", metavar="NAME", help="whose times to take, where several ran")
    add_input_flags(importing)

    for action in (merging, importing):
        action.add_argument("--out", metavar="COSTS.json", type=Path, required=True, help="the table to write")
        action.add_argument("--json", action="store_true", help="print what it holds as JSON")


def run(arguments: argparse.Namespace) -> int:
    table = partita.costs(**keywords_of(arguments))
    if arguments.json:
        kinds = [{**kind.model_dump(exclude={"nodes"}), "nodes": len(kind.nodes)} for kind in table.kinds]
        print(json.dumps({"out": str(arguments.out), "kinds": kinds}))
    else:
        held = ", ".join(f"{counted(len(kind.nodes), 'node time')} for {kind.kind}" for kind in table.kinds)
        print(printable(f"Wrote {arguments.out}: {held or 'empty'}."))
    return 0
