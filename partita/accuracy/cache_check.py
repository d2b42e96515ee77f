"""Checks that a decoder with a fixed cache gives what its original does, before any plan is made of it.

The steps are a prompt that takes two chunks and needs padding, a token after it, and a step of each variant that fills
the cache. Each starts from the original's cache, and the free rows hold junk. Since the new rows are compared too, what
holds for a step holds for a sequence.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import psutil

from partita.accuracy.cache_feeds import CacheFeeds
from partita.accuracy.emulation.emulator import MAX_BYTES, Emulator
from partita.accuracy.scores import score_of, shows_something
from partita.basics.errors import InputError, quoted
from partita.basics.progress import Progress
from partita.basics.quantities import counted, size
from partita.feeds.cache_rows import CacheRows
from partita.feeds.cache_steps import Chunk
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.onnx_model.cache.obstacles import cache_error, in_the_way
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.planning.variants.variant import Variant
from partita.runtime.reference import SessionError

_EXACT_DB = 60.0
"""What each output must reach. Summing in another order costs far less, and a wrong mask or position far more."""
_ROUNDING_DB = 20.0
"""The same for a model that rounds its activations, where a last bit can tip a rounding, and that the next layer's."""
_ROUNDING_OPS = re.compile(r"\b(Dynamic)?Quantize")
_COPIES = 5
"""How many copies of a full cache a step holds: the original's past and present, the fixed one, and its junk twice."""
_MEMORY_SHARE = 0.1
"""The share of a limited memory that each of the three models may keep between runs. More is faster."""


class _Step(NamedTuple):
    feed: dict[str, Any]
    wanted: dict[str, Any]


class CacheCheck:
    def __init__(
        self, original: OnnxModel, variants: Sequence[Variant[OnnxModel]], cache: FixedCache, memory_bytes: int | None
    ) -> None:
        self._original, self._variants, self._cache = original, variants, cache
        self._feeds = CacheFeeds(variants, cache)
        _check_room(variants[0].model, cache, memory_bytes)
        most = min(MAX_BYTES // 2, int(memory_bytes * _MEMORY_SHARE) if memory_bytes else MAX_BYTES)
        self._whole = Emulator(original, most)
        self._fixed = [Emulator(each.model, most) for each in variants]
        self._limit_db = _ROUNDING_DB if _rounds(original) else _EXACT_DB

    def run(self, progress: Progress) -> None:
        """Raise the error that names the node in the way, unless the variants give the original's outputs."""
        progress("checking the fixed cache", None)
        for step in self._steps():
            progress("checking the fixed cache", None)
            self._check_shows_something(step)
            got, chunks = self._run_fixed(step)
            for name, wanted in step.wanted.items():
                value = got[name]
                if isinstance(value, CacheRows):
                    new = range(self._feeds.past_count(step.feed), value.count)
                    value, wanted = (each.take(new, value.axis, mode="clip") for each in (value.to_array(), wanted))
                if score_of(value, wanted) < self._limit_db:
                    raise self._difference_error(self._first_difference(step, chunks[0]) or name, step)

    def _steps(self) -> Iterator[_Step]:
        cache, feeds = self._cache, self._feeds
        prompt = feeds.two_chunks if takes_many_tokens(self._original, cache) else 1
        tokens = feeds.made_up(min(prompt + 1, cache.length))
        yield (step := self._run_original(feeds.part_of(tokens, range(prompt), {})))
        past = {each.input: step.wanted[each.output] for each in cache.tensors}
        if prompt < cache.length:
            yield self._run_original(feeds.part_of(tokens, range(prompt, prompt + 1), past))
        if prompt + 1 < cache.length:
            yield self._run_original(feeds.filling(tokens | past))
        if prompt < cache.length and max(feeds.widths) > 1:
            # Its padding lies past the cache's end, where a table of positions may have no rows.
            feed = feeds.filling(tokens | past, 2)
            # GroupQueryAttention takes no such step for a batch, so there is nothing to agree with.
            with suppress(SessionError):
                yield _Step(feed, self._whole.run(feed))

    def _check_shows_something(self, step: _Step) -> None:
        caches = [each.output for each in self._cache.tensors]
        results = [name for name in step.wanted if name in self._cache.token_axes]
        blank = [name for name in (*caches, *results[:1]) if not shows_something(step.wanted[name])]
        if blank:
            raise cache_error(
                f"the result can't be checked, since on made-up inputs the model's own {quoted(blank[0])} has only "
                "zeros or NaNs. If an input needs a certain value, give it with --value."
            )

    def _run_original(self, feed: dict[str, Any]) -> _Step:
        past, count = self._feeds.past_count(feed), self._feeds.token_count(feed)
        try:
            return _Step(feed, self._whole.run(feed))
        except SessionError as error:
            if past:
                raise cache_error(
                    f"the model itself fails on token {past + count:,}, as it does past the end of a table of "
                    f"positions. {error} Give a smaller --cache."
                ) from None
            raise cache_error(
                f"the result can't be checked, since the model itself fails on {counted(count, 'made-up token')}"
                f". {error} If it takes only one token at a time, fix that size at 1 with --dim."
            ) from None

    def _run_fixed(self, step: _Step) -> tuple[dict[str, Any], list[Chunk]]:
        """The step's outputs, and the chunks in which it ran."""
        chunks: list[Chunk] = []

        def run(chunk: Chunk) -> dict[str, Any]:
            chunks.append(chunk._replace(feed=self._with_junk(chunk.feed, step)))
            return self._fixed[chunk.variant].run(chunks[-1].feed)

        try:
            return self._feeds.steps.step(step.feed, run), chunks
        except SessionError as error:
            raise cache_error(
                f"it fails with {self._cache.length:,} rows. {error} If the model has a largest length, give a smaller "
                "--cache, which leaves room for a --prompt-chunk after it."
            ) from None

    def _with_junk(self, feed: dict[str, Any], step: _Step) -> dict[str, Any]:
        """The feed with real rows in the place of the free ones, which draw attention unless they are hidden."""
        free = int(np.argmax(feed[self._cache.mask][0] != 0))
        junk = {}
        for each in self._cache.tensors:
            rows = step.wanted[each.output].take(range(free), each.axis, mode="wrap")
            valid = feed[each.input].take(range(free, self._cache.length), each.axis)
            junk[each.input] = np.concatenate([rows, valid], each.axis)
        return feed | junk

    def _first_difference(self, step: _Step, chunk: Chunk) -> str | None:
        """The first tensor that differs in the step's first chunk, of those that have no entry for each key."""
        count, width = self._feeds.token_count(step.feed), self._feeds.widths[chunk.variant]
        tensors = self._variants[chunk.variant].model.graph.tensors
        shared = (reached_from(self._original.ir.graph, self._cache.token_axes) & tensors.keys()) - set(step.wanted)
        names = [name for node in self._original.graph.nodes for name in node.outputs if name in shared]
        names = [name for name in names if self._cache.length + width not in (tensors[name].shape or ())]
        got = self._fixed[chunk.variant].run(chunk.feed, watch=names)
        wanted = self._whole.run(step.feed, watch=names)
        for name in names:
            ours, theirs = np.asarray(got[name]), np.asarray(wanted[name])
            sizes = list(zip(ours.shape, theirs.shape, strict=False))
            if ours.ndim == theirs.ndim and all(pair[0] == pair[1] or pair == (width, count) for pair in sizes):
                common = tuple(slice(min(pair)) for pair in sizes)
                if score_of(ours[common], theirs[common]) < self._limit_db:
                    return name
        return None

    def _difference_error(self, tensor: str, step: _Step) -> InputError:
        count, past = self._feeds.token_count(step.feed), self._feeds.past_count(step.feed)
        scaler = next((each for each in self._original.ir.graph.nodes if "DynamicQuantize" in each.op), None)
        if scaler and count > 1:
            return in_the_way(
                scaler,
                f"takes its scale from all the tokens of a run, and in chunks {quoted(tensor)} differs too much. "
                "Quantize only the weights, or with fixed scales.",
            )
        if count > 1:
            cause = (
                f"when a prompt of {count:,} tokens runs in chunks. No token may see a later one, and the mask must "
                "hide the cache's free rows. If the model is meant for one token at a time, fix that size at 1 with "
                "--dim."
            )
        else:
            cause = (
                f"for token {past + 1:,}. The mask must hide the cache's free rows, and only positions may depend on "
                "its length. Export the model with inputs for a mask and positions."
            )
        writer = next((node for node in self._original.ir.graph.nodes if tensor in node.outputs), None)
        what = f"gives another {quoted(tensor)} {cause}"
        return in_the_way(writer, what) if writer else cache_error(f"it {what}")


def takes_many_tokens(original: OnnxModel, cache: FixedCache) -> bool:
    name, axis = next(iter(cache.token_axes.items()))
    return (original.graph.tensors[name].shape or ())[axis] != 1


def _check_room(fixed: OnnxModel, cache: FixedCache, memory_bytes: int | None) -> None:
    cache_bytes = sum(fixed.graph.tensors[each.input].bytes for each in cache.tensors)
    limit = memory_bytes or psutil.virtual_memory().total
    if _COPIES * cache_bytes > limit:
        raise cache_error(
            f"{cache.length:,} tokens take {size(cache_bytes)}. Checking the result takes {_COPIES} times that, and "
            f"there is {size(limit)} of memory. Give a smaller --cache."
        )


def _rounds(model: OnnxModel) -> bool:
    dtypes = {each.dtype for each in model.graph.tensors.values() if not each.constant}
    ops = {op for node in model.graph.nodes for op in (node.op, *(member.op for member in node.members))}
    return not dtypes.isdisjoint({"float16", "bfloat16"}) or any(map(_ROUNDING_OPS.search, ops))
