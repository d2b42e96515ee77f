"""Random models, devices and flags: each bundle against onnxruntime on the whole model.

python -m benchmarks.differential [--seeds 0:25000] [--log FILE]
python -m benchmarks.differential --show SEED

The log has a line for each seed, and a second run with the same log goes on where the first one stopped.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

from tests.support.differential.trials import check, draw_trial

_MOST_SECONDS = 60


def work(seeds: list[int], log: Path) -> None:
    """Each seed's last line holds. The earlier ones say where it was, should onnxruntime end the process."""
    onnxruntime.set_default_logger_severity(4)
    with log.open("a", buffering=1) as file:

        def note(**fields: object) -> None:
            print(json.dumps({"seed": seed, **fields}), file=file)

        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
            note(outcome="not valid")
            if trial := draw_trial(seed):
                note(outcome="failed", error="The process ended.")
                try:
                    check(trial)
                    note(outcome="same", ops=trial.ops, feeds=len(trial.runs))
                except Exception as error:
                    note(outcome="failed", error=" ".join(f"{type(error).__name__}: {error}".split())[:300])


def read(log: Path) -> dict[int, dict]:
    return {entry["seed"]: entry for entry in map(json.loads, log.read_text().splitlines())} if log.exists() else {}


def show(seed: int) -> None:
    trial = draw_trial(seed)
    print(onnx.printer.to_text(trial.model), trial.devices, trial.options, sep="\n")
    print(*({name: value.shape for name, value in feed.items()} for feed, _ in trial.runs), sep="\n")
    try:
        check(trial)
    except Exception:
        traceback.print_exc()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:25000")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--show", type=int)
    arguments = parser.parse_args()
    if arguments.show is not None:
        show(arguments.show)
        return 0
    seeds = range(*map(int, arguments.seeds.split(":")))
    with tempfile.TemporaryDirectory() as scratch:
        log = arguments.log or Path(scratch, "log")
        while (done := read(log)) is not None and (left := [seed for seed in seeds if seed not in done]):
            worker = multiprocessing.Process(target=work, args=(left, log))
            worker.start()
            worker.join()
            if worker.exitcode > 0:
                return worker.exitcode
    entries = [done[seed] for seed in seeds]
    for entry in entries:
        if entry["outcome"] == "failed":
            print(f"seed {entry['seed']}: {entry['error']}")
    outcomes, ops = Counter(e["outcome"] for e in entries), Counter(op for e in entries for op in e.get("ops", ()))
    print(f"{outcomes['same']:,} models gave the same results, on {sum(e.get('feeds', 0) for e in entries):,} feeds.")
    print(f"{outcomes['failed']:,} failed. onnxruntime itself didn't run {outcomes['not valid']:,} more.")
    print(f"{len(ops)} operator types. The rarest: {ops.most_common()[:-9:-1]}")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
