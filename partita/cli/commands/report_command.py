"""Write a plan's report as one self-contained HTML file, or its graph as DOT."""

import argparse
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from partita.basics.errors import InputError, printable, quoted
from partita.cli.progress_line import shown_progress

_DOT_SUFFIXES = (".dot", ".gv")
# A picture that isn't one, or a bundle's own file, is never what was meant.
_OTHER_SUFFIXES = (".json", ".onnx", ".zip", ".svg", ".png", ".pdf", ".md")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR", help="the bundle: a folder or a .zip")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="REPORT.html", help="the file to write, or - for standard output"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("html", "dot"),
        help="default: dot for a name that ends in .dot or .gv, and otherwise html",
    )
    parser.add_argument("--nodes", action="store_true", help="for DOT: every node, in a cluster for its subgraph")
    parser.add_argument("--title", help="what the report calls the model (default: the bundle's name)")


def run(arguments: argparse.Namespace) -> int:
    from partita.basics.output_files import atomic_file

    out: Path = arguments.out
    if out.suffix.lower() in _OTHER_SUFFIXES:
        message = f"The report is HTML or DOT, and {quoted(str(out))} names another kind of file. Use .html or .dot."
        raise InputError("bad-out", message, "out")
    is_dot = arguments.format == "dot" if arguments.format else out.suffix.lower() in _DOT_SUFFIXES
    if arguments.nodes and not is_dot:
        raise InputError("bad-option", "--nodes is for DOT. Add --format dot, or write to a .dot file.", "nodes")
    to_stdout = str(out) == "-"
    # Opened first, so that a bad --out fails before the work.
    with nullcontext(sys.stdout.buffer) if to_stdout else atomic_file(out) as file:
        file.write(_dot(arguments) if is_dot else _html(arguments))
    if not to_stdout:
        print(f"Wrote {printable(str(out))}.", file=sys.stderr)
    return 0


def _dot(arguments: argparse.Namespace) -> bytes:
    from partita.analysis.report.dot import plan_dot

    return plan_dot(arguments.bundle, arguments.nodes)


def _html(arguments: argparse.Namespace) -> bytes:
    from partita.analysis.report.document import report_html
    from partita.analysis.report.graph_picture import why_no_graph

    bundle = Path(os.path.realpath(arguments.bundle))
    name = bundle.parent.name if bundle.name == "plan.json" else bundle.name
    with shown_progress() as progress:
        report = report_html(arguments.bundle, name if arguments.title is None else arguments.title, progress)
    if warning := why_no_graph():
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    return report
