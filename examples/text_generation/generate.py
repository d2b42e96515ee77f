"""Generates text from a partitioned decoder, a token at a time. docs/decoders.md has the steps before it.

python generate.py BUNDLE EXPORT_DIR [--prompt TEXT] [--tokens 32]
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from partita import Executor, PartitaError

Tensors = dict[str, np.ndarray]


def generate(run: Callable[[Tensors], Tensors], inputs: list[str], prompt: list[int], seen: int = 0) -> Iterator[int]:
    """The likeliest next token, again and again. Each step feeds only the new tokens: the sequence has the others."""
    new = prompt
    while True:
        feed = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new), dtype=np.int64)[None],
        }
        logits = run({name: value for name, value in feed.items() if name in inputs})["logits"]
        new, seen = [int(logits[0, -1].argmax())], seen + len(new)
        yield new[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("export", type=Path, help="the exporter's folder, with tokenizer.json")
    parser.add_argument("--prompt", default="A graph partitioner is a program that")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_str((arguments.export / "tokenizer.json").read_text("utf-8")).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt:
        parser.error("the prompt is empty")

    text = tokenizer.decode_stream(prompt, skip_special_tokens=True)
    with Executor.open(arguments.bundle) as executor, executor.sequence() as sequence:
        print(arguments.prompt, end="")
        for token in islice(generate(sequence.run, executor.inputs, prompt), max(0, arguments.tokens)):
            print(text.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except (PartitaError, OSError) as error:
        sys.exit(f"error: {error}")
