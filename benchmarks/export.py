"""Whether exports of real models run as planned on stock runtimes, and how long an export of CPU pieces takes.

    python -m benchmarks.export EXPORTS [MODEL...] [--on qnn|webgpu] [--preset] [--cpp PREFIX] [--node NODE_MODULES]
    python -m benchmarks.export EXPORTS [MODEL...] --time [--rounds N]

EXPORTS, the models and their inputs are those of `benchmarks.accuracy`. Each model is cut between a provider and the
CPU, exported, and run by the loaders of `examples/`, on an input that planning didn't see. Python's runs in a new
environment without Partita. The assignment is read from onnxruntime's profile of that run, and the outputs are set
against the whole model's. C++ writes no profile, so its outputs must be Python's, bit for bit. The exit status is 1 if
a row fails.

`--time` cuts each model between two devices that the CPU stands in for. In each round, the export and two sessions of
the whole model run once each. A ratio is the median over the rounds, with its quartiles. The second
whole model's shows the noise.
"""

import argparse
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

import partita
from benchmarks import stock_apps
from benchmarks.accuracy import CPU, SEEN, Row, options_of, rows_in, run_by_name, sqnr_db
from benchmarks.asking import QNN
from benchmarks.stock_apps import Feed, misplaced

# A provider may take a whole model. Without these operators, it must share it with the CPU.
KEPT_OFF = {"minilm": ["Softmax"], "resnet": ["MaxPool", "Gemm"], "flan-t5": ["Softmax"], "piper": ["Tanh"]}
MODELS = {"qnn": list(KEPT_OFF), "webgpu": ["minilm", "resnet"]}
RUNTIMES = {"qnn": QNN, "webgpu": {"provider": "webgpu"}}
PRESETS = {"qnn": "qnn-htp", "webgpu": "webgpu"}
# WebGPU computes in float32.
WEBGPU_DB = 80
WARM_UP = 3


def verdict(faults: list[str], outputs: Feed, wanted: Feed, least_db: float) -> list[str]:
    worst = min(sqnr_db(outputs[name], value) for name, value in wanted.items())
    faults = faults + [f"under {least_db} dB"] * (worst < least_db)
    return [f"{worst:.1f}", f"FAILED: {'; '.join(faults[:3])}" if faults else "passed"]


def placement_lines(
    name: str, row: Row, provider: str, folder: Path, arguments: argparse.Namespace
) -> Iterator[list[str]]:
    model, feeds = row.model(), list(row.feeds())
    feed, least_db = feeds[SEEN], row.least_db if provider == "qnn" else WEBGPU_DB
    wanted = run_by_name(onnxruntime.InferenceSession(model), feed)
    support = {"preset": PRESETS[provider]} if arguments.preset else {"ask_provider": True}
    device = {"name": provider, **support, "except_ops": KEPT_OFF[name], "runtime": RUNTIMES[provider]}
    options = options_of(row, feeds) | {"samples": feeds[: SEEN if row.with_samples else 1]}
    plan = partita.partition(model, [device, CPU], out=folder / "bundle", **options)
    exported = partita.export(folder / "bundle", folder / "model.onnx", samples=feeds[:1])
    session_file = Path(exported.session_file).absolute()
    start = [name, provider, *(str(instance.subgraphs) for instance in plan.instances)]
    uncut = [] if all(instance.subgraphs for instance in plan.instances) else ["not cut"]

    with tempfile.TemporaryDirectory() as scratch:
        apps = {app: Path(tempfile.mkdtemp(dir=scratch)) for app in ("environment", "python", "cpp", "node")}
        python = stock_apps.stock_python(apps["environment"], [provider])
        in_python, ran = stock_apps.in_python(python, session_file, feed, apps["python"], [provider])
        yield [*start, "Python", *verdict(uncut + misplaced(plan, ran), in_python, wanted, least_db)]
        if arguments.cpp:
            program, values = stock_apps.build_cpp(arguments.cpp, apps["cpp"]), [feed[each] for each in plan.inputs]
            outputs = dict(stock_apps.in_cpp(program, session_file, [values], apps["cpp"], [provider])[0])
            unlike = [f"{each} isn't Python's" for each in wanted if not np.array_equal(outputs[each], in_python[each])]
            yield [*start, "C++", *verdict(unlike, outputs, wanted, least_db)]
        # onnxruntime-node takes no plug-in, and has WebGPU built in.
        if arguments.node and provider == "webgpu":
            outputs, ran = stock_apps.in_node(arguments.node.absolute(), session_file, feed, apps["node"])
            yield [*start, "Node.js", *verdict(misplaced(plan, ran), outputs, wanted, least_db)]


def settings() -> onnxruntime.SessionOptions:
    """Options under which a session that has just run takes no core from the next."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def time_line(name: str, row: Row, folder: Path, rounds: int) -> list[str]:
    model, feed = row.model(), next(iter(row.feeds()))
    # The sizes stay open, since fixed ones would give the export a start on the whole model.
    devices = [{"name": "first", "ops": "*", "except_ops": KEPT_OFF[name]}, CPU]
    plan = partita.partition(model, devices, out=folder / "bundle")
    exported = partita.export(folder / "bundle", folder / "model.onnx", samples=[feed])
    open_export = runpy.run_path(str(stock_apps.EXAMPLES / "load_export" / "load_export.py"))["open_export"]
    sessions = [onnxruntime.InferenceSession(model, settings()) for _ in range(2)]
    sessions.append(open_export(exported.session_file, options=settings()))
    seconds = np.empty((len(sessions), WARM_UP + rounds))
    for turn in range(WARM_UP + rounds):
        for at, session in enumerate(sessions):
            began = time.perf_counter()
            session.run(None, feed)
            seconds[at, turn] = time.perf_counter() - began
    whole, again, export = seconds[:, WARM_UP:]
    ratios = [
        "{1:.3f} ({0:.3f} to {2:.3f})".format(*np.percentile(each / whole, [25, 50, 75])) for each in (export, again)
    ]
    return [name, str(len(plan.subgraphs)), f"{1e3 * np.median(whole):.2f}", *ratios]


def lines(arguments: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    rows = rows_in(arguments.exports, scratch)
    for provider in ["cpu"] if arguments.time else arguments.on or MODELS:
        for name in arguments.models or MODELS.get(provider, KEPT_OFF):
            folder = (arguments.keep or scratch) / f"{name}-{provider}"
            folder.mkdir(parents=True, exist_ok=True)
            if arguments.time:
                yield time_line(name, rows[name], folder, arguments.rounds)
            else:
                yield from placement_lines(name, rows[name], provider, folder, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exports", type=Path, metavar="EXPORTS")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(KEPT_OFF)}")
    parser.add_argument("--on", choices=MODELS, action="append", help="default: both")
    parser.add_argument("--preset", action="store_true", help="plan from presets, which is quicker than asking")
    parser.add_argument("--cpp", type=Path, metavar="PREFIX", help="also run from C++: see examples/cpp/build.sh")
    parser.add_argument("--node", type=Path, metavar="NODE_MODULES", help="also run from this onnxruntime-node")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the bundles and the exports in this folder")
    parser.add_argument("--time", action="store_true", help="time exports of CPU pieces")
    parser.add_argument("--rounds", type=int, default=150, metavar="N")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - KEPT_OFF.keys():
        parser.error(f"There is no model {', '.join(sorted(unknown))}.")
    if arguments.time:
        heads = ["model", "pieces", "whole, ms", "export / whole", "whole / whole"]
    else:
        heads = ["model", "provider", "its pieces", "CPU pieces", "app", "dB", "verdict"]
    table = [f"| {' | '.join(heads)} |", "| --- " * len(heads) + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        for line in lines(arguments, Path(scratch)):
            table.append(f"| {' | '.join(line)} |")
            print(table[-1], flush=True)
    # The providers print too.
    print("", *table, sep="\n")
    sys.exit(any("FAILED" in line for line in table))


if __name__ == "__main__":
    main()
