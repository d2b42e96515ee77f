"""Runs a converted node beside the original on onnxruntime, on seeded inputs."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from partita.modelgraph.onnx_model.agreement import agree
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.opsets.draft_node import DraftNode, ObstacleError, require
from partita.modelgraph.onnx_model.shapes.lone_node import MAX_TRIED_ELEMENTS, TRIED_EMPTY, LoneNode, is_random, made_up
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic
from partita.modelgraph.onnx_model.shapes.tensor_info import Array, Operands, TensorInfo
from partita.runtime.reference import SessionError


class _FeedRecipe(NamedTuple):
    """The size of every open dimension in one feed, and the values that its integers are drawn from."""

    size: int
    integers: tuple[int, ...]


# The original may refuse some of these: it alone knows what its integers mean.
_RECIPES = (_FeedRecipe(7, (1, 2)), _FeedRecipe(6, (-2, -1, 1, 2)), _FeedRecipe(2, (0, 1)), _FeedRecipe(1, (-1, 0)))
_EMPTY = _FeedRecipe(0, (0,))


class ConversionCheck:
    """Checks that converted nodes give the results of their originals.

    A node that onnxruntime doesn't load as it is can't be checked. One that is too large to run need only load.
    """

    def __init__(self, opsets: Mapping[str, int], target: int) -> None:
        self._source, self._target = opsets, {**opsets, "": target}
        self._passed: set[Hashable] = set()

    def require_same(self, node: NodeProto, infos: Mapping[str, TensorInfo], draft: DraftNode | None) -> None:
        """Raises ObstacleError if `draft` differs. Without one, the operator is unchanged, and need only load."""
        operands = _operands(node, infos)
        try:
            original = LoneNode(node, operands, self._source)
        except SessionError:
            return
        new_operands = _operands(draft.node, draft.infos) if draft else operands
        try:
            converted = LoneNode(draft.node if draft else node, new_operands, self._target)
        except SessionError:
            raise ObstacleError("onnxruntime has no kernel for it there") from None
        if draft is None or is_random(node, operands) or any(info.container for info in operands if info):
            return
        key = _cache_key(node, operands)
        if key in self._passed:
            return
        for feed in _feeds(node, infos):
            try:
                wanted = original.run([feed.get(name) for name in node.input])
            except SessionError:
                continue
            try:
                got = converted.run([feed.get(name, info and info.value) for name, info in _named(draft, new_operands)])
            except SessionError:
                raise ObstacleError("onnxruntime runs the node, but not what it would become") from None
            require(all(map(agree, got, wanted)), "its result would differ")
        self._passed.add(key)


def _named(draft: DraftNode, operands: Operands) -> Iterator[tuple[str, TensorInfo | None]]:
    return zip(draft.node.input, operands, strict=True)


def _operands(node: NodeProto, infos: Mapping[str, TensorInfo]) -> Operands:
    return [infos[name] if name else None for name in node.input]


def _cache_key(node: NodeProto, operands: Operands) -> Hashable:
    def value(info: TensorInfo) -> Hashable:
        return None if info.value is None else tuple(_size_at(size, 7) for size in info.value.flat)

    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    shapes = ((f.dtype, f.shape and tuple(_size_at(s, -7) for s in f.shape), value(f)) if f else None for f in operands)
    return node.op_type, attributes, tuple(map(bool, node.output)), *shapes


def _size_at(size: Size, free: int) -> int | None:
    """The value of a size when every open dimension is `free`."""
    return size.evaluate(dict.fromkeys(size.labels, free)) if isinstance(size, Symbolic) else size


def _shape(info: TensorInfo, free: int) -> Sequence[int]:
    sizes = (_size_at(size, free) for size in ((None, None) if info.shape is None else info.shape))
    return [free if size is None else max(size, 0) for size in sizes]


def _feeds(node: NodeProto, infos: Mapping[str, TensorInfo]) -> Iterator[dict[str, Array]]:
    inputs = {name: infos[name] for name in node.input if name}
    tensors = [*inputs.values(), *(infos[name] for name in node.output if name)]
    varies = any(f.numbers is None and (f.dtype not in FLOATS or f.static_shape is None) for f in inputs.values())
    recipes = (*_RECIPES, _EMPTY) if node.op_type in TRIED_EMPTY else _RECIPES
    for recipe in recipes if varies else recipes[:1]:
        if sum(math.prod(_shape(info, recipe.size)) for info in tensors) <= MAX_TRIED_ELEMENTS:
            yield {name: _value(info, recipe, seed) for seed, (name, info) in enumerate(inputs.items())}


def _value(info: TensorInfo, recipe: _FeedRecipe, seed: int) -> Array:
    if info.numbers is not None:
        return info.numbers
    if info.value is None:
        return made_up(info.dtype, _shape(info, recipe.size), recipe.integers, seed)
    sizes = [recipe.size if size is None else _size_at(size, recipe.size) for size in info.value.flat]
    return (
        np.array(sizes, object)
        .astype(np.int64)
        .astype(helper.tensor_dtype_to_np_dtype(info.dtype))
        .reshape(info.value.shape)
    )
