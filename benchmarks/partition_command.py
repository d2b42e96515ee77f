"""The whole `partition` command, beside a script that only loads a model, infers its shapes and saves it.

python -m benchmarks.partition_command [MODEL...] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.real_models import devices_by_name, download

BASELINE = "import onnx, sys; onnx.save(onnx.shape_inference.infer_shapes(onnx.load(sys.argv[1])), sys.argv[2])"


def measure(*words: str | Path) -> tuple[float, float]:
    """Seconds and peak megabytes of a Python process whose last argument is where it writes."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        command = [sys.executable, *words, Path(scratch, "out")]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, usage.ru_maxrss * 1024 / 1e6


def compare(name: str, devices: Path, count: int) -> None:
    model = download(name)
    ours = ("-m", "partita", "partition", model, "--devices", devices, "--out")
    # In turns, after one round that fills the caches.
    rounds = [(*measure(*ours), *measure("-c", BASELINE, model)) for _ in range(count + 1)][1:]
    seconds, megabytes, base_seconds, base_megabytes = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {seconds:.2f} s / {base_seconds:.2f} s = {seconds / base_seconds:.2f}; "
        f"{megabytes:.0f} MB / {base_megabytes:.0f} MB = {megabytes / base_megabytes:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["kokoro"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (devices := Path(scratch, "devices.json")).write_text(json.dumps(devices_by_name()))
        for name in arguments.models:
            compare(name, devices, arguments.rounds)


if __name__ == "__main__":
    main()
