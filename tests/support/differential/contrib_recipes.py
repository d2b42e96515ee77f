"""The recipes of the `com.microsoft` operators that are drawn. All have a kernel on the CPU."""

import numpy as np

from tests.support.differential.recipes import ANY, IMAGES, MATRICES, RECIPES, SOME, each, quarter_scales

DOMAIN = "com.microsoft"
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh")


def _like(op, **more):
    """The recipe of one of ONNX's operators, and a choice for each further attribute."""
    ranks, recipe = RECIPES[op]
    return ranks, lambda r, x: recipe(r, x) | {f"{name}!": r.choice(words) for name, words in more.items()}


def _fused_matmul(r, x):
    flip_a, flip_b = r.randint(0, 1), r.randint(0, 1)
    right = (x[-1 - flip_a], r.size())[:: -1 if flip_b else 1]
    return {"transA!": flip_a, "transB!": flip_b, 1: (*r.broadcast(x[:-2]), *right)}


def _skip_norm(r, x):
    return {1: r.choice((x, x, x[-2:])), 2: x[-1:], 3: x[-1:], 4: x[-1:], "outputs": r.choice((1, 1, 4))}


def _embed_norm(r, x):
    ids, hidden = (r.randint(1, 3), r.randint(1, 4)), r.choice((2, 4, 6))
    segments = {"segment_ids!": abs(r.indexes(ids, 2)), "segment_embedding!": (2, hidden)} if r.chance(0.5) else {}
    tables = {2: (6, hidden), 3: (8, hidden), 5: (hidden,), 6: (hidden,)}
    return segments | tables | {0: abs(r.indexes(ids, 5)), 7: np.ones(ids), "outputs": r.randint(2, 3)}


def _attention(r, x):
    heads, size = r.randint(1, 2), r.choice((2, 4))
    cache = {"past!": (2, x[0], heads, r.size(), size), "outputs": 2}
    masked = {3: np.ones(x[:2]), 5: (1, heads, x[1], x[1]), "outputs": 1}
    weights = {1: (x[2], 3 * heads * size), "bias!": (3 * heads * size,), "num_heads": heads}
    return weights | (cache if r.chance(0.4) else masked)


def _quantized_attention(r, x):
    heads = r.randint(1, 2)
    weights = {1: (x[2], 6 * heads), 2: (6 * heads,), 3: np.array(0.25), 4: np.array(0.25)}
    return weights | {6: (), 7: (), "num_heads": heads, "outputs": 1}


def _multi_head_attention(r, x):
    (batch, length, keys, heads), size = r.ints(4, 1, 3), r.choice((2, 4))
    query, key = (batch, length, heads * size), (batch, keys, heads * size)
    past = (batch, heads, r.size(), size)
    cache = {1: query, 2: query, "past_key!": past, "past_value!": past, "outputs": 3}
    masked = {1: key, 2: key, 4: np.ones(key[:2]), 5: (1, heads, length, keys), "outputs": 1}
    given = cache if r.chance(0.4) else masked
    return given | {0: query, "key!": given[1], "value!": given[2], 3: (3 * heads * size,), "num_heads": heads}


def _group_query_attention(r, x):
    shared, length, past = r.randint(1, 2), r.randint(1, 3), r.randint(0, 3)
    heads, key, cache = shared * r.randint(1, 2), (1, length, shared * 8), (1, shared, past, 8)
    tensors = {0: (1, length, heads * 8), "key!": key, "value!": key, "past_key!": cache, "past_value!": cache}
    lengths = {5: np.array([past + length - 1]), 6: np.array(past + length)}
    return tensors | lengths | {"num_heads": heads, "kv_num_heads": shared, "outputs": 3}


def _rotary_embedding(r, x):
    batch, heads, length = r.ints(3, 1, 3)
    data = r.choice(((batch, heads, length, 4), (batch, length, heads * 4)))
    return {0: data, 1: abs(r.indexes((batch, length), 7)), 2: (8, 2), 3: (8, 2)}


def _matmul_n_bits(r, x):
    inner, columns, bits = r.choice((16, 24, 32)), r.randint(1, 4), r.choice((4, 4, 8))
    blocks = -(-inner // 16)
    packed = np.reshape(r.ints(columns * blocks * 2 * bits, 0, 255), (columns, blocks, 2 * bits))
    tensors = {0: (*r.shape(r.randint(1, 2)), inner), 1: packed, 2: np.full((columns, blocks), 2.0**-bits)}
    return tensors | {5: (columns,), "K": inner, "N": columns, "bits!": bits, "block_size": 16}


def _gather_block_quantized(r, x):
    table = {0: np.reshape(r.ints(64, 0, 255), (4, 16)), 2: np.full((4, 1), 2.0**-6), "bits!": 8, "block_size!": 16}
    return table | {1: r.indexes(r.shape(r.randint(1, 2)), 4)}


def _integer_product(r, x):
    columns = r.size()
    return {1: (x[-1], columns), "b_zero_point": (), "a_zero_point": (), "bias": (columns,)}


def _quantized_gemm(r, x):
    columns = r.size()
    result = {"y_scale!": np.array(0.25), "y_zero_point!": ()} if r.chance(0.5) else {}
    return result | quarter_scales(1, 4) | {3: (x[1], columns), 6: (columns,)}


def _quantized_pool(r, x):
    return RECIPES["AveragePool"][1](r, x) | quarter_scales(1, 3)


_QUARTER = np.array(0.25)
_BY_NAME = {
    **each("Gelu QuickGelu", ANY, lambda r, x: {}),
    **each("BiasGelu FastGelu", SOME, lambda r, x: {1: x[-1:]}),
    **each("FusedMatMul TransposeMatMul", MATRICES, _fused_matmul),
    **each("SkipLayerNormalization SkipSimplifiedLayerNormalization", (2, 3, 3), _skip_norm),
    **each("QLinearAdd QLinearMul", SOME, lambda r, x: {3: r.broadcast(x)} | quarter_scales(1, 4, 6)),
    **each("QLinearGlobalAveragePool", IMAGES, lambda r, x: quarter_scales(1, 3)),
    **each("QLinearLeakyRelu QLinearSigmoid", SOME, lambda r, x: quarter_scales(1, 3)),
    **{op: _like(op) for op in ("DequantizeLinear", "GridSample", "QLinearConv", "QuantizeLinear", "Trilu")},
    "Attention": ((3,), _attention),
    "CDist": ((2,), lambda r, x: {1: (r.size(), x[1]), "metric!": r.choice(("euclidean", "sqeuclidean"))}),
    "DynamicQuantizeMatMul": (MATRICES, lambda r, x: _integer_product(r, x) | {"b_scale": _QUARTER}),
    "EmbedLayerNormalization": (None, _embed_norm),
    "ExpandDims": (ANY, lambda r, x: {"axis": r.axis(len(x) + 1)}),
    "FusedConv": _like("Conv", activation=_ACTIVATIONS),
    "FusedGemm": _like("Gemm", activation=_ACTIVATIONS),
    "GatherBlockQuantized": (None, _gather_block_quantized),
    "GroupQueryAttention": (None, _group_query_attention),
    "MatMulIntegerToFloat": (MATRICES, lambda r, x: _integer_product(r, x) | {2: _QUARTER, 3: _QUARTER}),
    "MatMulNBits": (None, _matmul_n_bits),
    "MultiHeadAttention": (None, _multi_head_attention),
    "QAttention": ((3,), _quantized_attention),
    "QGemm": ((2,), _quantized_gemm),
    "QLinearAveragePool": (IMAGES, _quantized_pool),
    "QLinearSoftmax": (SOME, lambda r, x: quarter_scales(1, 3) | {"opset": 13}),
    "RotaryEmbedding": (None, _rotary_embedding),
    "UnfoldTensor": (SOME, lambda r, x: {"dim": r.randrange(len(x)), "size": r.randint(1, 2), "step": r.randint(1, 2)}),
    "Unique": ((1,), lambda r, x: {}),
}
CONTRIB_RECIPES = {f"{DOMAIN}:{op}": recipe for op, recipe in _BY_NAME.items()}
