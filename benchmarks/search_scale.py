"""The strategies on real models, and how their time grows with the graph.

    python -m benchmarks.search_scale [--models piper] [--verify] [--copies 10]

The devices are two accelerators with NNAPI's operators, in every form, behind a link, and a CPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.real_models import MODELS, download, inputs_for, nnapi_operator_names
from partita.api.options import Options
from partita.api.request import PartitionRequest
from partita.basics.options.parsing import parse_options
from partita.devices.devices_file import devices_from
from partita.modelgraph.graph import Graph
from partita.partitioners.registry import BUILT_IN
from partita.planning.planner import plan_of, solve

DEVICES = [
    {
        "name": "npu",
        "count": 2,
        "ops": nnapi_operator_names(),
        "launch_ms": 0.05,
        "link": {"gb_per_s": 8, "latency_ms": 0.01},
    },
    {"name": "cpu", "ops": "*"},
]


def in_series(graph: Graph, copies: int) -> Graph:
    """Copies of `graph`, each waiting for the one before."""
    nodes, tensors = [], {}
    for copy in range(copies):

        def named(names: tuple[str, ...], copy: int = copy) -> tuple[str, ...]:
            fed = f"{copy - 1}/{graph.outputs[0]}"
            return tuple(dict.fromkeys(fed if copy and name in graph.inputs else f"{copy}/{name}" for name in names))

        tensors |= {f"{copy}/{name}": tensor for name, tensor in graph.tensors.items()}
        nodes += [
            replace(
                node,
                name=f"{copy}/{node.name}",
                inputs=named(node.inputs),
                outputs=named(node.outputs),
                weights=named(node.weights),
            )
            for node in graph.nodes
        ]
    inputs, outputs = [f"0/{name}" for name in graph.inputs], [f"{copies - 1}/{name}" for name in graph.outputs]
    return Graph(tuple(nodes), tensors, tuple(inputs), tuple(outputs), inputs, outputs, graph.runnable)


def partita(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "partita", *map(str, words)], check=True, capture_output=True)


def whole_commands(name: str, arguments: argparse.Namespace) -> None:
    for strategy in BUILT_IN:
        with tempfile.TemporaryDirectory() as folder:
            devices, out, inputs = (Path(folder, each) for each in ("devices.json", "bundle", "inputs.npz"))
            devices.write_text(json.dumps({"devices": DEVICES}))
            flags = ["--partitioner", strategy, "--objective", arguments.objective]
            start = time.perf_counter()
            partita("partition", download(name), "--devices", devices, "--out", out, *flags)
            seconds = time.perf_counter() - start
            if arguments.verify:
                np.savez(inputs, **inputs_for(name))
                partita("verify", out, "--model", download(name), "--inputs", inputs)
            plan = json.loads((out / "plan.json").read_text())
        ms = plan["predicted"]["latency_ms" if arguments.objective == "latency" else "period_ms"]
        figures = (
            f"{ms:.2f} ms, bound {plan['predicted']['lower_bound_ms'] / ms:.2f}, {len(plan['subgraphs'])} subgraphs"
        )
        print(f"{name}, {strategy}: {figures}, {seconds:.1f} s{', verified' * arguments.verify}", flush=True)


def growth(name: str, arguments: argparse.Namespace) -> None:
    for strategy in ("branch-parallel", "cost-based"):
        options = parse_options(Options, {"partitioner": strategy, "objective": arguments.objective})
        request = PartitionRequest(download(name), devices_from(DEVICES), options, trusted=True)
        graph, seconds = request.read().graph, []
        for copies in (1, arguments.copies):
            problem = request.problem(in_series(graph, copies))
            start = time.perf_counter()
            plan = plan_of(problem, request.options["partitioner"], solve(problem, request.partitioner()))
            seconds.append(time.perf_counter() - start)
            print(f"{name} x {copies}, {strategy}: {len(problem.nodes)} nodes, {seconds[-1]:.1f} s, {plan.predicted}")
        print(
            f"{name}, {strategy}: {arguments.copies} times the nodes take {seconds[1] / seconds[0]:.1f} times as long"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--objective", choices=["latency", "throughput"], default="latency")
    parser.add_argument("--verify", action="store_true", help="run each bundle against its model")
    parser.add_argument("--copies", type=int, help="time planning alone, on one copy of the graph and on this many")
    arguments = parser.parse_args()
    for name in arguments.models:
        (growth if arguments.copies else whole_commands)(name, arguments)


if __name__ == "__main__":
    main()
