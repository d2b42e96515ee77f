"""Files to start from: a network with two branches, and devices for it."""

import json
from collections.abc import Callable

from partita.basics.errors import InputError, did_you_mean, listed, quoted

_DEVICES_YAML = """\
# In priority order. The last device is the fallback.
devices:
  - name: npu
    count: 2
    ops: [Conv, BatchNormalization, Relu]
    gflops: 500
    memory_gb_per_s: 50
    launch_ms: 0.02
    link: {gb_per_s: 16, latency_ms: 0.01}
  - name: cpu
    ops: "*"
    gflops: 50
    memory_gb_per_s: 10
"""


def _graph() -> bytes:
    nodes = [
        {"name": f"{op}_{branch}", "op": op, "inputs": [f"{read}{branch}"], "outputs": [f"{made}{branch}"]}
        for branch in range(2)
        for op, read, made in (("conv2d", "x", "c"), ("batch_norm", "c", "b"), ("relu", "b", "r"))
    ]
    nodes.append({"name": "concat_0", "op": "concat", "inputs": ["r0", "r1"], "outputs": ["y"]})
    rows = ",\n".join(f"    {json.dumps(node)}" for node in nodes)
    return f'{{\n  "inputs": ["x0", "x1"],\n  "outputs": ["y"],\n  "nodes": [\n{rows}\n  ]\n}}\n'.encode()


def _graph_devices() -> bytes:
    devices = [{"name": "npu", "count": 2, "ops": ["conv2d", "batch_norm", "relu"]}, {"name": "cpu", "ops": "*"}]
    rows = ",\n".join(f"    {json.dumps(device)}" for device in devices)
    return f'{{\n  "devices": [\n{rows}\n  ]\n}}\n'.encode()


def _model() -> bytes:
    from partita.modelgraph.example_model import two_branches

    return two_branches()


_MAKERS: dict[str, Callable[[], bytes]] = {
    "two-branches.onnx": _model,
    "two-branches.devices.yaml": _DEVICES_YAML.encode,
    "two-branches.graph.json": _graph,
    "two-branches.devices.json": _graph_devices,
}
EXAMPLE_NAMES = tuple(_MAKERS)


def example_bytes(name: str) -> bytes:
    if name not in _MAKERS:
        hint = did_you_mean(name, EXAMPLE_NAMES) or f" Choose from {listed(EXAMPLE_NAMES)}."
        raise InputError("not-found", f"There is no example {quoted(name)}.{hint}")
    return _MAKERS[name]()
