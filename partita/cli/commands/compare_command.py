"""Run every partitioner on one model, and print one table.

It writes no bundle. Exit status: 0 done; 2 bad input; 3 none of them found a plan.
"""

import argparse

import partita
from partita.cli.calls import call, show
from partita.cli.option_flags import add_model_flags, add_planning_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--partitioner", metavar="FILE.py:Class", action="append", help="compare it too")
    add_planning_flags(parser, with_partitioner=False)


def run(arguments: argparse.Namespace) -> int:
    result = call(partita.compare, arguments)
    show(result.json_text(indent=1) if arguments.json else result.text())
    return 0
