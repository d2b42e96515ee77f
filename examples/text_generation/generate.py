"""Generates text from a partitioned decoder, a token at a time. docs/big-models.md has the steps before it.

python generate.py BUNDLE EXPORT_DIR [--prompt TEXT] [--tokens 32] [--compare]
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from partita import Executor, PartitaError

Tensors = dict[str, np.ndarray]
PAST, PRESENT = "past_key_values.", "present."


def empty_cache(bundle: Path) -> Tensors:
    """Keys and values for no tokens yet: [batch, heads, 0, head size], from the plan's table of tensors."""
    tensors = json.loads((bundle / "plan.json").read_bytes())["tensors"]
    return {
        each["name"]: np.zeros((1, each["shape"][1], 0, each["shape"][3]), each["dtype"])
        for each in tensors
        if each["role"] == "input" and each["name"].startswith(PAST)
    }


def generate(run: Callable[[Tensors], Tensors], inputs: list[str], cache: Tensors, prompt: list[int]) -> Iterator[int]:
    """The likeliest next token, again and again. Each step feeds only the new tokens, and the cache of the others."""
    new, seen = prompt, 0
    while True:
        feed = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new), dtype=np.int64)[None],
            **cache,
        }
        outputs = run({name: feed[name] for name in inputs})
        cache = {name: outputs[name.replace(PAST, PRESENT)] for name in cache}
        new, seen = [int(outputs["logits"][0, -1].argmax())], seen + len(new)
        yield new[0]


def whole_model(path: Path) -> Callable[[Tensors], Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def main() -> int:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("export", type=Path, help="the exporter's folder, with tokenizer.json and model.onnx")
    parser.add_argument("--prompt", default="A graph partitioner is a program that")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--compare", action="store_true", help="check that the whole model gives the same tokens")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_str((arguments.export / "tokenizer.json").read_text("utf-8")).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt:
        parser.error("the prompt is empty")

    tokens, text = [], tokenizer.decode_stream(prompt, skip_special_tokens=True)
    with Executor.open(arguments.bundle) as executor:
        start = (executor.inputs, empty_cache(arguments.bundle), prompt)
        print(arguments.prompt, end="")
        for _, token in zip(range(arguments.tokens), generate(executor.run, *start), strict=False):
            tokens.append(token)
            print(text.step(token) or "", end="", flush=True)
    print()
    if not arguments.compare:
        return 0
    expected = generate(whole_model(arguments.export / "model.onnx"), *start)
    is_same = all(token == other for token, other in zip(tokens, expected, strict=False))
    print(f"The whole model gives {f'the same {len(tokens)}' if is_same else 'OTHER'} tokens.")
    return 0 if is_same else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (PartitaError, OSError) as error:
        sys.exit(f"error: {error}")
