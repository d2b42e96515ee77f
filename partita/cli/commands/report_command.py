"""Write a plan's report as one self-contained HTML file, or its graph as DOT."""

import argparse
import sys
from pathlib import Path

import partita
from partita.basics.errors import printable
from partita.cli.calls import call, to_stderr, warn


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
    to_stdout = str(arguments.out) == "-"
    report = call(partita.report, arguments, out=None if to_stdout else arguments.out)
    warn(report.warnings)
    if to_stdout:
        sys.stdout.buffer.write(report.content)
    else:
        to_stderr(f"Wrote {printable(str(arguments.out))}.")
    return 0
