"""Rules for rotary embeddings, onnxruntime's attention operators, and weights of a few bits."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import partita
from tests.support.onnx_models import CPU, floats
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.rewritten import only, rewritten, without

QNN = {"name": "npu", "preset": "qnn-htp"}
HEAD = 16
TABLES = {"cos": np.cos(floats(12, 8)), "sin": np.sin(floats(12, 8))}


def one_call(op, arguments, feed, weights=None, results="y", opset=21, open_axes=None, **attributes):
    """A model of one node. An input has its feed's shape, but for the names that `open_axes` gives its axes."""
    domain, _, op_type = op.rpartition(":")
    inputs = []
    for name, value in feed.items():
        names = (open_axes or {}).get(name, "").ljust(value.ndim, ".")
        shape = [size if letter == "." else letter for size, letter in zip(value.shape, names, strict=True)]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape))
    node = helper.make_node(op_type, arguments.split(","), results.split(","), "call", domain=domain, **attributes)
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph([node], "g", inputs, map(helper.make_empty_tensor_value_info, node.output), initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def same_after(model, device, feed):
    result = rewritten(model, device, feed, min_sqnr_db="none")
    assert result.plan.rewrites
    assert_same(result.outputs, run_whole(model, feed))
    return result


def reason(model):
    [node] = model.graph.node
    plan = partita.partition(model, [without(f"{node.domain}:{node.op_type}"), CPU], rewrite=True)
    assert not plan.rewrites
    return plan.skipped_rewrites[0].reason


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 5, HEAD), {}),
        ((2, 5, 3 * HEAD), {"num_heads": 3, "interleaved": 1}),
        ((2, 3, 5, 24), {"num_heads": 3, "rotary_embedding_dim": HEAD, "interleaved": 1}),
    ],
    ids=["defaults", "interleaved", "partial"],
)
@pytest.mark.parametrize("is_standard", [True, False], ids=["onnx", "microsoft"])
def test_a_rotary_embedding_runs_on_qnn(shape, attributes, is_standard):
    feed = {"x": floats(*shape), "at": np.arange(10).reshape(2, 5)}
    op, arguments = ("", "x,cos,sin,at") if is_standard else ("com.microsoft:", "x,at,cos,sin")
    same_after(one_call(f"{op}RotaryEmbedding", arguments, feed, TABLES, opset=23, **attributes), QNN, feed)


def test_rotary_positions_may_be_an_offset_or_left_out():
    feed = {"x": floats(2, 5, 3 * HEAD), "at": np.array([4])}
    model = one_call("com.microsoft:RotaryEmbedding", "x,at,cos,sin", feed, TABLES, open_axes={"x": "bn"})
    same_after(model, without("com.microsoft:RotaryEmbedding"), feed)
    feed = {"x": floats(2, 3, 5, HEAD), "cos": floats(2, 5, 8), "sin": floats(2, 5, 8, seed=1)}
    same_after(one_call("RotaryEmbedding", "x,cos,sin", feed, opset=23), QNN, feed)


def qkv(batch, tokens, heads, key_heads, keys=None):
    shapes = {"q": (tokens, heads), "k": (keys or tokens, key_heads), "v": (keys or tokens, key_heads)}
    return {name: floats(batch, rows, count * HEAD, seed=ord(name)) for name, (rows, count) in shapes.items()}


def pasts(batch, rows):
    return {"pk": floats(batch, 2, rows, HEAD), "pv": floats(batch, 2, rows, HEAD, seed=1)}


MASK = np.array([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]], np.int32)


@pytest.mark.parametrize(
    ("arguments", "feed", "attributes"),
    [
        ("q,k,v,bias,mask", {**qkv(2, 3, 2, 2, 5), "bias": floats(6 * HEAD), "mask": MASK}, {"scale": 0.3}),
        ("q,k,v,,mask", {**qkv(2, 3, 2, 2, 5), "mask": np.array([2, 5], np.int32)}, {}),
        ("q,pk,pv,,,extra", {"q": floats(2, 3, 2 * HEAD), **pasts(2, 5), "extra": floats(1, 2, 3, 5)}, {}),
        ("q,k,v,,mask,,pk,pv", {**qkv(2, 3, 2, 2), "mask": MASK, **pasts(2, 2)}, {"unidirectional": 1}),
    ],
    ids=["bias and mask", "lengths", "cross", "causal"],
)
@pytest.mark.parametrize("is_static", [True, False], ids=["static", "dynamic"])
def test_multi_head_attention(arguments, feed, attributes, is_static):
    is_causal, op = "unidirectional" in attributes, "com.microsoft:MultiHeadAttention"
    keys = "bn" if is_causal else "bk"
    axes = {"q": "bn", "k": keys, "v": keys, "pk": "b.p", "pv": "b.p", "extra": "..np"}
    axes["mask"] = "ba"[: feed.get("mask", MASK).ndim]
    results, axes = "y,nk,nv" if is_causal else "y", None if is_static else axes
    model = one_call(op, arguments, feed, results=results, open_axes=axes, num_heads=2, **attributes)
    same_after(model, QNN if is_static else without(op), feed)


GROUP_QUERY = "com.microsoft:GroupQueryAttention"
# The new tokens, the past's rows, each sequence's length, and the total.
STEPS = {
    "first prompt": (3, 0, [3, 2], 3),
    "later prompt": (3, 4, [7], 7),
    "token": (1, 4, [5, 3], 5),
    "prompt into a buffer": (3, 8, [3, 3], 3),
    "token into a buffer": (1, 8, [2, 6], 6),
}
VARIETIES = {
    "plain": {},
    "packed rotary": {"do_rotary": 1},
    "window and softcap": {"local_window_size": 2, "softcap": 1.5, "scale": 0.5},
}


def group_query(step, variety="plain", is_static=True, **more):
    tokens, rows, lengths, total = STEPS[step]
    feed = qkv(len(lengths), tokens, 4, 2)
    if "packed" in variety:
        feed = {"q": np.concatenate(list(feed.values()), axis=2)}
    feed |= {**pasts(len(lengths), rows), "last": np.array(lengths, np.int32) - 1}
    weights = dict(TABLES) if "rotary" in variety else {}
    (weights if is_static else feed)["total"] = np.array(total, np.int32)
    arguments = "q,,,pk,pv,last,total,cos,sin" if "packed" in variety else "q,k,v,pk,pv,last,total"
    axes = None if is_static else {"q": "bn", "k": "bn", "v": "bn", "pk": "b.ph", "pv": "b.ph", "last": "b"}
    attributes = {"num_heads": 4, "kv_num_heads": 2, **VARIETIES[variety], **more}
    return one_call(GROUP_QUERY, arguments, feed, weights, "y,nk,nv", open_axes=axes, **attributes), feed


@pytest.mark.parametrize(("step", "variety"), list(zip(STEPS, [*VARIETIES, *VARIETIES], strict=False)))
def test_group_query_attention_runs_on_qnn(step, variety):
    model, feed = group_query(step, variety)
    same_after(model, QNN, feed)


@pytest.mark.parametrize("variety", VARIETIES)
def test_one_dynamic_group_query_attention_takes_every_kind_of_step(variety):
    model, feed = group_query("token", variety, is_static=False)
    piece = same_after(model, without(GROUP_QUERY), feed).piece
    # Under a window, what the padding of a first prompt gives is not defined.
    for step in list(STEPS)["window" in variety :]:
        feed = group_query(step, variety, is_static=False)[1]
        assert_same(run_whole(piece, feed), run_whole(model, feed))


def test_what_a_buffer_holds_past_its_length_is_ignored():
    model, feed = group_query("token into a buffer", causal=0)
    feed["pk"][:, :, 6:] = feed["pv"][:, :, 6:] = np.nan
    same_after(model, QNN, feed)


def test_what_no_rule_covers_is_declined_by_name():
    assert "the attribute smooth_softmax" in reason(group_query("token", smooth_softmax=1)[0])
    feed = {"x": floats(2, 3, 5, HEAD), "at": np.arange(10).reshape(2, 5)}
    assert "packed" in reason(
        one_call("com.microsoft:RotaryEmbedding", "x,at,cos,sin", feed, TABLES, is_packed_batching=1)
    )


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def n_bits(bits=4, rows=96, columns=24, zero_points=None, opset=21, **attributes):
    blocks = -(-rows // 32)
    weights = {"w": random_bytes(columns, blocks, 4 * bits), "scales": floats(columns, blocks), "bias": floats(columns)}
    if zero_points:
        is_packed = zero_points == "packed"
        weights["zero"] = random_bytes(columns, -(-blocks * bits // 8)) if is_packed else floats(columns, blocks)
    weights["scales"] /= 2**bits
    feed, arguments = {"x": floats(1, 3, rows)}, f"x,w,scales,{'zero' * bool(zero_points)},,bias"
    attributes |= {"bits": bits, "K": rows, "N": columns, "block_size": 32}
    return one_call("com.microsoft:MatMulNBits", arguments, feed, weights, opset=opset, **attributes), feed


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({}, "dequantize"),
        ({"zero_points": "packed", "rows": 80}, "dequantize"),
        ({"zero_points": "packed", "bits": 8}, "dequantize"),
        ({"zero_points": "packed", "bits": 2}, "arithmetic"),
        ({"zero_points": "floats", "rows": 80}, "arithmetic"),
        ({"opset": 14}, "arithmetic"),
    ],
    ids=str,
)
def test_a_matmul_of_few_bits(settings, rule):
    model, feed = n_bits(**settings)
    assert same_after(model, without("com.microsoft:MatMulNBits"), feed).rules == {f"matmulnbits-by-{rule}"}


@pytest.mark.parametrize(
    ("device", "bits"),
    [(without("com.microsoft:MatMulNBits"), 4), (QNN, 8), (only("MatMul Add"), 32)],
    ids=["blocked DequantizeLinear", "Cast and Mul", "floats only"],
)
def test_a_packed_weight_grows_only_as_far_as_the_device_needs(device, bits):
    model, feed = n_bits(rows=256, columns=128, accuracy_level=4)
    result = rewritten(model, device, feed, min_sqnr_db="none")
    largest = max(len(weight.raw_data) for weight in result.piece.graph.initializer)
    assert largest == 256 * 128 * bits // 8
    np.testing.assert_allclose(result.outputs["y"], run_whole(n_bits(rows=256, columns=128)[0], feed)["y"], atol=1e-3)


def test_the_rounding_that_accuracy_level_allows_is_not_held_against_a_rewrite(tmp_path):
    model, _ = n_bits(accuracy_level=4)
    plan = partita.partition(model, [QNN, CPU], rewrite=True, min_sqnr_db=55, out=tmp_path / "bundle")
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]
    assert partita.verify(tmp_path / "bundle", model).ok


@pytest.mark.parametrize(("bits", "arguments"), [(4, "w,ids,scales"), (4, "w,ids,scales,zero"), (8, "w,ids,scales")])
def test_an_embedding_of_few_bits(bits, arguments):
    feed, op = {"ids": np.array([[3, 0, -1]])}, "com.microsoft:GatherBlockQuantized"
    weights = {"w": random_bytes(40, 12 * bits), "scales": floats(40, 3), "zero": random_bytes(40, 2)}
    same_after(one_call(op, arguments, feed, weights, bits=bits, block_size=32), without(op), feed)


@pytest.mark.parametrize(("arguments", "results"), [("q,k,v", "y"), ("q,k,v,,pk,pv", "y,nk,nv")])
def test_the_body_of_the_standard_attention_makes_no_empty_tensor(arguments, results):
    feed = qkv(2, 3, 4, 2) | (pasts(2, 4) if "pk" in arguments else {})
    model = one_call("Attention", arguments, feed, None, results, 23, q_num_heads=4, kv_num_heads=2, is_causal=1)
    same_after(model, QNN, feed)
