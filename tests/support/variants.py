"""Tiny models to plan at several sizes."""

import numpy as np

from tests.support.onnx_models import CPU, floats, model_from
from tests.support.onnx_oracle import run_whole

LENGTHS = (2, 8, 16)
VARIANTS = {f"t{length}": {"length": length} for length in LENGTHS}
LAYER_BYTES = 4 * 128 * 128
CACHE, WORDS = 16, 50
PROMPT = [3, 14, 15, 9]
STEPS = {"prompt": {"length": len(PROMPT)}, "token": {"length": 1}}


def static_npu(**fields):
    return [{"name": "npu", "ops": "*", "static_shapes_only": True, **fields}, CPU]


def encoder():
    """Four layers. The last one's weight is computed, and a Reshape's shape depends on the input's."""
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(m{n})" for n in range(4))
    text = f"""g (float[length, 128] x) => (float[length, 128] h4) {{
        shape = Shape(x) h0 = Reshape(x, shape) w3 = Transpose(stored) {layers}
    }}"""
    weights = {name: floats(128, 128, seed=n) / 8 for n, name in enumerate(["w0", "w1", "w2", "stored"])}
    return model_from(text, **weights)


def static_decoder(layers=2, width=64):
    """Its cache has `CACHE` rows, and ScatterND writes the new tokens' at their positions."""
    weights = {"embedding": floats(WORDS, width), "one": np.array([1]), "slots": np.arange(CACHE)}
    weights["hidden"] = np.float32(-1e9)
    lines = ["h0 = Gather(embedding, tokens)", "rows = Unsqueeze(positions, one)", "seen = LessOrEqual(slots, rows)"]
    inputs, outputs = ["int64[length] tokens", "int64[length] positions"], [f"float[length, {WORDS}] logits"]
    for n in range(layers):
        for at, part in enumerate(("query", "key", "value")):
            weights[f"w_{part}{n}"] = floats(width, width, seed=3 * n + at) / 8
            lines.append(f"{part}{n} = MatMul(h{n}, w_{part}{n})")
        for part in ("key", "value"):
            lines.append(f"present_{part}{n} = ScatterND(past_{part}{n}, rows, {part}{n})")
            inputs.append(f"float[{CACHE}, {width}] past_{part}{n}")
            outputs.append(f"float[{CACHE}, {width}] present_{part}{n}")
        lines.append(f"""s{n} = Gemm<transB=1, alpha=0.125>(query{n}, present_key{n})
            m{n} = Where(seen, s{n}, hidden) p{n} = Softmax(m{n}) a{n} = MatMul(p{n}, present_value{n})
            r{n} = Add(query{n}, a{n}) h{n + 1} = Sin(r{n})""")
    lines.append(f"logits = Gemm<transB=1>(h{layers}, embedding)")
    return model_from(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", **weights)


def generated(step):
    """Each step's logits, for a prompt and then one token at a time until the cache is full."""
    tokens, position, logits = PROMPT, 0, []
    while position < CACHE:
        logits.append(step({"tokens": np.array(tokens), "positions": position + np.arange(len(tokens))})["logits"])
        tokens, position = [logits[-1][-1].argmax()], position + len(tokens)
    return logits


def generated_whole(model):
    cache = {f"past_{part}{n}": np.zeros((CACHE, 64), np.float32) for n in range(2) for part in ("key", "value")}

    def step(feed):
        outputs = run_whole(model, feed | cache)
        cache.update({name: outputs[name.replace("past", "present")] for name in cache})
        return outputs

    return generated(step)
