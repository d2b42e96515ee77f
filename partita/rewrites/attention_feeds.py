"""Inputs on which to check onnxruntime's attention operators, whose lengths and masks must fit their shapes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from partita.modelgraph.graph import Tensor
from partita.modelgraph.onnx_model.plain_attention import GROUP_QUERY, MULTI_HEAD
from partita.rewrites.excerpt import Array, Excerpt

_MakeUp: TypeAlias = Callable[[Tensor, Sequence[int]], Array]

# What the axes of each input count, by its position and rank: the batch, the new tokens, the new keys, the past's rows,
# all keys, or a head's features.
_AXES = {
    GROUP_QUERY: {(0, 3): "bn.", (1, 3): "bn.", (2, 3): "bn.", (3, 4): "b.ph", (4, 4): "b.ph", (5, 1): "b"},
    MULTI_HEAD: {(0, 3): "bn.", (1, 3): "bk.", (2, 3): "bk.", (1, 4): "b.kh", (2, 4): "b.kh"}
    | {(4, 1): "b", (4, 2): "ba", (4, 3): "bna", (5, 4): "..na", (6, 4): "b.ph", (7, 4): "b.ph"},
}
# The open sizes of a later prompt, of one token, and of a first prompt.
_STEPS = ({"b": 1, "n": 3, "p": 5}, {"b": 2, "n": 1, "p": 5}, {"b": 2, "n": 3, "p": 0})
ATTENTION = tuple(_AXES)


def attention_feeds(excerpt: Excerpt, tensors: Sequence[Tensor], make_up: _MakeUp) -> Iterator[dict[str, Array]]:
    """Yield feeds of `tensors` for several kinds of step. The node may refuse some of them."""
    op, names = excerpt.originals[0].op, list(excerpt.nodes[0].input)
    axes = {
        name: _AXES[op].get((position, len(excerpt.tensors[name].shape or ())), "")
        for position, name in enumerate(names)
        if name
    }
    for step in _STEPS:
        sizes = _sizes(excerpt, tensors, axes, step)
        feed = {tensor.name: make_up(tensor, _shape(tensor, axes[tensor.name], sizes)) for tensor in tensors}
        feed |= {name: value for name, value in excerpt.small_values.items() if name in feed}
        if op == GROUP_QUERY:
            yield from _with_lengths(excerpt, feed, sizes)
            continue
        if (mask := "".join(names[4:5])) in feed and mask not in excerpt.small_values:
            # The last of several keys is padding.
            length = max(1, sizes["a"] - 1)
            feed[mask][...] = length if feed[mask].ndim == 1 else np.arange(feed[mask].shape[-1]) < length
        yield feed


def _sizes(
    excerpt: Excerpt, tensors: Sequence[Tensor], axes: Mapping[str, str], step: Mapping[str, int]
) -> dict[str, int]:
    """The size for each letter: that of an input where it is fixed, and else the step's."""
    shapes = {name: excerpt.tensors[name].shape for name in axes} | {each.name: each.shape for each in tensors}
    fixed = {
        letter: size
        for name, letters in axes.items()
        for letter, size in zip(letters, shapes[name] or (), strict=False)
        if isinstance(size, int)
    }
    sizes = {**step, **fixed}
    if not any("p" in letters for letters in axes.values()):
        sizes["p"] = 0
    attributes, features = excerpt.originals[0].attributes, (shapes["in0"] or (0,))[-1]
    is_packed = not any(excerpt.nodes[0].input[1:2])
    heads = np.sum([attributes["num_heads"], *[attributes.get("kv_num_heads", 0)] * (2 * is_packed)])
    keys = sizes.get("k", sizes["n"])
    return {"k": keys, "a": sizes["p"] + keys, "h": int(features // heads), **sizes}


def _shape(tensor: Tensor, letters: str, sizes: Mapping[str, int]) -> list[int]:
    """An open axis without a letter is the length of a rotary table, or is broadcast."""
    shape = tensor.shape or ()
    other = 1 if letters else sizes["a"]
    pairs = zip(shape, letters.ljust(len(shape)), strict=True)
    return [size if isinstance(size, int) else other if letter in ". " else sizes[letter] for size, letter in pairs]


def _with_lengths(excerpt: Excerpt, feed: dict[str, Array], sizes: Mapping[str, int]) -> Iterator[dict[str, Array]]:
    """Yield the feed for a cache that grows, a full buffer and an empty one, also with a shorter first sequence."""
    lengths, total = excerpt.nodes[0].input[5:7]
    known = excerpt.small_values
    if total in known or lengths in known:
        totals = {int(known[total].item() if total in known else known[lengths].max() + 1)}
    else:
        totals = {sizes["a"], max(sizes["p"], sizes["n"]), sizes["n"]}
    for longest in sorted(totals):
        for shortest in sorted({longest, max(longest - 1, sizes["n"])}):
            values = {lengths: [shortest - 1, *[longest - 1] * (sizes["b"] - 1)], total: longest}
            given = (name for name in values if name in feed and name not in known)
            yield feed | {name: np.resize(np.array(values[name], np.int32), feed[name].shape) for name in given}
