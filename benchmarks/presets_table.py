"""How much of ten real models each preset takes, without --rewrite and with it.

    python -m benchmarks.presets_table EXPORTS [MODEL...] [--presets NAME...] [--why]

MiniLM, Piper and Kokoro are downloaded. Make the other models in the folder EXPORTS, with
`pip install optimum-onnx onnxruntime pillow` in an environment of its own:

    optimum-cli export onnx -m microsoft/resnet-50 resnet-50
    optimum-cli export onnx -m facebook/dinov2-small dinov2-small
    optimum-cli export onnx -m google/flan-t5-small --task text2text-generation --no-post-process flan-t5-small
    optimum-cli export onnx -m openai/whisper-tiny --no-post-process whisper-tiny
    optimum-cli export onnx -m distilbert/distilgpt2 --task text-generation-with-past distilgpt2
    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past smollm2

A cell has the share of the arithmetic on the device, and the number of its pieces. Rewriting includes --approximate.
Sizes are fixed, accuracy is not checked, and no bundle is written. `--why` adds the commonest reasons for what is left.
The decoders take one token, with a fixed cache of 256.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.real_models import download
from partita.api.keywords import parse_keywords
from partita.api.options import Options
from partita.api.request import PartitionRequest, planner_for
from partita.basics.progress import no_progress
from partita.devices.devices_file import devices_from
from partita.devices.spec import PRESET_NAMES
from partita.planning.plan import Plan, PlanFigures

PRESETS = [name for name in PRESET_NAMES if not name.endswith("-strict")]


def models_in(exports: Path) -> dict[str, tuple[Callable[[], Path], dict[str, Any]]]:
    """Each model's file, and the options that fix its sizes."""

    def export(name: str) -> Callable[[], Path]:
        return lambda: exports / name

    text = {"dim": {"batch_size": 1, "sequence_length": 128}}
    image = {"shape": {"pixel_values": (1, 3, 224, 224)}}
    source = {"dim": {"batch_size": 1, "encoder_sequence_length": 128}}
    decoder = {"cache": 256, "prompt_chunk": 1}
    return {
        "minilm": (partial(download, "minilm"), text),
        "minilm-quantized": (partial(download, "minilm-quantized"), text),
        "resnet-50": (export("resnet-50/model.onnx"), image),
        "dinov2": (export("dinov2-small/model.onnx"), image),
        "flan-t5": (export("flan-t5-small/encoder_model.onnx"), source),
        "whisper": (export("whisper-tiny/encoder_model.onnx"), {"shape": {"input_features": (1, 80, 3000)}}),
        "distilgpt2": (export("distilgpt2/model.onnx"), decoder),
        "smollm2": (export("smollm2/model.onnx"), decoder),
        "piper": (partial(download, "piper"), {"dim": {"batch_size": 1, "phonemes": 64}}),
        "kokoro": (partial(download, "kokoro"), {"dim": {"sequence_length": 64}}),
    }


def cell(plan: Plan, preset: str) -> str:
    pieces = sum(subgraph.device == preset for subgraph in plan.subgraphs)
    return f"{PlanFigures.of(plan).offloaded * 100:.0f} ({pieces})"


def print_what_is_left(plan: Plan, preset: str) -> None:
    left = Counter(op for subgraph in plan.subgraphs if subgraph.device != preset for op in subgraph.ops)
    print(f"  On the CPU: {left.most_common(12)}", file=sys.stderr)
    for reason, count in Counter(each.reason for each in plan.skipped_rewrites).most_common(4):
        print(f"  {count} not rewritten for {reason}", file=sys.stderr)


def row(path: Path, options: dict[str, Any], presets: list[str], why: bool) -> Iterator[str]:
    """The cells of one model, which is read once. It is read for `tidl`, the only preset that limits a piece's form."""
    plain = parse_keywords(Options, {**options, "min_sqnr_db": "none"})
    request = PartitionRequest(path, devices_from("tidl"), plain, trusted=True)
    with planner_for(request, request.read(), no_progress) as plan_with:
        for preset in presets:
            began, plans = time.process_time(), []
            for rewrite in (False, True):
                each = replace(
                    request, devices=devices_from(preset), options=plain | {"rewrite": rewrite, "approximate": rewrite}
                )
                plans.append(plan_with(each, each.partitioner(), no_progress).plan)
            yield (text := " → ".join(dict.fromkeys(cell(plan, preset) for plan in plans)))
            if why:
                print(f"{preset}: {text}, in {time.process_time() - began:.1f} s of CPU time", file=sys.stderr)
                print_what_is_left(plans[-1], preset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exports", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--presets", nargs="+", default=PRESETS, choices=PRESETS)
    parser.add_argument("--why", action="store_true")
    arguments = parser.parse_args()
    models = models_in(arguments.exports)
    print(f"| model | {' | '.join(arguments.presets)} |\n|{' --- |' * (len(arguments.presets) + 1)}")
    for name in arguments.models or models:
        path, options = models[name]
        print(f"| {name} | {' | '.join(row(path(), options, arguments.presets, arguments.why))} |", flush=True)


if __name__ == "__main__":
    main()
