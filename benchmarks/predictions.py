"""Predicted against measured times after `partita profile`, and cost-based plans against greedy ones.

Each cycle profiles afresh, plans with that table, and then times the plans in turns. Run it on an idle machine:

    python -m benchmarks.predictions [--cycles N] [CASE...]

The verdict is on the median error. "Without drift" divides out how much the uncut model's own time changed between
profiling and measuring, which tells a busy machine from a wrong prediction.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.real_models import download, inputs_for, nnapi_operator_names
from benchmarks.towers import save_towers, tower_inputs
from partita.api.options import Options
from partita.api.request import PartitionRequest, partition_into
from partita.basics.options.parsing import parse_options
from partita.basics.text_tables import text_table
from partita.devices.devices_file import devices_from
from partita.devices.spec import DeviceList
from partita.execution.executor import Executor
from partita.execution.profiler.measurement import measure_costs
from partita.execution.profiler.stopwatch import timed_in_turns
from partita.planning.plan import Plan

TOLERANCES = {"latency": 0.1, "period": 0.15}
GREEDY, COST_BASED = "greedy-first-support", "cost-based"
TOKENS = 128
# Enough for every instance to find a subgraph ready.
IN_FLIGHT = 6
CORES = [{"name": "core", "count": 2, "ops": "*", "runtime": {"threads": 1}}]


@dataclass(frozen=True)
class Case:
    request: PartitionRequest
    feed: dict[str, np.ndarray]
    streamed: bool = True
    cut_unseen: bool = False
    """Whether profiling is kept from the devices' support, so that it can't try the very cut that it must predict."""


def two_towers(folder: Path) -> Case:
    options = parse_options(Options, {"partitioner": "branch-parallel", "effort": 0.05})
    request = PartitionRequest(save_towers(folder / "towers.onnx"), devices_from(CORES), options, trusted=True)
    return Case(request, tower_inputs())


def minilm(devices: list[dict], **options: str) -> Case:
    sized = parse_options(Options, {"dim": {"batch_size": 1, "sequence_length": TOKENS}, "effort": 0.05, **options})
    request = PartitionRequest(download("minilm"), devices_from(devices), sized, trusted=True)
    return Case(request, inputs_for("minilm", TOKENS))


def nnapi_cut(threads: int) -> Case:
    ops = nnapi_operator_names()
    runtime = {"threads": threads}
    return minilm([{"name": "npu", "ops": ops, "runtime": runtime}, {"name": "cpu", "ops": "*", "runtime": runtime}])


CASES: dict[str, Callable[[Path], Case]] = {
    "two-towers": two_towers,
    "pipelined-minilm": lambda folder: minilm(CORES, partitioner=COST_BASED, objective="throughput"),
    "nnapi-minilm": lambda folder: nnapi_cut(1),
    "nnapi-minilm-2-threads": lambda folder: nnapi_cut(2),
    "nnapi-minilm-unseen-cut": lambda folder: replace(nnapi_cut(1), cut_unseen=True, streamed=False),
}


def period_ms(executor: Executor, feed: dict[str, np.ndarray], seconds: float) -> float:
    """The time between results while the pipeline is full."""
    stream = executor.stream(repeat(feed), in_flight=IN_FLIGHT)
    ends: list[float] = []
    while len(ends) < 4 * IN_FLIGHT or len(ends) % IN_FLIGHT != 1 or ends[-1] - ends[IN_FLIGHT] < seconds:
        next(stream)
        ends.append(time.perf_counter())
    stream.close()
    # Results come in bursts of up to IN_FLIGHT, so whole windows are timed.
    return 1e3 * float(np.median(np.diff(ends[IN_FLIGHT::IN_FLIGHT]))) / IN_FLIGHT


class Reading(NamedTuple):
    predicted_ms: float
    measured_ms: float
    drift: float
    """The uncut model's time beside this measurement, over its time while it was profiled."""


def cycle(case: Case, folder: Path) -> dict[tuple[str, str], Reading]:
    """By partitioner and quantity."""
    request = case.request
    devices = request.devices
    fallback = devices.devices[-1].model_copy(update={"count": 1})
    if case.cut_unseen:
        devices = DeviceList(devices=[device.model_copy(update={"ops": "*"}) for device in devices.devices])
    table, by_device = measure_costs(request.read(), devices, case.feed)
    whole_ms = by_device[fallback.name].whole_ms

    def planned(name: str, partitioner: str, devices: DeviceList) -> Plan:
        (folder / name).mkdir()
        options = request.options | {"partitioner": partitioner, "costs": [table]}
        return partition_into(replace(request, devices=devices, options=options), folder / name)

    names = dict.fromkeys([request.options["partitioner"], GREEDY, COST_BASED])
    plans = {name: planned(name, name, request.devices) for name in names}
    planned("uncut", GREEDY, DeviceList(devices=[fallback]))
    found = {}
    with ExitStack() as stack:
        uncut, *executors = (stack.enter_context(Executor.open(folder / name)) for name in ["uncut", *plans])
        jobs = [partial(each.run, case.feed) for each in (uncut, *executors)]
        controls, *rounds = timed_in_turns(jobs, len(jobs))
        for (name, plan), executor, latencies in zip(plans.items(), executors, rounds, strict=True):
            latency_ms = statistics.median(latencies)
            # Round by round, since the machine's speed also changes while it measures.
            control_ms = latency_ms * float(np.median(np.divide(controls, latencies)))
            found[name, "latency"] = Reading(plan.predicted.latency_ms, latency_ms, control_ms / whole_ms)
            if case.streamed:
                (before,) = timed_in_turns(jobs[:1], 0.1)
                measured_ms = period_ms(executor, case.feed, 0.5)
                (after,) = timed_in_turns(jobs[:1], 0.1)
                drift = statistics.median(before + after) / whole_ms
                found[name, "period"] = Reading(plan.predicted.period_ms, measured_ms, drift)
    return found


def report(name: str, case: Case, cycles: list[dict[tuple[str, str], Reading]]) -> bool:
    rows, met = [["plan", "quantity", "predicted ms", "measured ms", "error", "least", "most", "without drift"]], True
    for key in cycles[0]:
        predicted, measured, drift = np.array([each[key] for each in cycles]).T
        errors = predicted / measured - 1
        met &= abs(np.median(errors)) <= TOLERANCES[key[1]]
        times = [f"{np.median(each):.3f}" for each in (predicted, measured)]
        shown = np.median(errors), min(errors), max(errors), np.median(predicted * drift / measured - 1)
        rows.append([*key, *times, *(f"{error:+.1%}" for error in shown)])
    quantity = "period" if case.request.options["objective"] == "throughput" else "latency"
    ratios = [each[COST_BASED, quantity].measured_ms / each[GREEDY, quantity].measured_ms for each in cycles]
    # Measurably slower: in every cycle, and by more than two runs of one plan differ.
    met &= min(ratios) <= 1.02
    print(f"{name}: {'met' if met else 'MISSED'}\n{text_table(rows, 2)}")
    print(
        f"cost-based / greedy {quantity}: {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})\n",
        flush=True,
    )
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--cycles", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}")
    met = True
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            case = CASES[name](Path(scratch))
            cycles = [cycle(case, Path(tempfile.mkdtemp(dir=scratch))) for _ in range(arguments.cycles)]
        met &= report(name, case, cycles)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
