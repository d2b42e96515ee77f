"""Rules that turn reductions into global pools, and global pools into reductions or plain pools."""

import math
from functools import partial

from partita.modelgraph.graph import Node
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.site import Site


def _has_floats_in_channels(node: Node) -> bool:
    return any(
        x and x.shape and len(x.shape) > 2 and (node.members or "float" in (x.dtype or "")) for x in node.operands[:1]
    )


def _by_global_pool(pool: str, s: Site) -> Value:
    """Reduce by a global pool. That keeps the first two axes, so the axes are moved or merged to fit."""
    shape, keeps_axes = s.shape(s.x), s.attributes["keepdims"]
    given = s.setting("axes", 1) or ([] if s.attributes.get("noop_with_empty_axes") else range(len(shape)))
    axes = sorted({axis % len(shape) for axis in given})
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    s.require(len(axes) > 1 or (axes and len(kept) == 2), "it doesn't reduce as a pool does")
    order = kept + axes
    x = s.x if order == sorted(order) else s.op("Transpose", s.x, perm=order)
    if len(kept) != 2:
        s.require(s.x.is_static and all(shape), "its sizes are not fixed")
        sizes = s.x.assumed_shape or ()
        merged = [1, math.prod(sizes[axis] for axis in kept), math.prod(sizes[axis] for axis in axes), 1]
        return s.op("Reshape", s.op(pool, s.op("Reshape", x, shape=merged)), shape=s.shape(s.results[0]))
    pooled = s.op(pool, x)
    if not keeps_axes:
        return s.op("Flatten", pooled)
    return pooled if x is s.x else s.op("Transpose", pooled, perm=[order.index(axis) for axis in range(len(shape))])


def _by_reduction(reduction: str, s: Site) -> Value:
    return s.op(reduction, s.x, axes=list(range(2, len(s.shape(s.x)))))


def _by_window(pool: str, s: Site) -> Value:
    window = s.shape(s.x)[2:]
    s.require(all(isinstance(size, int) for size in window), "the size of what it pools is not fixed")
    return s.op(pool, s.x, kernel_shape=window)


RULES = tuple(
    rule
    for reduction, pool in (("ReduceMean", "AveragePool"), ("ReduceMax", "MaxPool"))
    for whole in [f"Global{pool}"]
    for rule in (
        built_in(
            f"{reduction.lower()}-by-pool", reduction, whole, partial(_by_global_pool, whole), _has_floats_in_channels
        ),
        built_in(f"{whole.lower()}-by-reduction", whole, reduction, partial(_by_reduction, reduction)),
        built_in(f"{whole.lower()}-by-window", whole, pool, partial(_by_window, pool)),
    )
)
