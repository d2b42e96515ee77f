"""Tiny models that have state."""

import numpy as np
import onnxruntime

from tests.support.onnx_models import floats, model_from

LAYERS, WIDTH, WORDS = 6, 64, 50
BIAS = floats(4)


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


def recurrent():
    """A fixed state `h`, and an input `bias` that may stay. A step fails if its `pick` is no column of `h`."""
    text = """g (float[batch, 4] x, int64 pick, float[batch, 4] h, float[4] bias)
        => (float[batch] y, float[batch, 4] h_out) {
        m = MatMul(h, w)
        a = Add(m, x)
        t = Tanh(a)
        h_out = Sub(t, bias)
        s = Sin(h_out)
        y = Gather<axis=1>(s, pick)
    }"""
    return model_from(text, w=floats(4, 4))


def stages(model, **fields):
    """Three instances, of which each holds under half of the saved `model`."""
    stage = {"name": "stage", "count": 3, "ops": "*", "link": {"gb_per_s": 1}, "max_subgraphs": 1}
    return [{**stage, "max_weight_bytes": int(0.45 * model.stat().st_size), **fields}]


def recurrent_steps(count, batch=2, seed=0):
    """Each step's feed, and the whole model's `y` and new state."""
    session = onnxruntime.InferenceSession(recurrent().SerializeToString())
    h, steps = np.zeros((batch, 4), np.float32), []
    for step in range(count):
        feed = {"x": floats(batch, 4, seed=100 * seed + step), "pick": np.array(step % 4)}
        y, h = session.run(None, {**feed, "h": h, "bias": BIAS})
        steps.append((feed, y, h))
    return steps


def carrying_state(session, plan, state):
    """What a sequence's `run` should do, on the whole model's `session`. `state` has every first value."""
    names, state = [each.name for each in session.get_outputs()], dict(state)

    def run(feed):
        outputs = dict(zip(names, session.run(names, feed | state), strict=True))
        state.update({each.input: outputs[each.output] for each in plan.state if each.output})
        return outputs

    return run


def cache_of(plan, past):
    """Random keys and values for `past` tokens: [batch, heads, past, head size]."""
    shapes = {each.name: each.shape for each in plan.tensors if each.role == "input"}
    return {
        each.input: floats(1, shapes[each.input][1], past, shapes[each.input][3], seed=seed)
        for seed, each in enumerate(plan.state)
    }
