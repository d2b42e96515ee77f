"""Rules for onnxruntime's attention operators. Queries, keys and values are [batch, heads, tokens, head size] here."""

from collections.abc import Collection, Mapping

import numpy as np

from partita.basics.errors import printable
from partita.modelgraph.graph import Tensor
from partita.modelgraph.onnx_model.plain_attention import (
    GROUP_QUERY,
    MULTI_HEAD,
    SWITCHED_OFF,
    Heads,
    attend,
    join_heads,
    split_heads,
    split_packed,
)
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.rules.lengths import fixed_size, indexes, length_of
from partita.rewrites.rules.rotary import rotated
from partita.rewrites.site import Site

_MULTI_HEAD_ATTRIBUTES = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_GROUP_QUERY_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size"),
    *("do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
)


def _multi_head(s: Site) -> list[Value]:
    _require_only(s, _MULTI_HEAD_ATTRIBUTES, 8, {8: "a shared buffer", 9: "beam search's indirection"})
    s.require(len(s.shape(s.x)) == 3 and s.optional(2), "its queries, keys and values are packed")
    heads, bias = s.attributes["num_heads"], s.optional(3)
    parts: list[Value] = []
    start = 0
    for tensor in map(s.input, range(3)):
        if len(s.shape(tensor)) == 4:
            s.require(bias is None, "it has a bias for keys that are already split into heads")
            parts.append(tensor)
            continue
        end = start + fixed_size(s, tensor, 2)
        biased = s.op("Add", tensor, s.op("Slice", bias, starts=[start], ends=[end])) if bias else tensor
        parts.append(split_heads(s.op, biased, heads, (end - start) // heads))
        start = end
    query, key, value = parts
    past = _past(s, 6)
    if past:
        key, value = s.op("Concat", past, key, axis=2), s.op("Concat", s.input(7), value, axis=2)
    biases = [*filter(None, [s.optional(5)]), *_multi_head_masks(s, past)]
    return [_attend(s, query, key, value, fixed_size(s, s.x, 2) // heads, biases), key, value]


def _multi_head_masks(s: Site, past: Tensor | None) -> list[Value]:
    """Return what the padding mask and causality add to the scores."""
    earlier = length_of(s, past, 2) if past else _integer(0)
    masks: list[Value] = []

    def keys() -> Value:
        return indexes(s, s.op("Add", earlier, length_of(s, s.input(1), -2)))

    if mask := s.optional(4):
        rank = len(s.shape(mask))
        if rank == 1:
            s.require(mask.shape == s.shape(s.x)[:1], "its mask has the starts of packed sequences")
            is_seen = s.op("Less", keys(), s.op("Reshape", mask, shape=[-1, 1, 1, 1]))
        else:
            is_seen = s.op("Less", _integer(0), s.op("Unsqueeze", mask, axes=[1, 2] if rank == 2 else [1]))
        masks.append(s.op("Where", is_seen, 0, s.attributes.get("mask_filter_value", -10000.0)))
    if s.attributes.get("unidirectional"):
        s.require(s.shape(s.x)[1] == s.shape(s.input(1))[-2], "it is causal, with more or fewer keys than queries")
        positions = s.op("Add", earlier, _column(s, indexes(s, length_of(s, s.x, 1))))
        masks.append(s.op("Where", s.op("Less", positions, keys()), _lowest(s), 0))
    return masks


def _group_query(s: Site) -> list[Value]:
    """Each sequence has its own number of earlier tokens, whose rows come first in the cache. The new rows follow."""
    extras = {9: "position_ids", 10: "an attention bias", 11: "head sinks", 12: "a quantized cache"}
    _require_only(s, _GROUP_QUERY_ATTRIBUTES, 9, extras)
    query, key, value, head_size = _grouped_heads(s)
    tokens = length_of(s, s.x, 1)
    lengths = s.op("Add", s.op("Reshape", s.input(5), shape=[-1, 1, 1, 1]), _integer(1))
    # A first prompt may be padded, and so be shorter than its tokens.
    earlier = s.op("Max", s.op("Sub", lengths, tokens), _integer(0))
    positions = s.op("Add", earlier, _column(s, indexes(s, tokens)))
    if s.attributes.get("do_rotary"):
        rows = s.op("Reshape", positions, shape=[0, 1, -1])
        angles = s.op("Gather", s.input(7), rows), s.op("Gather", s.input(8), rows)
        settings = head_size, fixed_size(s, s.input(7), 1), bool(s.attributes.get("rotary_interleaved"))
        query, key = (rotated(s, each, angles, *settings) for each in (query, key))
    past = _past(s, 3)
    capacity = _capacity(s, past) if past else tokens
    slots = indexes(s, capacity)
    if past:
        # A product with a one-hot matrix writes the rows, since few NPUs scatter at positions that aren't constant.
        is_new = s.op("Equal", _column(s, slots), s.op("Reshape", positions, shape=[0, 1, 1, -1]))
        writer, is_kept = s.op("Where", is_new, 1, 0), s.op("Less", _column(s, slots), earlier)
        key, value = (
            s.op("Where", is_kept, _lengthened(s, old, new, capacity), s.op("MatMul", writer, new))
            for old, new in ((past, key), (s.input(4), value))
        )
    is_seen = s.op("Less", slots, lengths)
    if s.attributes.get("causal", 1):
        is_seen = s.op("And", is_seen, s.op("Less", slots, s.op("Add", positions, _integer(1))))
    if (window := s.attributes.get("local_window_size", -1)) > 0:
        is_seen = s.op("And", is_seen, s.op("Less", s.op("Sub", positions, _integer(window)), slots))
    return [_attend(s, query, key, value, head_size, [s.op("Where", is_seen, 0, _lowest(s))]), key, value]


def _grouped_heads(s: Site) -> tuple[Value, Value, Value, int]:
    """Return the queries, the keys, the values and their heads' size. All three may be packed into the first input."""
    heads, shared = s.attributes["num_heads"], s.attributes["kv_num_heads"]
    if key := s.optional(1):
        s.require(s.shape(key)[1] == s.shape(s.x)[1], "it has more or fewer new keys than queries")
        size = fixed_size(s, s.x, 2) // heads
        query, new_key, value = (split_heads(s.op, s.input(at), shared if at else heads, size) for at in range(3))
        return query, new_key, value, size
    size = fixed_size(s, s.x, 2) // (heads + 2 * shared)
    query, new_key, value = split_packed(s.op, s.x, Heads(heads, shared, size))
    return query, new_key, value, size


def _capacity(s: Site, past: Tensor) -> Value:
    """Return the new cache's length. A fixed buffer keeps its own, and a growing one gets the total."""
    total, rows = s.value(s.input(6)), s.shape(past)[2]
    if total is not None and isinstance(rows, int):
        return _integer(max(rows, total.item()))
    present = s.results[1] if len(s.results) > 1 else None
    if present and present.shape and isinstance(present.shape[2], int):
        return _integer(present.shape[2])
    return s.op("Max", length_of(s, past, 2), s.op("Reshape", s.input(6), shape=[]))


def _lengthened(s: Site, old: Tensor, new: Value, capacity: Value) -> Value:
    """Return the old cache with `capacity` rows. What the added ones hold doesn't matter."""
    rows = s.shape(old)[2]
    if isinstance(capacity, np.ndarray) and isinstance(rows, int):
        return old if rows == capacity else s.op("Concat", old, new, axis=2)
    start, end, axis = np.array([0], np.int32), s.op("Reshape", capacity, shape=[1]), np.array([2], np.int32)
    return s.op("Slice", s.op("Concat", old, new, axis=2), start, end, axis)


def _attend(s: Site, query: Value, key: Value, value: Value, head_size: int, biases: list[Value]) -> Value:
    """Return the attention's result, as [batch, tokens, features]."""
    count = s.attributes["num_heads"]
    heads = Heads(count, s.attributes.get("kv_num_heads", count), head_size)
    scale, softcap = s.attributes.get("scale", 0.0), s.attributes.get("softcap", 0.0)
    return join_heads(s.op, attend(s.op, query, key, value, biases, heads, scale, softcap))


def _require_only(s: Site, attributes: Collection[str], inputs: int, extras: Mapping[int, str]) -> None:
    """Decline the node if it uses another attribute, or more inputs. onnxruntime adds some in most releases."""
    for name, value in s.attributes.items():
        s.require(name in attributes or value in SWITCHED_OFF, f"it has the attribute {printable(name)}")
    for position, tensor in enumerate(s.inputs[inputs:], inputs):
        s.require(tensor is None, f"it has {extras.get(position, f'an input {position}')}")


def _past(s: Site, position: int) -> Tensor | None:
    """Return the earlier keys, unless there are never any."""
    past = s.optional(position)
    return past if past and s.shape(past)[2] != 0 else None


def _column(s: Site, vector: Value) -> Value:
    return vector[:, None] if isinstance(vector, np.ndarray) else s.op("Reshape", vector, shape=[-1, 1])


def _integer(value: int) -> Value:
    return np.array(value, np.int32)


def _lowest(s: Site) -> float:
    return float(np.finfo(np.float16 if s.x.dtype == "float16" else np.float32).min) / 2


_MAKES = "Reshape Transpose Mul MatMul Softmax"
RULES = (
    built_in("unfuse-multiheadattention", MULTI_HEAD, _MAKES, _multi_head),
    built_in("unfuse-groupqueryattention", GROUP_QUERY, f"{_MAKES} Add Sub Max Less And Where", _group_query),
)
