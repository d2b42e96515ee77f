"""Say why each node is where it is, and what would make the plan better."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", type=Path, help="the bundle: a folder, or a .zip")
    parser.add_argument("node", metavar="NODE", nargs="?", help="only this node, operator or glob, with no advice")
    parser.add_argument("--json", action="store_true", help="print JSON, with every node's reasons")
    parser.add_argument("--all", action="store_true", help="shorten no list")
    advice = parser.add_mutually_exclusive_group()
    advice.add_argument("--no-advice", action="store_true", help="give only the reasons, which is quicker")
    advice.add_argument("--replan", metavar="N", type=_count, help="check the N best screened changes by a full search")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("should be a whole number, 0 or more")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    from partita.analysis.advice.advisor import advise
    from partita.analysis.plain_text import advice_text, explanation_text, nodes_text
    from partita.analysis.reasons.node_reasons import explain_plan
    from partita.bundles.opened_plan import open_plan
    from partita.cli.progress_line import shown_progress

    is_whole = arguments.node is None
    with shown_progress() as progress:
        opened = open_plan(arguments.bundle)
        progress("explaining", None)
        explanation = explain_plan(opened, arguments.node)
        advice = advise(opened, progress, arguments.replan) if is_whole and not arguments.no_advice else None
    if arguments.json:
        print(json.dumps({**explanation.model_dump(), "advice": advice and advice.model_dump()}, indent=1))
    else:
        parts = [(explanation_text if is_whole else nodes_text)(explanation, arguments.all)]
        print(*parts, *([advice_text(advice, arguments.all)] if advice else []), sep="\n", end="")
    return 0
