"""Makes a decoder with a fixed cache take and give what its original does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from partita.basics.errors import InputError, quoted
from partita.basics.quantities import counted
from partita.feeds.cache_rows import CacheRows
from partita.modelgraph.fixed_cache import FixedCache
from partita.runtime.value_text import shape_text
from partita.runtime.values import Array, numpy_dtype


class Chunk(NamedTuple):
    """One run of the fixed model."""

    feed: dict[str, Any]
    variant: int
    is_last: bool


class CacheSteps:
    def __init__(self, cache: FixedCache, widths: Sequence[int], batch: int, mask_dtype: str) -> None:
        """`widths` has how many tokens each variant takes. `batch` is the first size of the fixed model's mask."""
        self._cache, self._widths = cache, widths
        self._batch, self._mask_dtype = batch, numpy_dtype(mask_dtype)
        self._widest = max(widths)

    def step(self, feed: Mapping[str, Any], run: Callable[[Chunk], Mapping[str, Any]]) -> dict[str, Any]:
        """The original's outputs for its `feed`. `run` gives the fixed model's outputs for each chunk of the tokens.

        The cache comes out as `CacheRows`, and goes in as those or as arrays. Those that went in stay valid, so a step
        that fails in any chunk has changed nothing.
        """
        cache = self._cache
        past, new = token_counts(cache, feed)
        rows = {each.input: self._rows_of(feed[each.input], each.axis) for each in cache.tensors}
        parts: dict[str, list[Array]] = {}
        for start in range(0, new, self._widest):
            count = min(self._widest, new - start)
            variant = self.variant_for(count)
            padded = {name: each.padded() for name, each in rows.items()}
            fixed = {**feed, **padded, **self._token_inputs(feed, past, start, count, self._widths[variant])}
            made = run(Chunk(fixed, variant, start + count == new))
            rows = {each.input: rows[each.input].extended(made[each.output], count) for each in cache.tensors}
            for name in cache.token_axes.keys() & made.keys():
                parts.setdefault(name, []).append(_first(made[name], cache.token_axes[name], count))
        joined = {name: np.concatenate(each, cache.token_axes[name]) for name, each in parts.items()}
        return {**made, **joined, **{each.output: rows[each.input] for each in cache.tensors}}

    def variant_for(self, count: int) -> int:
        """The variant that takes `count` tokens with the least padding, or else the widest."""
        return self._widths.index(min((each for each in self._widths if each >= count), default=self._widest))

    def _rows_of(self, value: Array | CacheRows, axis: int) -> CacheRows:
        return value if isinstance(value, CacheRows) else CacheRows.of(value, axis, self._cache.length)

    def _token_inputs(self, feed: Mapping[str, Any], past: int, start: int, count: int, width: int) -> dict[str, Array]:
        """The inputs for `count` of the feed's tokens, from `start`, padded to `width`."""
        cache = self._cache
        picked = np.minimum(np.arange(start, start + width), start + count - 1)
        inputs = {name: feed[name].take(picked, axis) for name, axis in cache.token_axes.items() if name in feed}
        if cache.positions:
            inputs[cache.positions] = (past + picked).astype(np.int64)[None]
        # Causality hides the padding. With zeros there, a row could be masked whole, and give NaN.
        mask = np.ones((self._batch, cache.length + width), self._mask_dtype)
        free = cache.length - past - start
        mask[:, :free] = 0
        if not cache.adds_mask:
            mask[:, free : cache.length + count] = feed[cache.mask][:, : past + start + count]
        return {**inputs, cache.mask: mask}


def token_counts(cache: FixedCache, feed: Mapping[str, Any]) -> tuple[int, int]:
    """How many tokens the cache holds, and how many the original's `feed` adds. It raises unless they fit."""
    past = _one_count({each.input: feed[each.input].shape[each.axis] for each in cache.tensors}, "state")
    tokens = {name: feed[name].shape[axis] for name, axis in cache.token_axes.items() if name in feed}
    new = _one_count(tokens, "inputs")
    if not new:
        raise InputError("bad-input", f"The input {quoted(next(iter(tokens)))} is empty. Give a token.", "inputs")
    if past + new > cache.length:
        message = (
            f"The cache has room for {counted(cache.length, 'token')} and holds {past:,}, so {new:,} more don't "
            "fit. Give fewer or start a new sequence, or partition again with a larger --cache."
        )
        raise InputError("bad-input", message, "inputs")
    if not cache.adds_mask and feed[cache.mask].shape[-1] != past + new:
        message = (
            f"The input {quoted(cache.mask)} has shape {shape_text(feed[cache.mask].shape)}. Give it "
            f"{counted(past + new, 'column')}: {past:,} for the earlier tokens, and {new:,} for the new."
        )
        raise InputError("bad-input", message, "inputs")
    return past, new


def _one_count(counts: Mapping[str, int], field: str) -> int:
    (first, count), *others = counts.items()
    for name, other in others:
        if other != count:
            message = (
                f"The input {quoted(first)} is for {counted(count, 'token')}, and {quoted(name)} for {other:,}. "
                "Give both for the same tokens."
            )
            raise InputError("bad-input", message, field)
    return count


def _first(array: Array, axis: int, count: int) -> Array:
    return array[(*[slice(None)] * axis, slice(count))]
