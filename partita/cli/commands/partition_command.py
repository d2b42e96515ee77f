"""Split a model between devices, and write the bundle.

Exit status: 0 done; 1 a gate failed, and the bundle is still written; 2 bad input; 3 no plan fits the devices.
"""

import argparse
from pathlib import Path

import partita
from partita.cli.calls import call, show, to_stderr, warn
from partita.cli.option_flags import add_model_flags, add_planning_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the bundle: a folder, or a .zip")
    parser.add_argument("--json", action="store_true", help="print plan.json in place of the table")
    parser.add_argument("--server", metavar="URL", help="do the job on this server, with the token in PARTITA_TOKEN")
    add_planning_flags(parser)
    gates = parser.add_argument_group("gates for CI")
    gates.add_argument("--require-device", metavar="NAME", action="append", help="fail if a node is elsewhere")
    gates.add_argument("--allow-fallback", metavar="OP|GLOB", action="append", help="but for these nodes")
    gates.add_argument("--max-subgraphs", metavar="N", help="fail if the accelerators have more subgraphs")
    gates.add_argument("--max-latency-ms", metavar="MS", help="fail if the predicted latency is higher")
    gates.add_argument("--baseline", metavar="PLAN", type=Path, help="fail if the plan is worse than this plan.json")
    gates.add_argument("--baseline-tolerance", metavar="SHARE", help="by how much it may be: 0.05 or 5%% (default: 0)")
    gates.add_argument("--junit", metavar="FILE", type=Path, help="write the gates' results as JUnit XML")
    gates.add_argument("--markdown", metavar="FILE", type=Path, help="write a summary in Markdown")


def run(arguments: argparse.Namespace) -> int:
    plan = call(partita.partition, arguments)
    show(plan.to_json().decode() if arguments.json else plan.text(with_warnings=False))
    warn(plan.warnings)
    for gate in plan.gates:
        to_stderr(f"{'passed' if gate.passed else 'FAILED'} {gate.gate}: {gate.message}")
    return 0 if plan.ok else 1
