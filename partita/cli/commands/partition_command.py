"""Split a model between devices, and write the bundle.

Exit status: 0 done; 1 a gate failed, and the bundle is still written; 2 bad input; 3 no plan fits the devices.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from partita.cli.option_flags import add_model_flags, add_planning_flags, given_flags, request_of

if TYPE_CHECKING:
    from partita.analysis.gates.gate_checks import GateResult
    from partita.planning.plan import Plan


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
    from partita.analysis.gates.gate_reports import (
        junit_without_plan,
        junit_xml,
        markdown_summary,
        markdown_without_plan,
    )
    from partita.analysis.summary import summary, warning_lines
    from partita.basics.errors import PartitaError

    try:
        plan, results = _partition(arguments)
    except PartitaError as error:
        # Otherwise CI would show the reports of an earlier run that passed.
        with suppress(PartitaError, OSError):
            _write(arguments.junit, partial(junit_without_plan, error))
            _write(arguments.markdown, partial(markdown_without_plan, error))
        raise
    _write(arguments.junit, partial(junit_xml, plan, results))
    _write(arguments.markdown, partial(markdown_summary, plan, results))
    print(plan.to_json().decode() if arguments.json else summary(plan, with_warnings=False), end="", flush=True)
    verdicts = [f"{'passed' if each.passed else 'FAILED'} {each.gate}: {each.message}" for each in results]
    for line in warning_lines(plan) + verdicts:
        print(line, file=sys.stderr)
    return 0 if all(result.passed for result in results) else 1


def _partition(arguments: argparse.Namespace) -> "tuple[Plan, list[GateResult]]":
    from partita.analysis.gates.gate_checks import Gates, check_gates, refuse_bad_gates
    from partita.api.request import partition_into
    from partita.basics.validation import validated
    from partita.bundles.bundle import read_plan
    from partita.bundles.staged_output import staged_bundle
    from partita.cli.progress_line import shown_progress

    request = request_of(arguments)
    gates = validated(Gates, given_flags(arguments, Gates.model_fields), None, "The gates")
    # Read first: it may be the plan that this run replaces.
    baseline = read_plan(arguments.baseline, "baseline") if arguments.baseline else None
    names = {name for device in request.devices.devices for name in (device.name, *device.instance_names)}
    refuse_bad_gates(gates, names, baseline)
    with shown_progress() as progress, staged_bundle(arguments.out) as folder:
        if arguments.server:
            from partita.api.client.remote_job import partition_on_server

            plan = partition_on_server(arguments.server, request, folder, progress)
        else:
            plan = partition_into(request, folder, progress)
    return plan, check_gates(plan, gates, baseline)


def _write(path: Path | None, render: Callable[[], str]) -> None:
    from partita.basics.output_files import atomic_file

    if path:
        with atomic_file(path) as file:
            file.write(render().encode())
