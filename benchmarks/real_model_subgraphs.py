"""Four real models on NNAPI and a CPU: our accelerator subgraphs beside ONNX Runtime's, and whether the pieces match.

python -m benchmarks.real_model_subgraphs [--checker SCRIPT]

SCRIPT is run as `python SCRIPT MODEL BUNDLE INPUTS.npz`, in place of `partita verify`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.real_models import MODELS, download, inputs_for, nnapi_operator_names
from tests.support.command import partita, partition

ORT_SUBGRAPHS = {"minilm": 19, "minilm-quantized": 43, "kokoro": 85, "piper": 187}
"""What `onnxruntime_subgraphs` gives, for tests to compare with."""


def onnxruntime_subgraphs(model: Path) -> int:
    from onnxruntime.tools.mobile_helpers.usability_checker import check_nnapi_partitions

    return check_nnapi_partitions(onnx.load(model), require_fixed_input_sizes=False).num_partitions


def matches(model: Path, bundle: Path, inputs: Path, checker: Path | None) -> bool:
    if checker:
        return subprocess.run([sys.executable, checker, model, bundle, inputs], capture_output=True).returncode == 0
    return partita("verify", bundle, "--model", model, "--inputs", inputs).status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--checker", type=Path)
    arguments = parser.parse_args()
    by_name = [{"name": "nnapi", "ops": nnapi_operator_names()}, {"name": "cpu", "ops": "*"}]
    print(
        "| model | ONNX Runtime | operator names | `preset: nnapi` | outputs match |\n| --- | --- | --- | --- | --- |"
    )
    all_good = True
    for name in arguments.models:
        model, counts, same = download(name), [], True
        with tempfile.TemporaryDirectory() as scratch:
            bundle, inputs = Path(scratch, "bundle"), Path(scratch, "inputs.npz")
            np.savez(inputs, **inputs_for(name))
            for devices in (by_name, "nnapi"):
                plan = partition(model, devices, bundle)
                counts.append(sum(subgraph["device"] == "nnapi" for subgraph in plan["subgraphs"]))
                same &= matches(model, bundle, inputs, arguments.checker)
        theirs = onnxruntime_subgraphs(model)
        print(f"| {name} | {theirs} | {counts[0]} | {counts[1]} | {'yes' if same else 'NO'} |", flush=True)
        all_good &= same and counts[0] <= theirs
    return 0 if all_good else 1


if __name__ == "__main__":
    sys.exit(main())
