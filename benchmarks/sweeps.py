"""A sweep of 20 points, beside planning each of its points alone.

python -m benchmarks.sweeps [CASE...] [--only time|rows] [--rounds N]

The time is that of the whole `sweep` command over that of `partition` at the sweep's middle point.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import partita
from benchmarks.real_models import download, nnapi_operator_names

NPU = {
    "name": "npu",
    "gflops": 1000,
    "memory_gb_per_s": 50,
    "launch_ms": 0.05,
    "link": {"gb_per_s": 8, "latency_ms": 0.01},
}
CPU = {"name": "cpu", "ops": "*", "gflops": 50, "memory_gb_per_s": 10}
NNAPI, ALL_OPS = {"ops": nnapi_operator_names()}, {"ops": "*"}
COUNT_AND_LINK = {"npu.count": [1, 2, 3, 4], "npu.link.gb_per_s": [1, 2, 4, 8, 16]}


class Case(NamedTuple):
    model: str
    npu: dict[str, Any]
    objective: str
    vary: dict[str, list[Any]]


CASES = {
    "throughput": Case("minilm", NNAPI, "throughput", COUNT_AND_LINK),
    "latency": Case("minilm", NNAPI, "latency", COUNT_AND_LINK),
    "all-ops": Case("minilm", ALL_OPS, "throughput", COUNT_AND_LINK),
    "memory": Case(
        "minilm",
        ALL_OPS,
        "latency",
        {"npu.count": [1, 2, 4, 8], "npu.max_weight_bytes": ["4MiB", "8MiB", "16MiB", "32MiB", "64MiB"]},
    ),
    "batch": Case(
        "minilm",
        NNAPI | {"count": 2},
        "throughput",
        {"dim.batch_size": [1, 2, 4, 8], "npu.launch_ms": [0.01, 0.03, 0.1, 0.3, 1]},
    ),
    "int8": Case("minilm-quantized", NNAPI, "throughput", {"npu.count": [1, 2, 3, 4], "npu.tops": [0.5, 1, 2, 4, 8]}),
    "kokoro": Case(
        "kokoro", NNAPI, "latency", {"npu.gflops": [100, 300, 1000, 3000], "npu.link.gb_per_s": [1, 2, 4, 8, 16]}
    ),
}


def at(case: Case, settings: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """The devices and the `dim` option, as a user would write them for one point."""
    npu, dims = NPU | case.npu, []
    for name, value in settings.items():
        owner, *_, field = name.split(".")
        if owner == "dim":
            dims.append(f"{field}={value}")
        else:
            npu |= {"link": npu["link"] | {field: value}} if ".link." in name else {field: value}
    return [npu, CPU], dims


def time_ratio(case: Case, rounds: int) -> str:
    devices, dims = at(case, {name: values[len(values) // 2] for name, values in case.vary.items()})
    with tempfile.TemporaryDirectory() as folder:
        (listed := Path(folder, "devices.json")).write_text(json.dumps(devices))
        shared = [download(case.model), "--devices", listed, "--partitioner=cost-based", "--objective", case.objective]
        one = ["partition", *shared, "--out", Path(folder, "bundle"), *(f"--dim={each}" for each in dims)]
        swept = ["sweep", *shared, *(f"--vary={name}={','.join(map(str, each))}" for name, each in case.vary.items())]
        seconds(one)  # It fills the caches.
        plan_s, sweep_s = map(
            statistics.median, zip(*((seconds(one), seconds(swept)) for _ in range(rounds)), strict=True)
        )
    return f"{sweep_s:.1f} s / {plan_s:.1f} s = {sweep_s / plan_s:.2f}"


def seconds(words: list[Any]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "partita", *words], capture_output=True, check=True)
    return time.perf_counter() - began


def row_ratios(case: Case) -> str:
    model, options = download(case.model), {"partitioner": "cost-based", "objective": case.objective}
    result = partita.sweep(model, at(case, {})[0], vary=case.vary, **options)
    ratios = []
    for row in result.rows:
        devices, dims = at(case, row.settings)
        ratios.append(result.ms(row) / result.ms(partita.partition(model, devices, dim=dims, **options).predicted))
    return (
        f"row / alone: worst {max(ratios):.3f}, geometric mean {statistics.geometric_mean(ratios):.3f}, "
        f"best {min(ratios):.3f}; {sum(ratio > 1.01 for ratio in ratios)} of {len(ratios)} over 1.01"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--only", choices=("time", "rows"))
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.cases:
        if arguments.only != "rows":
            print(f"{name}: {time_ratio(CASES[name], arguments.rounds)}", flush=True)
        if arguments.only != "time":
            print(f"{name}: {row_ratios(CASES[name])}", flush=True)


if __name__ == "__main__":
    main()
