"""A chain of WebGPU pieces whose tensors stay on the device, against the same pieces joined through the host.

python -m benchmarks.device_memory [--seconds 10]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

import partita
from benchmarks.execution import show
from partita.execution.profiler.stopwatch import one_by_one, timed
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session

PIECES = 8
SIDES = (64, 256, 1024)
WEBGPU = {"provider": "webgpu", "strict": True}


class NodeByNode(partita.ModelPartitioner):
    name = "node-by-node"

    def place(self, problem: partita.Problem) -> partita.Placement:
        names = [node.name for node in problem.nodes]
        return partita.Placement(dict.fromkeys(names, "gpu"), [[name] for name in names])


def chain(side: int) -> onnx.ModelProto:
    nodes = " ".join(f"t{n + 1} = Tanh(t{n})" for n in range(PIECES))
    graph = f"g (float[{side}, {side}] t0) => (float[{side}, {side}] t{PIECES}) {{ {nodes} }}"
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')


def measure(side: int, bundle: Path, seconds: float) -> None:
    model, x = chain(side), np.random.default_rng(0).normal(size=(side, side)).astype(np.float32)
    plan = partita.partition(
        model, [{"name": "gpu", "ops": "*", "runtime": WEBGPU}], partitioner=NodeByNode, out=bundle
    )
    pieces = [(open_session(bundle / each.file, Runtime(**WEBGPU)), each.input_names[0]) for each in plan.subgraphs]
    whole = open_session(model.SerializeToString(), Runtime(**WEBGPU), alone=True)

    def through_the_host() -> np.ndarray:
        value = x
        for session, name in pieces:
            (value,) = session.run(None, {name: value})
        return value

    with partita.Executor.open(bundle) as executor:
        np.testing.assert_array_equal(executor.run({"t0": x})[plan.outputs[0]], through_the_host())
        jobs = {
            "plan": one_by_one(lambda: executor.run({"t0": x})),
            "by the host": one_by_one(through_the_host),
            "whole model": one_by_one(lambda: whole.run(None, {"t0": x})),
        }
        times = timed(jobs, seconds)
    title = f"{PIECES} pieces on WebGPU, with {x.nbytes // 1024:,} KiB at each cut"
    show(title, times, time_over_by_the_host=("plan", "by the host"), time_over_whole=("plan", "whole model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        for side in SIDES:
            measure(side, Path(folder, "bundle"), seconds)


if __name__ == "__main__":
    main()
