"""The resident memory that a bundle adds to a process, against 1.25 times its `peak_bytes` plus 32 MiB.

python -m benchmarks.resident_memory [CASE ...] [--decoder EXPORT_DIR]

The folder has SmolLM2-135M's model.onnx. docs/decoders.md says how to export it. Each bundle is opened in a new
process, whose RSS counts every mapping of a file. It exits with 1 if a bundle is over the target.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.real_models import download, inputs_for
from examples.text_generation.generate import generate
from partita import Executor, partition

_MIB = 2**20
_REQUESTS = 5
_LENGTHS = range(8, 129, 8)
_SIDES = (160, 192, 224, 256)
_PROMPT_TOKENS, _NEW_TOKENS = 16, 240
_MINILM = {"batch_size": 1, "sequence_length": 128}

Requests = Callable[[Executor], None]
Case = tuple[str, Path, list[dict[str, Any]], dict[str, Any], Requests]


def _stages(max_weight_bytes: str, **fields: str) -> list[dict[str, Any]]:
    return [{"name": "stage", "count": 3, "ops": "*", "max_weight_bytes": max_weight_bytes, **fields}]


def _sentences(model: str, lengths: list[int], executor: Executor) -> None:
    for tokens in lengths * _REQUESTS:
        executor.run(inputs_for(model, tokens))


def _images(shapes: list[tuple[int, int]], executor: Executor) -> None:
    for batch, side in shapes * _REQUESTS:
        executor.run({"x": np.ones((batch, 3, side, side), np.float32)})


def _one_large_batch(executor: Executor) -> None:
    feed = inputs_for("minilm", 128)
    executor.run({name: array.repeat(64, axis=0) for name, array in feed.items()})
    _sentences("minilm", [128], executor)


def _conversation(executor: Executor) -> None:
    with executor.sequence() as sequence:
        list(islice(generate(sequence.run, executor.inputs, list(range(_PROMPT_TOKENS))), _NEW_TOKENS))


def _open_resnet(folder: Path) -> Path:
    """ResNet-18 with an open batch and side. The measuring process never imports onnx for this."""
    import onnx

    from benchmarks.rewrite_models import resnet_18

    model = resnet_18()
    (image,), (scores,) = model.graph.input, model.graph.output
    for value, axis, name in ((image, 0, "batch"), (image, 2, "side"), (image, 3, "side"), (scores, 0, "batch")):
        value.type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, folder / "resnet.onnx")
    return folder / "resnet.onnx"


def _cases(folder: Path, decoder: Path | None) -> Iterator[Case]:
    minilm, stages = download("minilm"), _stages("46MiB")
    lengths = {"dim": {"batch_size": 1}, "variant": [f"s{each}:sequence_length={each}" for each in _LENGTHS]}
    yield "minilm", minilm, stages, {"dim": _MINILM}, partial(_sentences, "minilm", [128])
    yield "minilm-variants", minilm, stages, lengths, partial(_sentences, "minilm", list(_LENGTHS))
    limited = _stages("46MiB", max_memory_bytes="60MiB")
    yield "minilm-with-a-limit", minilm, limited, {}, partial(_sentences, "minilm", list(_LENGTHS))
    pipeline = {"dim": _MINILM, "partitioner": "cost-based", "objective": "throughput", "effort": 0.1}
    yield "minilm-pipeline", minilm, stages, pipeline, partial(_sentences, "minilm", [128])
    yield "minilm-after-a-large-batch", minilm, stages, {"assume": _MINILM}, _one_large_batch
    requests = partial(_sentences, "minilm-quantized", list(_LENGTHS))
    yield "minilm-quantized-variants", download("minilm-quantized"), _stages("16MiB"), lengths, requests

    resnet, stages = _open_resnet(folder), _stages("20MiB")
    for name, batch in (("resnet", 1), ("resnet-batch", 16)):
        yield name, resnet, stages, {"dim": {"batch": batch, "side": 224}}, partial(_images, [(batch, 224)])
    sides = {"dim": {"batch": 1}, "variant": [f"s{each}:side={each}" for each in _SIDES]}
    yield "resnet-variants", resnet, stages, sides, partial(_images, [(1, each) for each in _SIDES])

    if decoder:
        largest = {"sequence_length": _PROMPT_TOKENS, "past_sequence_length": _PROMPT_TOKENS + _NEW_TOKENS}
        options = {"dim": {"batch_size": 1}, "up_to": largest, "state": "auto"}
        yield "decoder", decoder / "model.onnx", _stages("300MiB"), options, _conversation


def _added_bytes(bundle: Path, requests: Requests) -> tuple[int, int]:
    """What this process's RSS has gained once the bundle is open, and after the requests."""
    process = psutil.Process()
    before = process.memory_info().rss
    with Executor.open(bundle) as executor:
        opened = process.memory_info().rss
        requests(executor)
        return opened - before, process.memory_info().rss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="the names that it prints (default: all)")
    parser.add_argument("--decoder", type=Path, metavar="EXPORT_DIR")
    arguments = parser.parse_args()
    print(f"{'MiB':<28}{'planned':>9}{'opened':>9}{'used':>9}{'target':>9}")
    is_met = True
    with tempfile.TemporaryDirectory(prefix="partita-") as folder:
        for name, model, devices, options, requests in _cases(Path(folder), arguments.decoder):
            if arguments.cases and name not in arguments.cases:
                continue
            bundle = Path(folder, name)
            variants = partition(model, devices, out=bundle, **options).by_variant().values()
            planned = max(sum(instance.peak_bytes for instance in each.instances) for each in variants)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                added = process.submit(_added_bytes, bundle, requests).result()
            target = 1.25 * planned + 32 * _MIB
            is_met &= max(added) <= target
            figures = "".join(f"{each / _MIB:>9.0f}" for each in (planned, *added, target))
            print(f"{name:<28}{figures}{'' if max(added) <= target else '  over'}", flush=True)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
