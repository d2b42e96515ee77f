"""A model's folder as Transformers saves it, and an app on stock onnxruntime-genai."""

import json
import string
import subprocess
import sys
from pathlib import Path

import numpy as np

import partita
from tests.support.causal_decoders import LAYERS, POSITIONS, WORDS

_STOCK_RUN = Path(partita.__file__).parent / "exporting" / "genai" / "stock_run.py"
CONFIG = {"vocab_size": WORDS, "eos_token_id": 1, "max_position_embeddings": POSITIONS, "num_hidden_layers": LAYERS}


def model_dir(folder, **fields):
    """`fields` change config.json, and None leaves one out. Each letter is a token."""
    vocabulary = {letter: number for number, letter in enumerate(string.ascii_letters[:WORDS])}
    files = {
        "config.json": {key: value for key, value in (CONFIG | fields).items() if value is not None},
        "tokenizer.json": {"added_tokens": [], "model": {"type": "BPE", "vocab": vocabulary, "merges": []}},
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "eos_token": "b", "unk_token": "a"},
    }
    (folder / "saved").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / "saved" / name).write_text(json.dumps(content))
    return folder / "saved"


def stock_logits(folder, steps, plug_ins=()):
    """The last token's logits after each step, which is a list of tokens."""
    out = folder.with_name("logits.npz")
    job = {"folder": str(folder), "plug_ins": dict(plug_ins), "sequences": [steps], "out": str(out)}
    done = subprocess.run([sys.executable, "-P", _STOCK_RUN], input=json.dumps(job), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    with np.load(out) as results:
        return results["logits"]
