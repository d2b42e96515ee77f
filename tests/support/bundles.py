"""Bundles for the tests of running."""

import json
import threading
import time

import numpy as np

from tests.support.command import partition
from tests.support.onnx_models import floats, model_from, saved

FOREVER = np.array(2**62)


def bundle_of(folder, model, devices, *flags):
    """The bundle's path. The model is beside it, as model.onnx."""
    partition(saved(model, folder), devices, folder / "bundle", *flags)
    return folder / "bundle"


def devices_for(*ops, **fields):
    """A device for each list of operators, named a, b, c..., then a CPU."""
    devices = [{"name": chr(ord("a") + n), "ops": list(own), "runtime": {"threads": 1}} for n, own in enumerate(ops)]
    return [*({**device, **fields} for device in devices), {"name": "cpu", "ops": "*", "runtime": {"threads": 1}}]


def layers():
    """Three MatMuls with a Tanh after each: six subgraphs under `devices_for(["MatMul"])`."""
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        m0 = MatMul(x, w0) t0 = Tanh(m0) m1 = MatMul(t0, w1) t1 = Tanh(m1) m2 = MatMul(t1, w2) y = Tanh(m2)
    }"""
    return model_from(text, **{f"w{n}": floats(8, 8, seed=n) / 3 for n in range(3)})


def lookup():
    """Under `devices_for(["Neg"], ["Gather"])`, subgraph 1 fails for an index beyond 3."""
    return model_from("g (float[4] x, int64 i) => (float y) { n = Neg(x) g = Gather(n, i) y = Abs(g) }")


def counting():
    """Adds 1 to -x, n times, in a loop that is subgraph 1 under `devices_for(["Neg"])`."""
    return model_from("""g (float x, int64 n) => (float y) {
        start = Neg(x)
        y = Loop(n, "", start) <body = b (int64 i, bool c, float v) => (bool c2, float v2) {
            c2 = Identity(c) one = Constant<value = float {1}>() v2 = Add(v, one)
        }>
    }""")


def plan_of(bundle):
    return json.loads((bundle / "plan.json").read_text())


def edit_plan(bundle, change):
    plan = plan_of(bundle)
    change(plan)
    (bundle / "plan.json").write_text(json.dumps(plan))


def npz(path, **arrays):
    np.savez(path, **arrays)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "partita-worker"]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
