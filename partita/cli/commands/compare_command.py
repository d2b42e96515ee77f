"""Run every partitioner on one model, and print one table.

It writes no bundle. Exit status: 0 done; 2 bad input; 3 none of them found a plan.
"""

import argparse

from partita.cli.option_flags import add_model_flags, add_planning_flags, request_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--partitioner", metavar="FILE.py:Class", dest="more", action="append", help="compare it too")
    add_planning_flags(parser, with_partitioner=False)


def run(arguments: argparse.Namespace) -> int:
    from partita.analysis.plain_text import comparison_text
    from partita.api.compare import compare_strategies
    from partita.cli.progress_line import shown_progress

    request = request_of(arguments)
    with shown_progress() as progress:
        comparison = compare_strategies(request, arguments.more or (), progress)
    print(f"{comparison.model_dump_json(indent=1)}\n" if arguments.json else comparison_text(comparison), end="")
    return 0
