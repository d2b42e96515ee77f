import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

from partita import Executor
from tests.support.command import partition
from tests.support.onnx_models import floats, model_from, saved

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text_generation" / "generate.py"))
LAYERS, WIDTH, WORDS = 6, 64, 50


def decoder():
    """One head of attention a layer, with a cache that is named as the exporter names it, and tied embeddings."""
    ports = {"past_key_values": [], "present": []}
    lines = ["e = Gather(embedding, input_ids)", "h0 = Unsqueeze(e, one)"]
    weights = {"embedding": floats(WORDS, WIDTH), "one": np.array([1])}
    for n in range(LAYERS):
        for at, part in enumerate(("query", "key", "value")):
            weights[f"w_{part}{n}"] = floats(WIDTH, WIDTH, seed=3 * n + at) / 4
            lines.append(f"{part}{n} = MatMul(h{n}, w_{part}{n})")
        for part in ("key", "value"):
            lines.append(f'"present.{n}.{part}" = Concat<axis=2>("past_key_values.{n}.{part}", {part}{n})')
            for side, declared in ports.items():
                declared.append(f'float[1, 1, {side}, {WIDTH}] "{side}.{n}.{part}"')
        lines += [
            f't{n} = Transpose<perm=[0, 1, 3, 2]>("present.{n}.key")',
            f"s{n} = MatMul(query{n}, t{n})",
            f"p{n} = Softmax(s{n})",
            f'a{n} = MatMul(p{n}, "present.{n}.value")',
            f"r{n} = Add(query{n}, a{n})",
            f"h{n + 1} = Sin(r{n})",
        ]
    lines += [f"last = Squeeze(h{LAYERS}, one)", 'logits = Einsum<equation="btw,vw->btv">(last, embedding)']
    inputs = ", ".join(["int64[1, length] input_ids", *ports["past_key_values"]])
    outputs = ", ".join([f"float[1, length, {WORDS}] logits", *ports["present"]])
    return model_from(f"g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_a_decoder_in_three_stages_generates_the_whole_models_tokens(tmp_path, objective):
    model, bundle = saved(decoder(), tmp_path), tmp_path / "bundle"
    room = int(0.45 * model.stat().st_size)
    stage = {"name": "stage", "count": 3, "ops": "*", "link": {"gb_per_s": 1}, "max_subgraphs": 1}
    flags = ("--partitioner", "cost-based", "--objective", objective)
    plan = partition(model, [{**stage, "max_weight_bytes": room}], bundle, *flags)
    layers = [
        {name.split(".")[1] for name in subgraph["input_names"] + subgraph["output_names"] if "." in name}
        for subgraph in plan["subgraphs"]
    ]
    assert [len(each) for each in layers] == [2, 2, 2]
    with Executor.open(bundle) as executor:
        got, want = (
            list(
                itertools.islice(EXAMPLE["generate"](run, executor.inputs, EXAMPLE["empty_cache"](bundle), [1, 2]), 32)
            )
            for run in (executor.run, EXAMPLE["whole_model"](model))
        )
    assert got == want
    assert len(set(got)) > 3
