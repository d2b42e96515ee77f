"""Runs bundles and exports through the loaders of `examples/`, each in a process that has none of Partita."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime

from partita.planning.plan import Plan
from partita.runtime.assignments import name_in_model
from partita.runtime.runtime_settings import short_name

EXAMPLES = Path(__file__).parents[1] / "examples"
PLUG_INS = {"qnn": "onnxruntime_qnn", "webgpu": "onnxruntime_ep_webgpu"}

Feed = dict[str, np.ndarray]
Ran = list[tuple[str, str]]
"""The name and the provider of each kernel that ran."""

_PYTHON_APP = """
import importlib, importlib.util, os, sys
import numpy, onnxruntime
from load_export import open_export

assert not importlib.util.find_spec("partita"), "This environment has Partita."
options = onnxruntime.SessionOptions()
options.enable_profiling = True
session = open_export(sys.argv[1], map(importlib.import_module, sys.argv[3:]), sys.argv[2] or None, options)
outputs = session.run(None, dict(numpy.load("inputs.npz")))
numpy.savez("outputs.npz", **{each.name: value for each, value in zip(session.get_outputs(), outputs)})
os.replace(session.end_profiling(), "profile.json")
"""

_NODE_APP = """
import fs from "node:fs";
import { Tensor } from "onnxruntime-node";
import { openExport } from "./load_export.mjs";

const types = { float32: Float32Array, int64: BigInt64Array };
const [sessionFile, inputs, variant] = process.argv.slice(2);
const options = { variant: variant || undefined, enableProfiling: true, profileFilePrefix: "profile" };
const session = await openExport(sessionFile, options);
const feed = {};
for (const [name, { dtype, shape, file }] of Object.entries(JSON.parse(inputs))) {
  feed[name] = new Tensor(dtype, new types[dtype](new Uint8Array(fs.readFileSync(file)).buffer), shape);
}
Object.entries(await session.run(feed)).forEach(([name, { type, dims, data }], at) => {
  fs.writeFileSync(`output_${at}.bin`, data);
  console.log(JSON.stringify({ name, dtype: type, shape: dims }));
});
session.endProfiling();
await session.release();
"""


class AppError(Exception):
    """An app failed. It holds what the app printed."""


def stock_python(folder: Path, providers: Iterable[str]) -> Path:
    """The interpreter of a new environment with links to only NumPy, onnxruntime and these providers' plug-ins."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name in ("numpy", "onnxruntime", *(PLUG_INS[each] for each in providers)):
        package = Path(import_module(name).__file__).parent
        # A wheel keeps the libraries that it needs beside its package.
        for each in filter(Path.exists, (package, package.with_suffix(".libs"))):
            (packages / each.name).symlink_to(each)
    return folder / "bin" / "python"


def in_python(
    python: Path, session_file: Path, feed: Feed, folder: Path, providers: Iterable[str] = (), variant: str = ""
) -> tuple[Feed, Ran]:
    shutil.copy(EXAMPLES / "load_export" / "load_export.py", folder)
    np.savez(folder / "inputs.npz", **feed)
    _run([python, "-E", "-c", _PYTHON_APP, session_file, variant, *(PLUG_INS[each] for each in providers)], folder)
    return dict(np.load(folder / "outputs.npz")), _kernels(folder / "profile.json")


def in_node(modules: Path, session_file: Path, feed: Feed, folder: Path, variant: str = "") -> tuple[Feed, Ran]:
    """`modules` is a `node_modules` that has onnxruntime-node, and `folder` is empty."""
    (folder / "node_modules").symlink_to(modules)
    shutil.copy(EXAMPLES / "load_export" / "load_export.mjs", folder)
    (folder / "app.mjs").write_text(_NODE_APP)
    inputs = {
        name: {"dtype": str(value.dtype), "shape": value.shape, "file": _raw(value, folder / f"{at}.bin").name}
        for at, (name, value) in enumerate(feed.items())
    }
    done = _run(["node", "app.mjs", session_file, json.dumps(inputs), variant], folder)
    (profile,) = folder.glob("profile*.json")
    return dict(_raw_outputs(done.stdout, folder)), _kernels(profile)


def build_cpp(prefix: str | Path, folder: Path) -> Path:
    """Builds with the headers in `prefix`, and the library in onnxruntime's wheel, which is as new as the plug-ins."""
    (library,) = Path(onnxruntime.__file__).with_name("capi").glob("libonnxruntime.so.*")
    (folder / "include").symlink_to(Path(prefix, "include").absolute())
    (folder / "lib").mkdir()
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (folder / "lib" / name).symlink_to(library)
    subprocess.run([EXAMPLES / "cpp" / "build.sh", folder, folder / "run_bundle"], check=True)
    return folder / "run_bundle"


def in_cpp(
    program: Path,
    source: Path,
    steps: Sequence[Sequence[np.ndarray | None]],
    folder: Path,
    providers: Iterable[str] = (),
) -> tuple[list[tuple[str, np.ndarray]], str]:
    """The outputs of every step, and the program's warnings. A step has the model's inputs in order."""
    words = []
    for package in (import_module(PLUG_INS[each]) for each in providers):
        words += ["--plug-in", f"{package.get_ep_name()}={package.get_library_path()}"]
    for number, values in enumerate(steps):
        words += ["--then"] * bool(number)
        for at, value in enumerate(values):
            if value is None:
                words.append("-")
            else:
                words.append(f"{_raw(value, folder / f'{number}-{at}.bin')}@{'x'.join(map(str, value.shape))}")
    done = _run([program, source, folder, *words], folder)
    return _raw_outputs(done.stdout, folder), done.stderr


def misplaced(plan: Plan, ran: Ran) -> list[str]:
    """How the kernels that ran differ from the plan. Each piece of QNN is one kernel, and has no node's name."""
    provider_of = {instance.name: short_name(instance.runtime.provider) for instance in plan.instances}
    planned = {
        node: provider_of[subgraph.device]
        for subgraph in plan.subgraphs
        for node in set(subgraph.nodes) - set(subgraph.weight_nodes)
    }
    kernels = [(name if name in planned else name_in_model(name), short_name(provider)) for name, provider in ran]
    faults = [f"{node} ran on {provider}" for node, provider in kernels if planned.get(node, provider) != provider]
    pieces = sum(provider_of[subgraph.device] == "qnn" for subgraph in plan.subgraphs)
    if (on_qnn := sum(provider == "qnn" for _, provider in kernels)) != pieces:
        faults.append(f"{on_qnn} of {pieces} pieces ran on qnn")
    unseen = set(planned.values()) - {"qnn"} - {provider for node, provider in kernels if node in planned}
    return faults + [f"none of the plan's nodes ran on {provider}" for provider in unseen]


def _run(command: list, folder: Path) -> subprocess.CompletedProcess:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise AppError(f"Exit status {done.returncode}: {done.stderr}")
    return done


def _raw(value: np.ndarray, path: Path) -> Path:
    value.tofile(path)
    return path


def _raw_outputs(printed: str, folder: Path) -> list[tuple[str, np.ndarray]]:
    # QNN prints too.
    described = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return [
        (each["name"], np.fromfile(folder / f"output_{at}.bin", each["dtype"]).reshape(each["shape"]))
        for at, each in enumerate(described)
    ]


def _kernels(profile: Path) -> Ran:
    return [
        (event["name"].removesuffix("_kernel_time"), event["args"]["provider"])
        for event in json.loads(profile.read_text())
        if event["name"].endswith("_kernel_time")
    ]
