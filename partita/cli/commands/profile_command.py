"""Measure what a model's nodes and cuts cost on this machine, and write a cost table.

Pass the table to `partita partition --costs`, with the same devices and shapes. Run it on an otherwise idle machine.
"""

import argparse
from pathlib import Path

import partita
from partita.basics.errors import printable
from partita.cli.calls import call, show, warn
from partita.cli.option_flags import add_model_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--out", metavar="COSTS.json", type=Path, required=True, help="the cost table")
    parser.add_argument("--inputs", metavar="IN.npz", type=Path, help="they fix open shapes (default: made-up inputs)")
    parser.add_argument("--seconds", metavar="S", type=float, help="how long to measure each runtime (default: 3)")
    parser.add_argument(
        "--custom-ops",
        metavar="LIBRARY",
        type=Path,
        action="append",
        default=[],
        help="a shared library of custom operators; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print what was measured as JSON")


def run(arguments: argparse.Namespace) -> int:
    result = call(partita.profile, arguments)
    wrote = f"Wrote {printable(str(arguments.out))}. Plan with it by --costs.\n"
    show(result.json_text() if arguments.json else result.text() + wrote)
    warn(result.warnings)
    return 0
