"""Partitions a generated model with 3 GB of external weights over four devices of 1 GiB.

python -m benchmarks.big_model [--gigabytes 3] [--folder DIR] [--server | --export] [--computed]

It needs free disk for three times the model, and with --server for six. --server does the job over HTTP instead, with
the bundle downloaded as a zip. With --computed, each weight is transposed by a node that the devices lack, so all
of them are computed while the pieces are written. --export sets the memory of `partita export` against that of one
session of the whole model.
"""

import argparse
import hashlib
import json
import math
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from onnx import TensorProto, helper

PARTITA = [sys.executable, "-m", "partita"]
WIDTH = 4096
# The peak that a child reports starts at its parent's, so the measured command is the child of a small process.
PEAK_OF_CHILD = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def save_model(folder: Path, gigabytes: float, computed: bool) -> None:
    """A chain of MatMul and Tanh. Its first weight is read again at the end, as tied embeddings are."""
    random, size = np.random.default_rng(0), 4 * WIDTH * WIDTH
    base = (random.standard_normal((WIDTH, WIDTH), np.float32) / math.sqrt(WIDTH)).astype(np.float32)
    weights = []
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(math.ceil(gigabytes * 1e9 / size)):
            np.roll(base, layer, axis=0).tofile(file)
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", "weights.bin"), ("offset", layer * size), ("length", size)):
                weight.external_data.add(key=key, value=str(value))
            weights.append(weight)
    nodes = []
    names = [weight.name for weight in weights]
    if computed:
        nodes += [helper.make_node("Transpose", [name], [f"{name}t"]) for name in names]
        names = [f"{name}t" for name in names]
    for layer, name in enumerate([*names, names[0]]):
        nodes.append(helper.make_node("MatMul", [f"h{layer}", name], [f"m{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"m{layer}"], [f"h{layer + 1}"]))
    first, last = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, WIDTH]) for n in ("h0", nodes[-1].output[0]))
    graph = helper.make_graph(nodes, "big", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def copy_and_hash(source: Path, target: Path) -> None:
    target.mkdir()
    for path in source.iterdir():
        shutil.copyfile(path, target / path.name)
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def verify(bundle: Path, model: Path) -> None:
    verdict = subprocess.check_output([*PARTITA, "verify", bundle, "--model", model], text=True)
    print(verdict.splitlines()[0])


def measure_command(command: list[str], model: Path, folder: Path) -> None:
    bundle, ours, baseline, peaks = folder / "bundle", [], [], []
    for _ in range(3):
        shutil.rmtree(bundle, ignore_errors=True)
        os.sync()
        start = time.perf_counter()
        copy_and_hash(model.parent, folder / "copy")
        baseline.append(time.perf_counter() - start)
        shutil.rmtree(folder / "copy")
        os.sync()
        start = time.perf_counter()
        peaks.append(peak_of(*command, "--out", bundle))
        ours.append(time.perf_counter() - start)
    plan = json.loads((bundle / "plan.json").read_text())
    seconds, baseline_seconds = statistics.median(ours), statistics.median(baseline)
    print(f"model: {size_of(model.parent) / 1e9:.2f} GB, on {[each['device'] for each in plan['subgraphs']]}")
    print(f"partition: {seconds:.1f} s, {seconds / baseline_seconds:.2f} times copying and hashing")
    print(f"peak memory: {max(peaks) / 1e6:.0f} MB")
    print(f"bundle: {size_of(bundle) / size_of(model.parent):.4f} times the model")
    verify(bundle, model)
    shutil.rmtree(bundle)


def peak_of(*command: str | Path) -> int:
    return int(subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *command]))


def measure_export(command: list[str], model: Path, folder: Path) -> None:
    subprocess.run([*command, "--out", folder / "bundle"], check=True, stdout=subprocess.DEVNULL)
    exporting = peak_of(*PARTITA, "export", folder / "bundle", "--out", folder / "app" / "app.onnx")
    session = peak_of(sys.executable, "-c", "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])", model)
    print(f"export: {size_of(folder / 'app') / size_of(model.parent):.4f} times the model")
    print(f"peak memory: {exporting / 1e6:.0f} MB, and {session / 1e6:.0f} MB for a session of the whole model")


def measure_server(command: list[str], model: Path, folder: Path) -> None:
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, zipped = f"http://127.0.0.1:{port}", folder / "download.zip"
    serve = [*PARTITA, "serve", "--port", str(port), "--data-dir", folder / "data"]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=600, trust_env=False) as http:
                http.get(f"{url}/healthz")
                plan = json.loads(subprocess.check_output([*command, "--server", url, "--json", "--out", folder / "b"]))
                shutil.rmtree(folder / "b")
                with http.stream("GET", f"{url}/v1/partitions/{plan['id']}/bundle") as reply, zipped.open("wb") as file:
                    file.writelines(reply.raise_for_status().iter_bytes(2**20))
            memory = psutil.Process(server.pid).memory_info().rss
        finally:
            server.terminate()
    shutil.rmtree(folder / "data")
    print(
        f"over HTTP: a zip of {zipped.stat().st_size / 1e9:.2f} GB, with the server at {memory / 1e6:.0f} MB after it"
    )
    verify(zipped, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--folder", type=Path)
    parser.set_defaults(measure=measure_command)
    parser.add_argument("--server", dest="measure", action="store_const", const=measure_server)
    parser.add_argument("--export", dest="measure", action="store_const", const=measure_export)
    parser.add_argument("--computed", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        model = folder / "model" / "model.onnx"
        model.parent.mkdir()
        save_model(model.parent, arguments.gigabytes, arguments.computed)
        count = math.ceil(arguments.gigabytes * 4 / 3)
        devices = [{"name": "npu", "count": count, "ops": ["MatMul", "Tanh"], "max_memory_bytes": "1GiB"}]
        (folder / "devices.json").write_text(json.dumps({"devices": devices}))
        command = [*PARTITA, "partition", str(model), "--devices", str(folder / "devices.json")]
        arguments.measure(command, model, folder)


if __name__ == "__main__":
    main()
