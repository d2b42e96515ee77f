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
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import onnx
import onnxruntime

from tests.support.differential.cases import NOT_VALID, ROUNDED, SAME, Case, check, draw_case

# A seed takes a fraction of a second, but onnxruntime loops for ever on a few.
_MOST_SECONDS = 10
_ABORTED = "not valid, since onnxruntime aborts or hangs on the whole model"


def drawn_cases(
    seeds: list[int], most_seconds: float, seed_now: Synchronized, is_checking: Synchronized
) -> Iterator[tuple[int, Case | None]]:
    """Each seed with its case, under a time limit. It needs a process of its own, since onnxruntime aborts on some."""
    onnxruntime.set_default_logger_severity(4)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, most_seconds)
        seed_now.value, is_checking.value = seed, False
        yield seed, draw_case(seed)


def work(seeds: list[int], log: Path, seed_now: Synchronized, is_checking: Synchronized) -> None:
    for seed, case in drawn_cases(seeds, _MOST_SECONDS, seed_now, is_checking):
        is_checking.value = True
        try:
            if case and (outcome := check(case)) != NOT_VALID:
                is_half = any(dtype == "float16" for dtype in case.dtypes.values())
                note(log, seed, outcome, ops=case.ops, feeds=len(case.runs), float16=is_half)
            else:
                note(log, seed, NOT_VALID)
        except Exception as error:
            note(log, seed, "failed", error=" ".join(f"{type(error).__name__}: {error}".split())[:300])


def note(log: Path, seed: int, outcome: str, **fields: object) -> None:
    with log.open("a") as file:
        print(json.dumps({"seed": seed, "outcome": outcome, **fields}), file=file)


def read(log: Path) -> dict[int, dict]:
    return {entry["seed"]: entry for entry in map(json.loads, log.read_text().splitlines())} if log.exists() else {}


def run_all(seeds: range, log: Path, work: Callable[..., None]) -> list[dict]:
    seed_now, is_checking = multiprocessing.Value("q"), multiprocessing.Value("b")
    while left := sorted(set(seeds) - read(log).keys()):
        worker = multiprocessing.Process(target=work, args=(left, log, seed_now, is_checking))
        worker.start()
        worker.join()
        if worker.exitcode:
            is_fault = is_checking.value or worker.exitcode > 0
            note(log, seed_now.value, "failed" if is_fault else _ABORTED, error=f"exit status {worker.exitcode}")
    return [entry for seed, entry in sorted(read(log).items()) if seed in seeds]


def show(seed: int) -> None:
    case = draw_case(seed)
    print(onnx.printer.to_text(case.model), case.devices, case.options, sep="\n")
    print(*({name: value.shape for name, value in feed.items()} for feed, _ in case.runs), sep="\n")
    try:
        check(case)
    except Exception:
        traceback.print_exc()


def entries_from_flags(
    description: str, seeds: str, work: Callable[..., None], show: Callable[[int], None]
) -> list[dict]:
    """Runs the seeds that the command line names, by default `seeds`. With `--show`, it prints one and exits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", default=seeds)
    parser.add_argument("--log", type=Path)
    parser.add_argument("--show", type=int)
    arguments = parser.parse_args()
    if arguments.show is not None:
        show(arguments.show)
        parser.exit()
    with tempfile.TemporaryDirectory() as scratch:
        return run_all(range(*map(int, arguments.seeds.split(":"))), arguments.log or Path(scratch, "log"), work)


def main() -> int:
    entries = entries_from_flags(__doc__, "0:25000", work, show)
    for entry in entries:
        if entry["outcome"] == "failed":
            print(f"seed {entry['seed']}: {entry['error']}")
    outcomes, ops = Counter(e["outcome"] for e in entries), Counter(op for e in entries for op in e.get("ops", ()))
    right = [entry for entry in entries if entry["outcome"] in (SAME, ROUNDED)]
    halves = sum(entry["float16"] for entry in right)
    contribs = sum(any(":" in op for op in entry["ops"]) for entry in right)
    for outcome, count in outcomes.most_common():
        print(f"{count:7,} {outcome}")
    print(f"{len(right):,} models gave right results, on {sum(entry['feeds'] for entry in right):,} feeds.")
    print(f"{halves:,} of them have float16, and {contribs:,} have com.microsoft operators.")
    print(f"{len(ops)} operator types. The rarest: {ops.most_common()[:-9:-1]}")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
