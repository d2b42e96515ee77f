"""Real models cut by NNAPI's operators: the tensors that depend only on weights and still cross a cut.

python -m benchmarks.weights_at_cuts [MODEL ...] [--fixed] [--earlier PARTITA] [--checker SCRIPT]

A MODEL is a name in `real_models`, or the path of an export of DINOv2 or of a decoder with a past. PARTITA is the
command of another release, to compare with. SCRIPT is run as `python SCRIPT MODEL BUNDLE INPUTS.npz`, beside
`partita verify`. `--fixed` fixes every input's shape.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.real_model_subgraphs import matches
from benchmarks.real_models import MODELS, devices_by_name, download, inputs_for
from tests.support.command import partition
from tests.support.cut_weights import weights_at_cuts

_PAST, _NEW = 3, 4


def inputs_of_export(model: Path) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    declared = {value.name: value.type.tensor_type for value in onnx.load(model, load_external_data=False).graph.input}
    if "pixel_values" in declared:
        return {"pixel_values": random.normal(size=(1, 3, 224, 224)).astype(np.float32)}
    feed = {
        "input_ids": random.integers(1, 100, (1, _NEW)),
        "attention_mask": np.ones((1, _PAST + _NEW), np.int64),
        "position_ids": np.arange(_PAST, _PAST + _NEW)[None],
    }
    for name in declared.keys() - feed.keys():
        _, heads, _, width = (dim.dim_value for dim in declared[name].shape.dim)
        feed[name] = np.random.default_rng(list(name.encode())).normal(size=(1, heads, _PAST, width)).astype(np.float32)
    return feed


def counts(bundle: Path) -> tuple[int, int, int]:
    """Subgraphs on the accelerator, all subgraphs, and weights at cuts."""
    subgraphs = json.loads((bundle / "plan.json").read_text())["subgraphs"]
    return sum(each["device"] == "npu" for each in subgraphs), len(subgraphs), len(weights_at_cuts(bundle))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["kokoro", "piper"])
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--checker", type=Path)
    arguments = parser.parse_args()
    print("| model | subgraphs on npu | all subgraphs | weights at cuts | outputs match |\n" + "| --- " * 5 + "|")
    all_good = True
    for name in arguments.models:
        model = download(name) if name in MODELS else Path(name)
        with tempfile.TemporaryDirectory() as scratch:
            bundle, inputs = Path(scratch, "bundle"), Path(scratch, "inputs.npz")
            feed = inputs_for(name) if name in MODELS else inputs_of_export(model)
            np.savez(inputs, **feed)
            flags = [
                f"--shape={key}={'x'.join(map(str, value.shape))}" for key, value in feed.items() if arguments.fixed
            ]
            (devices := Path(scratch, "devices.json")).write_text(json.dumps(devices_by_name()))
            partition(model, devices, bundle, *flags)
            now = counts(bundle)
            same = all(matches(model, bundle, inputs, checker) for checker in {None, arguments.checker})
            cells = list(map(str, now))
            if arguments.earlier:
                command = [arguments.earlier, "partition", model, "--devices", devices, "--out", Path(scratch, "old")]
                subprocess.run([*command, *flags], check=True, capture_output=True)
                before = counts(Path(scratch, "old"))
                cells = [f"{new} (was {old})" for new, old in zip(now, before, strict=True)]
                all_good &= all(new <= old for new, old in zip(now, before, strict=True))
        print(f"| {name} | {' | '.join(cells)} | {'yes' if same else 'NO'} |", flush=True)
        all_good &= same and not now[2]
    return 0 if all_good else 1


if __name__ == "__main__":
    sys.exit(main())
