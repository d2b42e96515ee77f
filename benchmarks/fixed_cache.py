"""Whether a decoder gives its own tokens with `--cache 256`, on a device with static shapes or on QNN's simulator.

python -m benchmarks.fixed_cache EXPORT_DIR [--qnn asked|preset] [--out BUNDLE]

The folder is Optimum's export of a language model or of Whisper, or one from onnxruntime-genai's builder.
docs/decoders.md says how to export one. A language model's prompt needs `pip install 'tokenizers>=1'`, and Whisper
listens to noise. With --qnn, the plan is rewritten, and 8 tokens are compared in place of 32. Asking the simulator
takes many times as long as planning from its preset. The status is 1 if a token differs.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import partita
from examples.text_generation.generate import Tensors, generate
from partita.accuracy.scores import score_of
from partita.analysis.offloading import offloading_text
from partita.feeds.original_form import original_form
from partita.runtime.sessions import ort
from tests.support.decoders import carrying_state

_CPU = {"name": "cpu", "ops": "*"}
_STATIC = {"name": "npu", "ops": "*", "static_shapes_only": True}
_SIMULATOR = {"name": "npu", "runtime": {"provider": "qnn", "options": {"soc_model": "57"}}}
_QNN = {"asked": {**_SIMULATOR, "ask_provider": True}, "preset": {**_SIMULATOR, "preset": "qnn-htp"}}
# It is longer than one chunk.
_PROMPT = (
    "A graph partitioner is a program that splits a neural network among the processors of a phone, so that each one "
    "runs the operators that it supports. The hardest part of the job is"
)


class _Task(NamedTuple):
    model: Path
    prompt: list[int]
    state: Tensors = {}
    """What a sequence starts with, beside an empty cache."""
    dims: dict[str, int] = {}


def _language_task(export: Path) -> _Task:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((export / "tokenizer.json").read_text("utf-8")).compile()
    return _Task(export / "model.onnx", tokenizer.encode(_PROMPT).ids)


def _speech_task(export: Path) -> _Task:
    """The decoder without a past makes the cross-attention cache."""
    config = json.loads((export / "config.json").read_text())
    noise = np.random.default_rng(0).normal(size=(1, config["num_mel_bins"], 3000)).astype(np.float32)
    (heard,) = ort.InferenceSession(export / "encoder_model.onnx").run(None, {"input_features": noise})
    start = [config["decoder_start_token_id"], *(token for _, token in config["forced_decoder_ids"])]
    first = ort.InferenceSession(export / "decoder_model.onnx")
    names = [each.name for each in first.get_outputs() if ".encoder." in each.name]
    values = first.run(names, {"input_ids": np.array([start]), "encoder_hidden_states": heard})
    state = {name.replace("present", "past_key_values"): value for name, value in zip(names, values, strict=True)}
    return _Task(export / "decoder_with_past_model.onnx", start, state, {"encoder_sequence_length": heard.shape[1]})


def _generated(run: Callable[[Tensors], Tensors], inputs: list[str], task: _Task, count: int) -> tuple[list[int], Any]:
    """The tokens, and the logits from which each was picked."""
    logits = []

    def recorded(feed: Tensors) -> Tensors:
        outputs = run(feed)
        logits.append(outputs["logits"][0, -1])
        return outputs

    return list(islice(generate(recorded, inputs, task.prompt), count)), np.stack(logits)


def _compare(task: _Task, plan: partita.Plan, bundle: Path, count: int) -> bool:
    with partita.Executor.open(bundle) as executor:
        with executor.sequence(task.state) as sequence:
            got, got_logits = _generated(sequence.run, executor.inputs, task, count)
            empty = {name: value[:, :, :0] for name, value in sequence.state.items()}
        inputs = executor.inputs
    original = carrying_state(ort.InferenceSession(task.model), original_form(plan), empty | task.state)
    wanted, wanted_logits = _generated(original, inputs, task, count)
    same = next((at for at in range(count) if got[at] != wanted[at]), count)
    sqnr_db = score_of(got_logits[: same + 1], wanted_logits[: same + 1])
    print(f"The first {same} of {count} tokens are the original's, with {len(set(wanted))} different ones.")
    print(f"Their logits have {sqnr_db:.0f} dB.")
    return same == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("--qnn", choices=list(_QNN))
    parser.add_argument("--out", type=Path, help="keeps the bundle there")
    arguments = parser.parse_args()
    export, on_qnn = arguments.export, bool(arguments.qnn)
    task = _speech_task(export) if (export / "encoder_model.onnx").exists() else _language_task(export)
    with tempfile.TemporaryDirectory() as folder:
        bundle, began = arguments.out or Path(folder, "bundle"), time.perf_counter()
        devices = [_QNN.get(arguments.qnn, _STATIC), _CPU]
        plan = partita.partition(task.model, devices, out=bundle, cache=256, dim=task.dims, rewrite=on_qnn)
        print(f"Partitioned in {time.perf_counter() - began:.0f} s.")
        for name, variant in plan.by_variant().items():
            print(f"{name}: {offloading_text(variant)}", flush=True)
        sys.exit(not _compare(task, plan, bundle, 8 if on_qnn else 32))


if __name__ == "__main__":
    main()
