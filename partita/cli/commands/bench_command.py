"""Measure a bundle's latency and throughput beside the whole model's."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from partita.basics.text_tables import text_table
from partita.cli.progress_line import shown_progress
from partita.cli.run_flags import (
    add_bundle_flags,
    add_executor_flags,
    add_reference_flags,
    check_trace,
    executor_options,
)

if TYPE_CHECKING:
    from partita.execution.profiler.benchmark import Contest
    from partita.execution.profiler.stopwatch import MeasuredTime

_LONGEST_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reference_flags(parser)
    parser.add_argument("--seconds", type=seconds, default=6.0, help="about how long to measure (default: 6)")
    parser.add_argument("--in-flight", type=int, metavar="N", help="requests at once in a stream (default: the plan's)")
    add_executor_flags(parser)
    add_bundle_flags(parser)


def seconds(text: str) -> float:
    if not 0 < float(text) <= _LONGEST_SECONDS:
        raise ValueError(text)
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    from partita.bundles.bundle import open_bundle
    from partita.execution.editable_model import ModelFile
    from partita.execution.executor import Executor
    from partita.execution.loaded_piece import check_runnable
    from partita.execution.profiler.benchmark import Reference, bench
    from partita.execution.run_settings import default_in_flight
    from partita.execution.verification.differences import form_of, named_forms
    from partita.execution.verification.whole_model import WholeModel
    from partita.runtime.runtime_settings import Runtime
    from partita.runtime.sessions import usable_cores

    with open_bundle(arguments.bundle) as bundle:
        plan = bundle.plan
        check_runnable(plan)
        check_trace(arguments, arguments.inputs, arguments.model)
        in_flight = default_in_flight(plan, arguments.engine) if arguments.in_flight is None else arguments.in_flight
        with (
            Executor.open(bundle.folder, in_flight=in_flight, **executor_options(arguments)) as executor,
            shown_progress() as progress,
        ):
            progress("measuring", None)
            file = ModelFile(arguments.model)
            feed = WholeModel(file, plan, Runtime(), arguments.custom_ops).feed(arguments.inputs, as_priced=True)
            # A fault in the inputs shows here, with its piece's name.
            executor.run(feed)
            reference = Reference(file, plan, feed, arguments.fuser or "default", arguments.custom_ops)
            latency, period = bench(executor, reference, in_flight, arguments.seconds)
    predicted = plan.predicted
    # With fewer requests at once than the plan needs, its period is out of reach.
    predicted_period = max(predicted.period_ms, predicted.latency_ms / in_flight)
    inputs = {name: form_of(value) for name, value in feed.items()}
    if arguments.json:
        contests = {"latency": _document(latency, predicted.latency_ms), "period": _document(period, predicted_period)}
        print(json.dumps({**contests, "in_flight": in_flight, "cores": usable_cores(), "inputs": inputs}))
        return 0
    rate = f"{1e3 / predicted_period:.4g}" if predicted_period else "-"
    rows = [
        ["", "latency, ms", "throughput, per s"],
        ["plan", _latency(latency.plan), _rate(period.plan)],
        ["whole model", _latency(latency.whole), _rate(period.whole)],
        ["plan's speed-up", f"{latency.speedup:.2f}x", f"{period.speedup:.2f}x"],
        ["plan, predicted", f"{predicted.latency_ms:.4g}", rate],
    ]
    print(text_table(rows))
    print(f"Medians, with quartiles in brackets, on {usable_cores()} cores. The stream has {in_flight} in flight.")
    print(f"The whole model's best settings: {latency.baseline} for latency, {period.baseline} for throughput.")
    print(f"Inputs: {named_forms(feed)}.")
    return 0


def _document(contest: "Contest", predicted_ms: float) -> dict[str, Any]:
    return {
        "plan": dataclasses.asdict(contest.plan),
        "whole_model": {**dataclasses.asdict(contest.whole), "settings": str(contest.baseline)},
        "speedup": contest.speedup,
        "predicted_ms": predicted_ms,
    }


def _latency(timing: "MeasuredTime") -> str:
    return f"{timing.median_ms:.4g} ({timing.low_ms:.4g} to {timing.high_ms:.4g})"


def _rate(timing: "MeasuredTime") -> str:
    return f"{1e3 / timing.median_ms:,.1f} ({1e3 / timing.high_ms:,.1f} to {1e3 / timing.low_ms:,.1f})"
