"""Running a plan, against the whole model under its best settings and against a split made by hand.

python -m benchmarks.execution [towers] [pipeline] [opening] [cut] [memory] [--seconds 10]
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.real_models import devices_by_name, download, inputs_for
from benchmarks.towers import save_towers, tower_inputs
from partita import Executor, partition
from partita.bundles.bundle import read_plan
from partita.cli.main import main as partita
from partita.execution import piece_settings
from partita.execution.profiler.benchmark import Baseline, WholeModelJobs, latency_baselines, streamed
from partita.execution.profiler.stopwatch import MeasuredTime, one_by_one, timed, turn_means
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session

TWO_CORES = [{"name": "core", "count": 2, "ops": "*", "runtime": {"threads": 1}}]
TOWERS = [(64, 0.5), (96, 0.35), (128, 0.35), (96, 1.0)]
TOKENS = 128
PHONEMES = (16, 128)
RUNS = 10
# Each turn is about as long, so as likely to meet a stall. Filling and draining a pipeline takes one period of it.
IN_A_TURN = {"none to spare": 48, "plan": 48, "one device": 24, "two copies": 48}
STREAMED_REQUESTS = 10_000


def command(name: str, model: Path, devices: list[dict], out: Path, *flags: object) -> Path:
    devices_file = out.with_name("devices.json")
    devices_file.write_text(json.dumps({"devices": devices}))
    with contextlib.redirect_stdout(io.StringIO()):
        if partita([str(word) for word in (name, model, "--devices", devices_file, "--out", out, *flags)]):
            sys.exit(f"partita {name} failed")
    return out


def sized(tokens: int) -> tuple[str, ...]:
    return "--dim", "batch_size=1", "--dim", f"sequence_length={tokens}"


def minilm_pipeline(folder: Path, tokens: int = TOKENS) -> Path:
    """MiniLM in balanced stages on two one-thread devices, priced by this machine's own times."""
    model, shapes = download("minilm"), sized(tokens)
    costs = command("profile", model, TWO_CORES, folder / "costs.json", *shapes)
    flags = ("--partitioner", "cost-based", "--objective", "throughput", "--effort", 0.1, "--costs", costs, *shapes)
    return command("partition", model, TWO_CORES, folder / "pipeline", *flags)


def show(title: str, times: dict[str, MeasuredTime], **ratios: tuple[str, str]) -> None:
    print(title)
    for name, timing in times.items():
        print(f"  {name:<14}{timing.median_ms:8.3f} ms  ({timing.low_ms:.3f} to {timing.high_ms:.3f})")
    for label, (over, under) in ratios.items():
        print(f"  {label.replace('_', ' ')}: {times[over].median_ms / times[under].median_ms:.2f}", flush=True)


def paired_ratio(over: list[float], under: list[float]) -> float:
    """Round by round, which a change in the machine's speed moves less than it does a ratio of medians."""
    return statistics.median(a / b for a, b in zip(over, under, strict=True))


def towers(folder: Path, seconds: float) -> None:
    for side, width in TOWERS:
        model, feed = save_towers(folder / "towers.onnx", (0, 1), side, width), tower_inputs(side=side)
        bundle = command("partition", model, TWO_CORES, folder / "towers", "--partitioner", "branch-parallel")
        reference = WholeModelJobs(EditableModel(model), read_plan(bundle), feed)
        halves = [save_towers(folder / f"tower{n}.onnx", [n], side, width) for n in (0, 1)]
        left, right = (open_session(half, Runtime(threads=1), alone=True) for half in halves)
        with ThreadPoolExecutor(1) as pool, Executor.open(bundle) as executor:

            def by_hand(left=left, right=right, feed=feed, pool=pool):
                other = pool.submit(right.run, None, {"x1": feed["x1"]})
                return left.run(None, {"x0": feed["x0"]})[0] + other.result()[0]

            plan = one_by_one(lambda feed=feed, executor=executor: executor.run(feed))
            jobs = {"by hand": one_by_one(by_hand), "plan": plan}
            baseline, times = reference.time_beside(jobs, latency_baselines(), seconds)
        title = f"Two MobileNetV2 towers of width {width} at {side}x{side}; the whole model on {baseline}"
        show(title, times, speed_over_by_hand=("by hand", "plan"), speed_over_whole=("whole model", "plan"))


def pipeline(folder: Path, seconds: float) -> None:
    feed, model = inputs_for("minilm", TOKENS), EditableModel(download("minilm"))
    runs: dict[str, list[float]] = {"plan": [], "none to spare": [], "two copies": []}
    for _ in range(RUNS):
        bundle = minilm_pipeline(folder)
        plan = read_plan(bundle)
        reference = WholeModelJobs(model, plan, feed)
        with Executor.open(bundle) as executor, Executor.open(bundle, in_flight=plan.in_flight - 1) as tight:
            jobs = {"none to spare": streamed(tight, feed), "plan": streamed(executor, feed)}
            jobs["one device"] = reference.job(Baseline(1))
            # What two cores can give at best, with every weight on both devices.
            jobs["two copies"] = reference.job(Baseline(1, callers=2))
            rounds = turn_means(jobs, IN_A_TURN, seconds)
        for name, ratios in runs.items():
            ratios.append(paired_ratio(rounds["one device"], rounds[name]))
    print(f"MiniLM at {TOKENS} tokens, profiled, planned and streamed {RUNS} times: throughput over one device's")
    for name, ratios in runs.items():
        print(f"  {name:<14}", *(f"{each:.2f}" for each in ratios), f" median {statistics.median(ratios):.2f}")


def opening(folder: Path, seconds: float) -> None:
    model, bundle, process = download("piper"), folder / "piper", psutil.Process()
    pieces = len(partition(model, devices_by_name(), out=bundle).subgraphs)
    jobs = {
        "whole model": one_by_one(lambda: open_session(model, Runtime(), alone=True)),
        "plan": one_by_one(lambda: Executor.open(bundle).close()),
    }
    show(f"Loading and freeing Piper in {pieces} pieces", timed(jobs, seconds), time_over_whole=("plan", "whole model"))
    before = process.num_threads()
    with Executor.open(bundle) as executor:
        print(f"  threads: {process.num_threads() - before}")
        with patch.object(piece_settings, "_ALWAYS_POOLED", pieces), Executor.open(bundle) as pooled:
            whole = open_session(model, Runtime(), alone=True)
            for tokens in PHONEMES:
                feed = inputs_for("piper", tokens)
                runs = {"whole model": partial(whole.run, None), "all pooled": pooled.run, "plan": executor.run}
                show(
                    f"Running it on {tokens} phonemes",
                    timed({name: one_by_one(partial(run, feed)) for name, run in runs.items()}, seconds / 2),
                    time_over_a_pool_for_every_piece=("plan", "all pooled"),
                    time_over_whole=("plan", "whole model"),
                )


def cut(folder: Path, seconds: float) -> None:
    model, feed = download("minilm"), inputs_for("minilm", TOKENS)
    devices = devices_by_name()
    bundle = command("partition", model, devices, folder / "cut")
    fixed = command("partition", model, devices, folder / "fixed", *sized(TOKENS))
    plan = read_plan(bundle)
    reference = WholeModelJobs(EditableModel(model), plan, feed)
    with Executor.open(bundle) as executor, Executor.open(fixed) as other:
        baseline, _ = reference.time_beside({}, latency_baselines(), seconds / 4)
        jobs = {"plan": one_by_one(lambda: executor.run(feed)), "whole model": reference.job(baseline)}
        jobs["with --dim"] = one_by_one(lambda: other.run(feed))
        rounds = turn_means(jobs, dict.fromkeys(jobs, 4), seconds)
    print(f"MiniLM at {TOKENS} tokens: time over that of the whole model on {baseline}")
    for name, each in (("plan", bundle), ("with --dim", fixed)):
        ratio = paired_ratio(rounds[name], rounds["whole model"])
        print(f"  {name:<14}{ratio:.3f} in {len(read_plan(each).subgraphs)} pieces", flush=True)


def memory(folder: Path, seconds: float) -> None:
    model, feed = save_towers(folder / "towers.onnx", (0, 1), 32, 0.35), tower_inputs(side=32)
    bundle = command("partition", model, TWO_CORES, folder / "towers", "--partitioner", "branch-parallel")
    with Executor.open(bundle, in_flight=4) as executor:
        results = enumerate(executor.stream(itertools.repeat(feed, STREAMED_REQUESTS)), 1)
        sizes = {count: psutil.Process().memory_info().rss for count, _ in results if count in (100, 1000, 10_000)}
    print("Resident memory in a stream")
    for count, size in sizes.items():
        print(f"  after {count:>6,} requests {size / 2**20:8.2f} MiB")


def main() -> None:
    cases = {case.__name__: case for case in (towers, pipeline, opening, cut, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--seconds", type=float, default=10, help="for each comparison")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= cases.keys():
        parser.error(f"choose from {', '.join(cases)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases or cases:
            cases[name](Path(folder), arguments.seconds)


if __name__ == "__main__":
    main()
