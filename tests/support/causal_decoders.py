"""Tiny causal decoders with a growing cache, written in the ways that exporters write them."""

import numpy as np
import onnxruntime

from tests.support.onnx_models import floats, model_from

LAYERS, HEADS, HEAD_SIZE, WORDS, POSITIONS = 2, 2, 8, 50, 64
WIDTH = HEADS * HEAD_SIZE
PARTS = [f"{n}.{part}" for n in range(LAYERS) for part in ("key", "value")]
_NUMBERS = {"zero": 0, "one": 1, "two": 2, "zeros": [0], "ones": [1], "column": [-1, 1], "mask_shape": [0, 1, 1, -1]}
_SHAPES = {"by_head": [0, 0, -1, HEAD_SIZE], "merged": [0, 0, -1]}
# How the embedded tokens `e` get their positions. `queries` has the new tokens' indexes.
_POSITIONS = {
    "input": "p = Gather(position_table, position_ids) h0 = Add(e, p)",
    "range": "shifted = Add(queries, two) p = Gather(position_table, shifted) h0 = Add(e, p)",
    "slice": """start = Unsqueeze(past, zeros) end = Unsqueeze(total, zeros)
        p = Slice(position_table, start, end, zeros) h0 = Add(e, p)""",
    "sinusoid": """counted = Range(zero, new, one) index = Add(counted, past) real = Cast<to=1>(index)
        upright = Reshape(real, column) angles = Mul(upright, frequencies) p = Sin(angles) h0 = Add(e, p)""",
    "alibi": "h0 = Identity(e)",
}


def causal_decoder(mask=True, positions="input", window=0, attention="plain", is_causal=True):
    """`positions` is a key of `_POSITIONS`. `attention` is "plain", "onnx", "onnx-with-past" or "multi-head"."""
    lines = [
        'past_shape = Shape("past_key_values.0.key") past = Gather(past_shape, two)',
        "ids_shape = Shape(input_ids) new = Gather(ids_shape, one) total = Add(past, new)",
        "queries = Range(past, total, one) keys = Range(zero, total, one)",
        "upright_queries = Reshape(queries, column) distance = Sub(upright_queries, keys)",
        "is_earlier = GreaterOrEqual(distance, nearest) is_near = Less(distance, farthest)",
        "is_allowed = And(is_earlier, is_near)",
        "real_distance = Cast<to=1>(distance) alibi = Mul(real_distance, slope)",
        "kept = Cast<to=9>(attention_mask) is_kept = Reshape(kept, mask_shape) is_visible = And(is_allowed, is_kept)"
        if mask
        else "is_visible = Identity(is_allowed)",
        f"bias = Where(is_visible, {'alibi' if positions == 'alibi' else 'nothing'}, lowest)",
        "e = Gather(embedding, input_ids)",
        _POSITIONS[positions],
    ]
    for n in range(LAYERS):
        lines += [f"{part}{n} = MatMul(h{n}, w_{part}{n})" for part in "qkv"]
        lines += [_attention(attention, n), _rest_of_layer(n)]
    weights = {
        "nearest": 0 if is_causal else -1000,
        "farthest": window or 1000,
        "position_table": floats(POSITIONS, WIDTH),
        "frequencies": floats(WIDTH),
        **{name: np.float32(value) for name, value in {"nothing": 0, "lowest": -3e38, "slope": -0.25}.items()},
        **{
            f"w_{part}{n}": floats(WIDTH, WIDTH, seed=3 * n + at) / 4
            for n in range(LAYERS)
            for at, part in enumerate("qkv")
        },
    }
    inputs = ["int64[batch, past + length] attention_mask"] * mask
    inputs += ["int64[batch, length] position_ids"] * (positions == "input")
    return _model(inputs, f"{HEADS}, past, {HEAD_SIZE}", lines, weights)


def grouped_decoder(**attributes):
    """As onnxruntime-genai's builder writes one: four query heads that share two, in one packed tensor."""
    pairs = attributes.pop("pairs", HEAD_SIZE)
    settings = ", ".join(f"{name}={value}" for name, value in {"do_rotary": 1, **attributes}.items())
    lines = [
        "count = ReduceSum<keepdims=0>(attention_mask, ones) last = Sub(count, ones) lengths = Cast<to=6>(last)",
        "shape = Shape(attention_mask) width = Gather(shape, one) total = Cast<to=6>(width)",
        "h0 = Gather(embedding, input_ids)",
    ]
    for n in range(LAYERS):
        lines += [
            f"packed{n} = MatMul(h{n}, w_packed{n})",
            f"wide{n}, {_presents(n)} = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, {settings}>"
            f'(packed{n}, "", "", {_pasts(n)}, lengths, total, cos, sin)',
            f"a{n} = MatMul(wide{n}, w_out)",
            _rest_of_layer(n),
        ]
    angles, size = np.outer(np.arange(POSITIONS), 0.8 ** np.arange(pairs)).astype(np.float32), 4 * HEAD_SIZE
    weights = {f"w_packed{n}": floats(WIDTH, 8 * size, seed=n) / 4 for n in range(LAYERS)}
    weights |= {"w_out": floats(4 * size, WIDTH) / 8, "cos": np.cos(angles), "sin": np.sin(angles)}
    return _model(["int64[batch, total] attention_mask"], "2, past, head_size", lines, weights)


def _attention(kind, n):
    if kind == "multi-head":
        operator = f"com.microsoft.MultiHeadAttention<num_heads={HEADS}, unidirectional=1>"
        return f'a{n}, {_presents(n)} = {operator}(q{n}, k{n}, v{n}, "", "", "", {_pasts(n)})'
    if kind == "onnx-with-past":
        operator = f"Attention<q_num_heads={HEADS}, kv_num_heads={HEADS}, is_causal=1>"
        return f'a{n}, {_presents(n)} = {operator}(q{n}, k{n}, v{n}, "", {_pasts(n)})'
    lines = [f"{x}r{n} = Reshape({x}{n}, by_head) {x}h{n} = Transpose<perm=[0, 2, 1, 3]>({x}r{n})" for x in "qkv"]
    lines += [f'"present.{n}.{x}" = Concat<axis=-2>("past_key_values.{n}.{x}", {x[0]}h{n})' for x in ("key", "value")]
    if kind == "onnx":
        lines.append(f"heads{n} = Attention(qh{n}, {_presents(n)}, bias)")
    else:
        lines += [
            f'kt{n} = Transpose<perm=[0, 1, 3, 2]>("present.{n}.key") scores{n} = MatMul(qh{n}, kt{n})',
            f"biased{n} = Add(scores{n}, bias) weights{n} = Softmax(biased{n})",
            f'heads{n} = MatMul(weights{n}, "present.{n}.value")',
        ]
    return " ".join([*lines, f"back{n} = Transpose<perm=[0, 2, 1, 3]>(heads{n}) a{n} = Reshape(back{n}, merged)"])


def _pasts(n):
    return f'"past_key_values.{n}.key", "past_key_values.{n}.value"'


def _presents(n):
    return f'"present.{n}.key", "present.{n}.value"'


def _rest_of_layer(n):
    return f"sum{n} = Add(h{n}, a{n}) h{n + 1} = Tanh(sum{n})"


def _model(inputs, cache_shape, lines, weights):
    inputs = ["int64[batch, length] input_ids", *inputs]
    inputs += [f'float[batch, {cache_shape}] "past_key_values.{part}"' for part in PARTS]
    outputs = [f"float[batch, length, {WORDS}] logits", *(f'float[batch, ?, ?, ?] "present.{part}"' for part in PARTS)]
    body = "\n".join([*lines, f"logits = MatMul(h{LAYERS}, w_logits)"])
    weights = {"embedding": floats(WORDS, WIDTH), "w_logits": floats(WIDTH, WORDS), **_NUMBERS, **_SHAPES, **weights}
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}"
    model = model_from(text.replace("past + length", '"past + length"'), 23, 11, ["com.microsoft"], **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def decoder_steps(model, counts, mask=None):
    """Yield each step's feed without the cache, and the whole model's outputs. `mask` is that of all the tokens."""
    quiet = onnxruntime.SessionOptions()
    quiet.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), quiet)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    mask = np.ones((1, sum(counts)), np.int64) if mask is None else np.array(mask)
    ids = np.random.default_rng(0).integers(WORDS, size=mask.shape)
    size = HEAD_SIZE if shapes["past_key_values.0.key"][3] == HEAD_SIZE else 4 * HEAD_SIZE
    past = {f"past_key_values.{part}": np.zeros((len(mask), 2, 0, size), np.float32) for part in PARTS}
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    for end, count in zip(np.cumsum(counts), counts, strict=True):
        new = slice(end - count, end)
        feed = {"input_ids": ids[:, new], "attention_mask": mask[:, :end], "position_ids": positions[:, new]}
        feed = {name: value.copy() for name, value in feed.items() if name in shapes}
        outputs = dict(zip(names, session.run(names, feed | past), strict=True))
        past = {f"past_key_values.{part}": outputs[f"present.{part}"] for part in PARTS}
        yield feed, outputs
