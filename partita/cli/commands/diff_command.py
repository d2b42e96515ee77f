"""Say which nodes moved between two plans, and what that cost.

Nodes are matched by structure, so the exporter may have renamed them. The exit status is 0 whether or not the plans
differ: `partita partition --baseline` is the gate.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", type=Path, help="the earlier bundle: a folder, or a .zip")
    parser.add_argument("after", metavar="B", type=Path, help="the later bundle")
    parser.add_argument("--json", action="store_true", help="print JSON, with every node that changed")
    parser.add_argument("--all", action="store_true", help="shorten no list")


def run(arguments: argparse.Namespace) -> int:
    from partita.analysis.diffs.plan_diff import diff_plans
    from partita.analysis.plain_text import difference_text
    from partita.bundles.opened_plan import open_plan

    difference = diff_plans(open_plan(arguments.before, "first bundle"), open_plan(arguments.after, "second bundle"))
    text = f"{difference.model_dump_json(indent=1)}\n" if arguments.json else difference_text(difference, arguments.all)
    print(text, end="")
    return 0
