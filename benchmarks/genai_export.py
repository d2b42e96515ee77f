"""Whether a decoder in three stages gives the original's 32 tokens on stock onnxruntime-genai, and in what time.

python -m benchmarks.genai_export EXPORT_DIR [--cache 256] [--python PYTHON]

The folder has a decoder's model.onnx and tokenizer, from Optimum or from onnxruntime-genai's builder. docs/decoders.md
says how to export SmolLM2-135M. PYTHON is that of an environment which has onnxruntime-genai, and needs no Partita.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

import partita
from examples.text_generation.generate import generate
from partita.feeds.original_form import original_form
from partita.planning.plan import Plan
from partita.runtime.sessions import ort, usable_cores
from tests.support.decoders import carrying_state

_TOKENS, _PROMPT_CHUNK = 32, 8
# It is longer than a chunk, and no multiple of one.
_PROMPT = "A graph partitioner is a program that takes a neural network and"
_APP = """
import json, sys, time
import onnxruntime_genai as genai

model = genai.Model(sys.argv[1])
tokenizer, params = genai.Tokenizer(model), genai.GeneratorParams(model)
prompt = tokenizer.encode(sys.argv[2]).tolist()
params.set_search_options(max_length=len(prompt) + int(sys.argv[3]), do_sample=False, repetition_penalty=1.0)
generator, seconds = genai.Generator(model, params), []
generator.append_tokens(prompt)
while not generator.is_done():
    began = time.perf_counter()
    generator.generate_next_token()
    seconds.append(time.perf_counter() - began)
tokens = generator.get_sequence(0).tolist()[len(prompt):]
print(json.dumps({"prompt": prompt, "tokens": tokens, "text": tokenizer.decode(tokens), "seconds": seconds}))
"""


def three_stages(model: Path, cache: int | None, out: Path) -> Plan:
    """An instance holds under half of the weights. Tied embeddings count in the first stage and in the last."""
    weights = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*"))
    stage = {"name": "stage", "kind": "cpu", "count": 3, "ops": "*", "link": {"gb_per_s": 8}, "max_subgraphs": 1}
    stage |= {"max_weight_bytes": int(0.48 * weights), "runtime": {"threads": usable_cores()}}
    options = {"cache": cache, "prompt_chunk": _PROMPT_CHUNK} if cache else {"state": "auto"}
    return partita.partition(model, [stage], partitioner="cost-based", out=out, **options)


def original_tokens(model: Path, plan: Plan, head_size: int, prompt: list[int]) -> Iterator[int]:
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    shapes = {each.name: each.shape for each in session.get_inputs()}
    empty = {each.input: np.zeros((1, shapes[each.input][1], 0, head_size), np.float32) for each in plan.state}
    return generate(carrying_state(session, plan, empty), list(shapes), prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--cache", type=int)
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    model = arguments.export / "model.onnx"
    with tempfile.TemporaryDirectory(prefix="partita-") as scratch:
        bundle, app = Path(scratch, "bundle"), Path(scratch, "app")
        plan = original_form(three_stages(model, arguments.cache, bundle))
        result = partita.export(bundle, app, format="genai", model_dir=arguments.export)
        print(f"{len(plan.subgraphs)} stages, {len(result.files)} files", *result.warnings, sep="\n", flush=True)
        command = [arguments.python, "-I", "-c", _APP, app, _PROMPT, str(_TOKENS)]
        ran = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        # The builder's graph leaves this size open.
        head_size = json.loads(Path(result.session_file).read_text())["model"]["decoder"].get("head_size")
    head_size = head_size or next(each.shape[3] for each in plan.tensors if each.name == plan.state[0].input)
    wanted, seconds, began = [], [], time.perf_counter()
    for token in islice(original_tokens(model, plan, head_size, ran["prompt"]), _TOKENS):
        wanted.append(token)
        seconds.append(time.perf_counter() - began)
        began = time.perf_counter()
    same = sum(got == token for got, token in zip(ran["tokens"], wanted, strict=False))
    print(f"{same} of {_TOKENS} tokens are the original's (target: all): {ran['text']!r}")
    pipeline_ms, whole_ms = (1000 * statistics.median(each) for each in (ran["seconds"], seconds))
    print(f"A token: {pipeline_ms:.1f} ms, and {whole_ms:.1f} ms for the whole model on onnxruntime")
    sys.exit(ran["tokens"] != wanted)


if __name__ == "__main__":
    main()
