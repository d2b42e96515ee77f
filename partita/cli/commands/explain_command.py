"""Say why each node is where it is, and what would make the plan better."""

import argparse
from pathlib import Path

import partita
from partita.cli.calls import call, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", type=Path, help="the bundle: a folder, or a .zip")
    parser.add_argument("node", metavar="NODE", nargs="?", help="only this node, operator or glob, with no advice")
    parser.add_argument("--json", action="store_true", help="print JSON, with every node's reasons")
    parser.add_argument("--all", action="store_true", help="shorten no list")
    advice = parser.add_mutually_exclusive_group()
    advice.add_argument(
        "--no-advice", dest="advice", action="store_false", help="give only the reasons, which is quicker"
    )
    advice.add_argument("--replan", metavar="N", type=int, help="check the N best screened changes by a full search")


def run(arguments: argparse.Namespace) -> int:
    result = call(partita.explain, arguments)
    show(result.json_text(indent=1) if arguments.json else result.text(arguments.all))
    return 0
