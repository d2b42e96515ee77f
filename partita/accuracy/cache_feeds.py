"""Feeds of a decoder whose cache grows, for the variants that `--cache` makes of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from partita.accuracy.declared_inputs import declared_inputs
from partita.feeds.cache_steps import CacheSteps
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.graph import Dimension
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.planning.variants.variant import Variant
from partita.runtime.made_up_inputs import FeedMaker


class CacheFeeds:
    def __init__(self, variants: Sequence[Variant[OnnxModel]], cache: FixedCache) -> None:
        self.cache = cache
        self._model = variants[0].model
        self.widths = [each.dims.get(cache.dimension, 1) for each in variants]
        """How many tokens each variant takes."""
        self.steps = self.steps_at(self.widths)
        chunk = max(self.widths)
        self.two_chunks = min(cache.length, chunk + max(2, min(chunk - 1, 3)))
        """A number of tokens that takes more than one chunk, and needs padding if a chunk has room for any."""

    def steps_at(self, widths: Sequence[int]) -> CacheSteps:
        mask = self._model.graph.tensors[self.cache.mask]
        return CacheSteps(self.cache, widths, (mask.assumed_shape or (1,))[0], mask.dtype or "int64")

    def made_up(self, count: int) -> dict[str, Any]:
        """A feed of the original model with `count` tokens, no past and no padding."""
        cache, graph = self.cache, self._model.graph
        added = (cache.positions, cache.mask if cache.adds_mask else None)
        names = [name for name in graph.inputs if name not in added]
        sizes = {name: (axis, count) for name, axis in {**cache.token_axes, cache.mask: 1}.items()}
        sizes |= {each.input: (each.axis, 0) for each in cache.tensors}
        stated = {name: graph.assumed_dimensions.get(name) for name in graph.stated_dimensions}

        def shape_of(name: str) -> list[Dimension]:
            shape = [stated.get(str(size)) or size for size in graph.tensors[name].shape or ()]
            if name in sizes:
                axis, size = sizes[name]
                shape[axis] = size
            return shape

        declared, tables = declared_inputs(self._model, names)
        shapes = {name: shape_of(name) for name in names}
        maker = FeedMaker(lambda feed: {}, declared, shapes, graph.fixed_values, graph.size_limits, tables)
        return maker.like_text().feed

    def filling(self, earlier: Mapping[str, Any], count: int = 1) -> dict[str, Any]:
        """A made-up step for the last `count` tokens that the cache has room for.

        Its other inputs are those of an `earlier` feed, whose cache's rows are repeated for the tokens between.
        """
        cache, rows = self.cache, range(self.cache.length - count)
        past = {each.input: earlier[each.input].take(rows, each.axis, mode="wrap") for each in cache.tensors}
        step = self.part_of(self.made_up(cache.length), range(rows.stop, cache.length), past)
        return {**earlier, **past, **{name: step[name] for name in (*cache.token_axes, cache.mask) if name in step}}

    def token_count(self, feed: Mapping[str, Any]) -> int:
        return next(int(feed[name].shape[axis]) for name, axis in self.cache.token_axes.items() if name in feed)

    def past_count(self, feed: Mapping[str, Any]) -> int:
        first = self.cache.tensors[0]
        return int(feed[first.input].shape[first.axis])

    def part_of(self, feed: Mapping[str, Any], tokens: range, past: Mapping[str, Any]) -> dict[str, Any]:
        """The step that takes only these of the feed's tokens. `past` has the cache before them."""
        cache = self.cache
        part = {name: feed[name].take(tokens, axis) for name, axis in cache.token_axes.items() if name in feed}
        if not cache.adds_mask:
            part[cache.mask] = feed[cache.mask][:, : self.past_count(feed) + tokens.stop].copy()
        return {**feed, **part, **past}

    def without_padding(self, outputs: Mapping[str, Any], count: int) -> dict[str, Any]:
        """The fixed model's outputs for the first `count` of a run's tokens."""
        axes = {**self.cache.token_axes, **{each.output: each.axis for each in self.cache.tensors}}
        real = {name: outputs[name].take(range(count), axis) for name, axis in axes.items() if name in outputs}
        return {**outputs, **real}
