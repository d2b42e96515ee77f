"""Say which nodes moved between two plans, and what that cost.

Nodes are matched by structure, so the exporter may have renamed them. The exit status is 0 whether or not the plans
differ: `partita partition --baseline` is the gate.
"""

import argparse
from pathlib import Path

import partita
from partita.cli.calls import keywords_of, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", type=Path, help="the earlier bundle: a folder, or a .zip")
    parser.add_argument("after", metavar="B", type=Path, help="the later bundle")
    parser.add_argument("--json", action="store_true", help="print JSON, with every node that changed")
    parser.add_argument("--all", action="store_true", help="shorten no list")


def run(arguments: argparse.Namespace) -> int:
    result = partita.diff(**keywords_of(arguments))
    show(result.json_text(indent=1) if arguments.json else result.text(arguments.all))
    return 0
