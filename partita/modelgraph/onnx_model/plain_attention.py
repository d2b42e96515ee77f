"""Writes the steps of attention with standard operators, for `--cache` and for the rewrite rules.

Queries, keys and values are [batch, heads, tokens, head size]. Each caller brings its own masks and its own cache.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
AddNode: TypeAlias = Callable[..., T]
"""Adds a node, given its operator, operands and attributes, and returns its result. A float takes the data's type."""

MULTI_HEAD = "com.microsoft:MultiHeadAttention"
GROUP_QUERY = "com.microsoft:GroupQueryAttention"
SWITCHED_OFF = (0, -1, "NONE")
"""The values with which an attribute of those operators changes nothing."""
_HEADS_FIRST = [0, 2, 1, 3]


class Heads(NamedTuple):
    q_count: int
    kv_count: int
    size: int


def split_heads(op: AddNode[T], tensor: Any, count: int, size: int) -> T:
    """Turn [batch, tokens, features] into heads."""
    return op("Transpose", op("Reshape", tensor, _int64(0, 0, count, size)), perm=_HEADS_FIRST)


def split_packed(op: AddNode[T], packed: Any, heads: Heads) -> list[T]:
    """Return the queries, keys and values that lie one after another on the last axis."""
    bounds = [0, heads.q_count, heads.q_count + heads.kv_count, heads.q_count + 2 * heads.kv_count]
    split = split_heads(op, packed, bounds[-1], heads.size)
    return [op("Slice", split, _int64(start), _int64(end), _int64(1)) for start, end in pairwise(bounds)]


def join_heads(op: AddNode[T], tensor: Any) -> T:
    """Turn heads into [batch, tokens, features]."""
    return op("Reshape", op("Transpose", tensor, perm=_HEADS_FIRST), _int64(0, 0, -1))


def attend(
    op: AddNode[T], query: Any, key: Any, value: Any, biases: Iterable[Any], heads: Heads, scale: float, softcap: float
) -> T:
    """Return softmax(scale * query * key' + biases) * value. A `scale` of 0 is the usual one, a `softcap` of 0 none."""

    def regrouped(tensor: T, count: int) -> T:
        """The queries that share a head of keys become more rows of it, so that the cache needn't be repeated."""
        return tensor if heads.q_count == heads.kv_count else op("Reshape", tensor, _int64(0, count, -1, 0))

    scaled = regrouped(op("Mul", query, scale or 1 / math.sqrt(heads.size)), heads.kv_count)
    scores = regrouped(op("MatMul", scaled, op("Transpose", key, perm=[0, 1, 3, 2])), heads.q_count)
    if softcap > 0:
        scores = op("Mul", op("Tanh", op("Div", scores, softcap)), softcap)
    for bias in biases:
        scores = op("Add", scores, bias)
    weights = regrouped(op("Softmax", scores, axis=3), heads.kv_count)
    return regrouped(op("MatMul", weights, value), heads.q_count)


def rotate(op: AddNode[T], tensor: Any, cos: Any, sin: Any, head_size: int, pairs: int, interleaved: bool) -> T:
    """Turn the first `pairs` pairs (a, b) on the last of four axes into (a cos - b sin, b cos + a sin)."""

    def features(start: int, end: int, *step: int) -> T:
        return op("Slice", tensor, *map(_int64, (start, end, 3, *step)))

    if interleaved:
        first, second = features(0, 2 * pairs, 2), features(1, 2 * pairs, 2)
    else:
        first, second = features(0, pairs), features(pairs, 2 * pairs)
    parts = [
        op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
        op("Add", op("Mul", second, cos), op("Mul", first, sin)),
    ]
    rest = [features(2 * pairs, head_size)] if 2 * pairs < head_size else []
    joined = op("Concat", *parts, *rest, axis=3)
    if not interleaved:
        return joined
    order = np.arange(head_size, dtype=np.int32)
    order[: 2 * pairs] = order[: 2 * pairs].reshape(2, pairs).T.flatten()
    return op("Gather", joined, order, axis=3)


def _int64(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)
