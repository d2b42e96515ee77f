"""A pipeline's throughput on Ray against the local engine's, and the simulator's prediction for many devices.

python -m benchmarks.ray_pipeline [measure|predict] [--seconds 20]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.execution import command, minilm_pipeline, show
from benchmarks.loopback import is_isolated, isolated_python
from benchmarks.real_models import download, inputs_for
from partita import Executor
from partita.bundles.bundle import read_plan
from partita.execution.profiler.benchmark import streamed
from partita.execution.profiler.stopwatch import timed

TOKEN_COUNTS = (160, 384)
LAYERS, LAYER_MS = 128, 5.0
ACTIVATION_BYTES = 2048 * 4096 * 2
"""2,048 tokens of width 4,096 in float16."""
LINK_LATENCY_MS = 0.1


def measure(folder: Path, seconds: float) -> None:
    for tokens in TOKEN_COUNTS:
        bundle, feed = minilm_pipeline(folder, tokens), inputs_for("minilm", tokens)
        with Executor.open(bundle) as local, Executor.open(bundle, engine="ray") as remote:
            times = timed({"local": streamed(local, feed), "ray": streamed(remote, feed)}, seconds, fewest_in_a_turn=24)
        title = f"MiniLM at {tokens} tokens in {len(read_plan(bundle).subgraphs)} subgraphs on two one-thread devices"
        show(title, times, ray_over_local_throughput=("local", "ray"))


def predict(folder: Path) -> None:
    nodes = [
        {
            "name": f"layer{n}",
            "op": "Layer",
            "inputs": [f"h{n}"],
            "outputs": [f"h{n + 1}"],
            "cost_ms": {"node": LAYER_MS},
        }
        for n in range(LAYERS)
    ]
    tensors = {f"h{n}": {"bytes": ACTIVATION_BYTES} for n in range(LAYERS + 1)}
    graph = folder / "layers.json"
    graph.write_text(json.dumps({"inputs": ["h0"], "outputs": [f"h{LAYERS}"], "nodes": nodes, "tensors": tensors}))
    print(f"Predicted, not measured: {LAYERS} layers of {LAYER_MS:g} ms, {ACTIVATION_BYTES / 2**20:g} MiB between them")
    print("devices  period in ms (speed-up) at 10 Gbit/s  at 100 Gbit/s")
    for count in (1, 2, 4, 8, 16, 32, 64):
        cells = []
        for gigabits in (10, 100):
            link = {"gb_per_s": gigabits / 8, "latency_ms": LINK_LATENCY_MS}
            devices = [{"name": "node", "count": count, "ops": "*", "link": link}]
            flags = ("--partitioner", "cost-based", "--objective", "throughput", "--effort", 0.02)
            period = read_plan(command("partition", graph, devices, folder / "plan", *flags)).predicted.period_ms
            cells.append(f"{period:.1f} ({LAYERS * LAYER_MS / period:.1f}x)")
        print(f"{count:>7}  {cells[0]:>36}  {cells[1]:>13}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("measure", "predict"), help="default: both")
    parser.add_argument("--seconds", type=float, default=20, help="for each comparison")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part != "measure":
            predict(Path(folder))
        if arguments.part == "predict":
            return
        if is_isolated():
            measure(Path(folder), arguments.seconds)
            return
    download("minilm")
    python = isolated_python() or sys.exit("Ray is measured in a network namespace, and this system allows none.")
    sys.exit(subprocess.call([*python, "benchmarks.ray_pipeline", "measure", "--seconds", str(arguments.seconds)]))


if __name__ == "__main__":
    main()
