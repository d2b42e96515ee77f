"""Subgraphs and predicted latency with and without --rewrite, on each preset, and whether the pieces still match.

python -m benchmarks.rewrites [MODEL...] [--preset NAME]... [--checker SCRIPT] [-- FLAGS OF partition]

Each preset gets a launch of 0.05 ms and a link of 8 GB/s and 0.01 ms, unless --bare is given.
SCRIPT is run as `python SCRIPT MODEL BUNDLE INPUTS.npz`, in place of `partita verify`.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.real_model_subgraphs import matches
from benchmarks.real_models import MODELS, download, inputs_for
from benchmarks.rewrite_models import lstm_tagger, mobilenet_v3
from partita.devices.spec import PRESET_NAMES
from tests.support.command import partition
from tests.support.onnx_oracle import run_whole

GENERATED = {"mobilenet-v3": mobilenet_v3, "lstm-tagger": lstm_tagger}
_HAND_OVER = {"launch_ms": 0.05, "link": {"gb_per_s": 8, "latency_ms": 0.01}}


def model_and_inputs(name: str, folder: Path) -> tuple[Path, dict[str, np.ndarray]]:
    if name not in GENERATED:
        return download(name), inputs_for(name)
    model = GENERATED[name]()
    onnx.save(model, folder / "model.onnx")
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return folder / "model.onnx", {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}


def worst_piece(model: Path, bundle: Path, feed: dict[str, np.ndarray]) -> float:
    """The largest error of any piece that is fed the whole model's own tensors, as a share of its result's size.

    Where a model amplifies rounding, this tells a wrong rewrite from one that only rounds differently.
    """
    subgraphs = json.loads((bundle / "plan.json").read_text())["subgraphs"]
    whole = onnx.load(model)
    cuts = {name for subgraph in subgraphs for name in subgraph["output_names"]}
    cuts &= {name for node in whole.graph.node for name in node.output} - {each.name for each in whole.graph.output}
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(cuts))
    values, worst = feed | run_whole(whole, feed), 0.0
    for subgraph in subgraphs:
        made = run_whole(bundle / subgraph["file"], {name: values[name] for name in subgraph["input_names"]})
        for name, got in made.items():
            want = values.setdefault(name, got).astype(float)
            same = (got == want) | (np.isnan(got.astype(float)) & np.isnan(want))
            error = np.nan_to_num(np.abs(got[~same] - want[~same]), nan=np.inf).max(initial=0)
            worst = max(worst, error / np.abs(want[np.isfinite(want)]).max(initial=1e-9))
    return worst


def sensitivity(model: Path, feed: dict[str, np.ndarray]) -> float:
    """How far the uncut model's first output moves, as a share of its norm, when inputs move by one rounding step."""
    nudged = {name: np.nextafter(x, np.inf) if x.dtype.kind == "f" else x for name, x in feed.items()}
    before, after = (next(iter(run_whole(model, each).values())) for each in (feed, nudged))
    return float(np.linalg.norm(after - before) / np.linalg.norm(before)) if before.shape == after.shape else np.inf


def accelerator_subgraphs(plan: dict[str, Any]) -> int:
    return sum(subgraph["device"] != "cpu" for subgraph in plan["subgraphs"])


def compare(name: str, preset: str, arguments: argparse.Namespace, flags: list[str]) -> bool:
    devices = [{"name": "npu", "preset": preset, **({} if arguments.bare else _HAND_OVER)}, {"name": "cpu", "ops": "*"}]
    with tempfile.TemporaryDirectory() as scratch:
        bundle, inputs = Path(scratch, "bundle"), Path(scratch, "inputs.npz")
        model, feed = model_and_inputs(name, Path(scratch))
        np.savez(inputs, **feed)
        shapes = [f"--shape={key}={'x'.join(map(str, value.shape))}" for key, value in feed.items()]
        plans, seconds = [], []
        for more in ([], ["--rewrite", *["--approximate"] * arguments.approximate]):
            start = time.process_time()
            plans.append(partition(model, devices, bundle, "--min-sqnr-db=none", *shapes, *flags, *more))
            seconds.append(time.process_time() - start)
        is_same = matches(model, bundle, inputs, arguments.checker)
        verdict = "yes"
        if not is_same:
            verdict = f"NO; piece by piece, to {worst_piece(model, bundle, feed):.0e}"
            verdict += f"; one rounding step of input moves the model by {sensitivity(model, feed):.0%}"
    before, after = (plan["predicted"]["latency_ms"] for plan in plans)
    counts = [accelerator_subgraphs(plan) for plan in plans]
    cells = (name, preset, len(plans[1]["rewrites"]), f"{counts[0]} → {counts[1]}", f"{before:.2f} → {after:.2f}")
    timing = f"{seconds[0]:.1f} → {seconds[1]:.1f}"
    print(f"| {' | '.join(map(str, cells))} | {timing} | {verdict} |", flush=True)
    return is_same and after <= before and (name != "mobilenet-v3" or bool(flags) or counts[1] == 1)


def main() -> int:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*GENERATED, *MODELS])
    parser.add_argument("--preset", action="append", choices=PRESET_NAMES)
    parser.add_argument("--bare", action="store_true", help="launches and moves are free")
    parser.add_argument("--approximate", action="store_true")
    parser.add_argument("--checker", type=Path)
    arguments = parser.parse_args(words[:end])
    print("| model | preset | rewrites | accelerator subgraphs | predicted ms | CPU s to partition | outputs match |")
    print("| --- " * 7 + "|")
    presets = [name for name in PRESET_NAMES if not name.endswith("-strict")]
    cases = [(name, preset) for name in arguments.models for preset in arguments.preset or presets]
    outcomes = [compare(name, preset, arguments, words[end + 1 :]) for name, preset in cases]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
