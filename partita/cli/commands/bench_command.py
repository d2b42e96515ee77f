"""Measure a bundle's latency and throughput beside the whole model's."""

import argparse

import partita
from partita.cli.calls import call, show, to_stderr
from partita.cli.run_flags import add_bundle_flags, add_executor_flags, add_reference_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reference_flags(parser)
    parser.add_argument("--seconds", type=float, help="about how long to measure (default: 6)")
    parser.add_argument("--in-flight", type=int, metavar="N", help="requests at once in a stream (default: the plan's)")
    add_executor_flags(parser)
    add_bundle_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    result = call(partita.bench, arguments, on_trace=to_stderr)
    show(result.json_text() if arguments.json else result.text())
    return 0
