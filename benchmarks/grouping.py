"""Grouping against ONNX Runtime's, and how the whole job grows with the graph.

python -m benchmarks.grouping
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx

from benchmarks.real_models import download
from partita.api.request import PartitionRequest
from partita.basics.text_tables import text_table
from partita.devices.devices_file import devices_from
from partita.planning.inputs.topology import Topology
from partita.planning.problem import Problem
from partita.planning.subgraph_groups import group


def medians(jobs: list[Callable[[], object]], rounds: int) -> list[float]:
    """Seconds for each job, taken in turns so that drift hits all alike."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, taken in zip(jobs, seconds, strict=True):
            start = time.perf_counter()
            job()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in seconds]


def against_onnxruntime(name: str) -> list[str]:
    """Each side tests support and groups: once with the graph's connections at hand, and once finding them too."""
    from onnxruntime.tools.mobile_helpers import usability_checker as peer

    checker = peer._SupportedOpsChecker(Path(peer.__file__).with_name("nnapi_supported_ops.md"))
    ops = [op.removeprefix("ai.onnx:") for op in checker._ops]
    request = PartitionRequest(download(name), devices_from([{"name": "npu", "ops": ops}, {"name": "cpu", "ops": "*"}]))
    priced = request.problem(request.read().graph)
    graph = onnx.load(request.model).graph
    connections = peer.get_producer_consumer_maps(graph)

    def ours(topology: Topology | None = priced.topology) -> int:
        problem = Problem(priced.graph, priced.devices, priced.costs, priced.options, topology=topology)
        return sum(instance == 0 for instance, _ in group(problem, [allowed[0] for allowed in problem.allowed]))

    def theirs() -> int:
        return int(peer._check_partitioning_for_graph(graph, *connections, checker, set(), False, {}).num_partitions)

    jobs = [ours, theirs, lambda: ours(None), lambda: peer.check_partitioning(graph, checker, False)]
    our_time, their_time, our_whole, their_whole = medians(jobs, 21)
    times = (f"{1000 * our_time:.1f} ms", f"{1000 * their_time:.1f} ms")
    ratios = (f"{their_time / our_time:.1f}x", f"{their_whole / our_whole:.1f}x")
    return [name, str(ours()), str(theirs()), *times, *ratios]


def residual_chain(size: int) -> list[tuple[str, list[str], str]]:
    """Operator, inputs and output of each node. One in twenty is unsupported."""
    dice, nodes = random.Random(0), []
    for at in range(1, size + 1):
        op = "Erf" if dice.random() < 0.05 else "Add" if at % 4 == 0 else "Relu"
        nodes.append((op, [f"t{at - 1}", f"t{at - 4}"] if op == "Add" else [f"t{at - 1}"], f"t{at}"))
    return nodes


def save_json(size: int, path: Path) -> None:
    nodes = [{"name": made, "op": op, "inputs": read, "outputs": [made]} for op, read, made in residual_chain(size)]
    path.write_text(json.dumps({"inputs": ["t0"], "outputs": [f"t{size}"], "nodes": nodes}))


def save_onnx(size: int, path: Path) -> None:
    nodes = [onnx.helper.make_node(op, read, [made]) for op, read, made in residual_chain(size)]
    first, last = (onnx.helper.make_tensor_value_info(f"t{at}", onnx.TensorProto.FLOAT, [1, 8]) for at in (0, size))
    graph = onnx.helper.make_graph(nodes, "chain", [first], [last])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)


def growth(kind: str, save: Callable[[int, Path], None], folder: Path) -> list[str]:
    def command(size: int) -> Callable[[], object]:
        model = folder / f"{kind}-{size}"
        save(size, model)
        words = [sys.executable, "-m", "partita", "partition", model, "--devices", "nnapi", "--out", f"{model}.out"]
        return lambda: subprocess.run(words, check=True, capture_output=True)

    start_up, small, large = medians([command(size) for size in (10, 10_000, 100_000)], 3)
    net = (large - start_up) / (small - start_up)
    return [kind, f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x", f"{net:.1f}x"]


def main() -> None:
    header = ["model", "subgraphs", "ONNX Runtime's", "time", "ONNX Runtime's", "faster by", "with connections"]
    print(text_table([header, *map(against_onnxruntime, ("kokoro", "piper"))]), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        rows = [growth(kind, save, Path(folder)) for kind, save in (("JSON", save_json), ("ONNX", save_onnx))]
    print(text_table([["whole command", "10,000 nodes", "100,000", "ratio", "less start-up"], *rows]))


if __name__ == "__main__":
    main()
