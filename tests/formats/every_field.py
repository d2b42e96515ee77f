"""Makes samples that use every field of the stored formats: `python -m tests.formats.every_field NAME`.

Run it with the release whose formats are to be kept.
"""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import helper

from tests.support.command import partita, partition, write_json
from tests.support.json_graphs import chain
from tests.support.onnx_models import CPU, floats, model_from, npu, saved
from tests.support.server import Server

SAMPLES = Path(__file__).with_name("samples")

MODELS = {
    "quantized": model_from(
        """g (float[2, 4] x) => (float[2, 4] y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  v = DequantizeLinear <axis = 1> (w, ws, wz)
        m = MatMul(a, v)  r = Relu(m)  p = QuantizeLinear(r, s, z)  b = DequantizeLinear(p, s, z)  y = Sin(b) }""",
        s=np.float32(0.05),
        z=np.int8(-128),
        w=np.arange(16, dtype=np.int8).reshape(4, 4),
        ws=np.float32([0.01, 0.02, 0.03, 0.04]),
        wz=np.zeros(4, np.int8),
    ),
    "rewritten": model_from(
        """g (float[64, 32] x) => (float[64, 32] y) {
        a = MatMul(x, w)  b = HardSwish(a)  c = MatMul(b, w)  d = Erf(c)  e = MatMul(d, w)  y = Sin(e) }""",
        w=floats(32, 32) / 8,
    ),
    "constrained": model_from(
        """g (float[batch, 32] x, bool flag, float gain, float[32] bias)
        => (float[batch, 32] y, seq(float[batch, 32]) s) {
        idle = Neg(x)  a = MatMul(x, w)  b = Add(a, bias)  c = Mul(b, gain)  d = Mish(c)  e = MatMul(d, u)
        f = If(flag) <then_branch = t () => (float[batch, 32] p) <float k = {2.0}> { p = Mul(e, k) },
                      else_branch = o () => (float[batch, 32] n) { n = LeakyRelu <alpha = 0.25> (e) }>
        h = Transpose <perm = [0, 1]> (f)  y = Relu(h)  s = SequenceConstruct(y, a) }""",
        w=floats(32, 32),
        u=floats(32, 32, seed=1),
        bias=floats(32),
    ),
}
helper.set_model_props(MODELS["constrained"], {"author": "example"})

GRAPH = {
    "inputs": {"pair": ["x0", "x1"]},
    "outputs": ["y", ["a"]],
    "nodes": [
        {"name": "left", "op": "conv", "inputs": ["x0"], "outputs": ["a"], "cost_ms": {"npu": 1, "cpu": 9}},
        {"name": "right", "op": "conv", "inputs": ["x1"], "outputs": ["b"], "weight_bytes": 64, "group": "tail"},
        {"name": "act", "op": "relu", "inputs": ["b"], "outputs": ["c"], "group": "tail", "attributes": {"k": [1, 2]}},
        {"name": "join", "op": "concat", "inputs": ["a", "c"], "outputs": ["y"]},
    ],
    "tensors": {"a": {"bytes": 4096, "dtype": "float32", "shape": ["n", None, 4]}, "stray": {"bytes": 1}},
}
LIMITED = {
    "name": "npu",
    "kind": "chip",
    "count": 2,
    "preset": "nnapi",
    "ops": [
        "Mish",
        {"op": "MatMul", "dtypes": ["float32"], "max_rank": 4, "constant_inputs": [1], "input_ranks": {0: [2]}},
        {"op": "LeakyRelu", "attributes": {"alpha": [0.25]}, "input_dtypes": {0: ["float32"]}},
    ],
    "nodes": ["If_0"],
    "except_ops": ["Softmax"],
    "opset": 13,
    "max_ir_version": 8,
    "gflops": 100,
    "memory_gb_per_s": 20,
    "launch_ms": 0.01,
    "link": {"gb_per_s": 8, "latency_ms": 0.001},
    "max_weight_bytes": 5000,
    "max_memory_bytes": "1MiB",
    "min_subgraph_size": 1,
    "max_subgraphs": 4,
    "runtime": {"provider": "cpu", "threads": 1, "fuser": "basic"},
    "resources": {"chip": 1},
}


def store_bundles(sample, scratch):
    paths = {name: saved(model, scratch, f"{name}.onnx") for name, model in MODELS.items()}
    limited = write_json(scratch / "limited.json", {"devices": [LIMITED, CPU]})
    costs, rules = sample / "costs.json", scratch / "rules.txt"
    fixed = ["--value", "gain=0.5"]
    assert partita("profile", paths["constrained"], "--devices", limited, "--out", costs, *fixed).status == 0
    unused = write_json(scratch / "unused.json", {"format_version": 1, "kinds": [{"kind": "dsp"}]})
    rules.write_text("Transpose\n")
    arithmetic = ["MatMul", "Mul", "Add", "Div", "Sub", "Neg", "Abs", "Exp", "Tanh", "Sigmoid", "Clip", "HardSigmoid"]
    requests = {
        "quantized": (npu({"op": "MatMul", "dtypes": ["int8"]}, "Relu", static_shapes_only=True), []),
        "rewritten": (npu(*arithmetic), ["--rewrite", "--approximate", "--pin", "Erf=npu"]),
        "constrained": (
            limited,
            [
                *(*fixed, "--pin", "Add=cpu", "--partition-config", rules, "--min-subgraph-size", 2),
                *("--preferred-costs", unused, "--costs", costs, "--fallback-costs", costs),
            ],
        ),
        "graph": (
            [{"name": "npu", "count": 2, "ops": ["conv", "relu"]}, {**CPU, "last_resort": True}],
            ["--partitioner", "cost-based", "--objective", "throughput", "--effort", 0.5, "--deadline-s", 60],
        ),
    }
    for name, (devices, flags) in requests.items():
        partition(paths.get(name, GRAPH), devices, scratch / f"{name}.zip", *flags)
        shutil.copy(scratch / f"{name}.zip", sample)
    explained = {name: partita("explain", sample / f"{name}.zip", "--json", "--no-advice").json() for name in requests}
    (sample / "explained.json").write_text(json.dumps(explained) + "\n")


def suspend_the_planner(server):
    """Only the worker that plans, since others check each request. It is the one that a sweep keeps busy."""
    sweep = {"graph": chain(*"a" * 300), "devices": npu("a"), "vary": {"npu.launch_ms": [*range(100)]}}
    before = {worker: worker.cpu_times().user for worker in server.workers()}
    server.http.post("/v1/sweeps", json=sweep).raise_for_status()
    max(server.workers(), key=lambda worker: worker.cpu_times().user - before.get(worker, 0)).suspend()


def store_unfinished_jobs(sample, scratch):
    """The data folder of a server that was killed with one job running and two queued."""
    model, later = saved(MODELS["constrained"], scratch).read_bytes(), {"Prefer": "respond-async"}
    with Server(scratch) as server:
        digest = server.http.post("/v1/models", files={"model": model}).json()["digest"]
        suspend_the_planner(server)
        form = {"devices": json.dumps([LIMITED, CPU]), "value": "gain=0.5", "pin": "Add=cpu", "max_subgraphs": "9"}
        requests = {
            "stored-model": {"json": {"model": digest, "devices": npu("MatMul")}},
            "form": {"data": form, "files": {"model": model, "costs": (sample / "costs.json").read_bytes()}},
            "graph": {"json": {"graph": GRAPH, "devices": npu("conv", "relu")}},
        }
        replies = {name: server.http.post("/v1/partitions", headers=later, **each) for name, each in requests.items()}
        jobs = {name: reply.raise_for_status().json()["id"] for name, reply in replies.items()}
        assert server.http.get(f"/v1/jobs/{jobs['graph']}").json()["state"] == "queued"
        server.stop(signal.SIGKILL)
    shutil.make_archive(sample / "data", "zip", server.data_dir)
    write_json(sample / "jobs.json", jobs)


if __name__ == "__main__":
    folder = SAMPLES / sys.argv[1] / "every-field"
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        store_bundles(folder, Path(temporary))
        store_unfinished_jobs(folder, Path(temporary))
