"""Rules for what attention and shuffles do in five or six dimensions, and no merging of axes alone can mend."""

from partita.modelgraph.graph import Node
from partita.rewrites.forms.form import padded
from partita.rewrites.forms.layouts import USUAL_RANK
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.site import Site


def _has_high_rank(node: Node) -> bool:
    return any(tensor and len(tensor.shape or ()) > USUAL_RANK for tensor in node.operands)


def _transpose_in_steps(s: Site) -> Value:
    """Move one axis at a time to its place. Each step swaps two runs of axes, so four merged axes can describe it."""
    axes = list(range(len(s.shape(s.x))))
    result: Value = s.x
    for place, axis in enumerate(s.attributes.get("perm") or axes[::-1]):
        if (at := axes.index(axis)) != place:
            order = list(range(len(axes)))
            order.insert(place, order.pop(at))
            axes = [axes[each] for each in order]
            result = s.op("Transpose", result, perm=order)
    return result


def _expands_floats(node: Node) -> bool:
    return all(t and t.is_static and "float" in (t.dtype or "") for t in (*node.operands[:1], *node.results))


def _expand_by_mul(s: Site) -> Value:
    """Multiply by ones that have only the axes to expand."""
    result = s.shape(s.results[0])
    ones = [1 if old == new else new for old, new in zip(padded(s.shape(s.x), len(result)), result, strict=True)]
    return s.op("Mul", s.x, s.filled(ones, 1))


RULES = (
    built_in("transpose-in-steps", "Transpose", "Transpose Reshape", _transpose_in_steps, _has_high_rank),
    built_in("expand-by-mul", "Expand", "Mul", _expand_by_mul, _expands_floats),
)
