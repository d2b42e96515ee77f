"""Finds which outputs are an input with more appended, as a decoder's new cache is its old one with the new tokens.

Most are plain from the inferred sizes: `past + new` extends `past`. Where inference gave a size a new symbol, the node
that made it says which sizes that one carries on. One walk in topological order does it, in time linear in the nodes.
"""

from collections.abc import Iterable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from partita.modelgraph.graph import Axis, Growth, SizeSources
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.formal_parameters import formals_of
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.shape_rules import ELEMENTWISE, RULED
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbol, Symbolic, at_least
from partita.modelgraph.onnx_model.shapes.tensor_info import Shape
from partita.modelgraph.onnx_model.shapes.tested_operators import TESTED
from partita.modelgraph.onnx_model.shapes.value_rules import InferenceContext


class _Sources(NamedTuple):
    """The inputs' axes that a size comes from. Each field is a set of them, with one bit for each axis."""

    same: int = 0
    extended: int = 0
    unknown: int = 0

    def longer(self) -> "_Sources":
        return _Sources(0, self.same | self.extended, self.unknown)

    def lost(self) -> "_Sources":
        return _Sources(unknown=self.same | self.extended | self.unknown)


def find_growth(scope: Scope) -> Growth:
    """Compare the main graph's outputs with its inputs."""
    axes = {
        (name, axis): one
        for name in scope.graph.inputs
        for axis, size in enumerate(scope.infos[name].shape or ())
        if isinstance(size, Symbolic) and (one := size.single_symbol)
    }
    if not axes:
        return Growth()
    walk = _Walk({one: _Sources(same=1 << bit) for bit, one in enumerate(axes.values())})
    walk.through(scope)

    @cache
    def named(bits: int) -> frozenset[Axis]:
        return frozenset(axis for bit, axis in enumerate(axes) if bits >> bit & 1)

    outputs = {
        name: tuple(SizeSources(*map(named, walk.sources(size))) for size in shape)
        for name in scope.graph.outputs
        if (shape := scope.infos[name].shape) is not None
    }
    return Growth(outputs, named(walk.appended), tuple(map(named, walk.matched)))


class _Walk:
    def __init__(self, inputs: dict[Symbol, _Sources]) -> None:
        self.appended = 0
        self.matched: list[int] = []
        """Sets of axes that don't overlap."""
        self._by_symbol = inputs

    def through(self, scope: Scope) -> None:
        for node in scope.graph.nodes:
            for inner in scope.inner.get(node, ()):
                self.through(inner)
            for position, name in enumerate(node.outputs):
                shape = (scope.infos[name].shape if name else None) or ()
                for axis, size in enumerate(shape):
                    if isinstance(size, Symbolic) and (one := size.single_symbol) and one not in self._by_symbol:
                        self._by_symbol[one] = self._made_by(node, scope, position, axis - len(shape))
                if node.op == "Concat":
                    self.appended |= self._joined(shape).extended
            if node.op == "Gemm" or "Attention" in node.op:
                # Their results have one operand's batch, which hides that the others must have it too.
                self._matched(shape[0] for shape in _shapes(node, scope) if shape and len(shape) > 1)

    def sources(self, size: Size) -> _Sources:
        if not isinstance(size, Symbolic):
            return _Sources()
        if one := size.single_symbol:
            return self._by_symbol.get(one, _Sources())
        if any(factor < 0 for _, factor in size.terms):
            return _Sources()
        # A multiple of an empty size is empty, so something else must be added.
        terms = [symbols for symbols, _ in size.terms]
        added = (term[0] for term in terms if len(term) == 1 and any(term[0] not in other for other in terms))
        return _union(self._by_symbol.get(one, _Sources()) for one in added).longer()

    def _joined(self, sizes: Iterable[Size]) -> _Sources:
        return _union(map(self.sources, sizes))

    def _matched(self, sizes: Iterable[Size]) -> _Sources:
        sources = self._joined(sizes)
        if sources.same.bit_count() > 1:
            joined = reduce(or_, (each for each in self.matched if each & sources.same), sources.same)
            self.matched = [*(each for each in self.matched if not each & joined), joined]
        return sources

    def _reshaped(self, source: Shape | None, target: Shape | None, axis: int) -> _Sources:
        """Take the size that was asked for. A -1 stands for the operand's open sizes that weren't asked for."""
        if target and len(target) >= -axis and isinstance(target[axis], Symbolic):
            return self.sources(target[axis])
        asked = [self.sources(size) for size in target or ()]
        left = [sources for size in source or () if any(sources := self.sources(size)) and sources not in asked]
        return left[0] if len(left) == 1 and target and None not in target else _union(left).lost()

    def _made_by(self, node: ir.Node, scope: Scope, position: int, axis: int) -> _Sources:
        """Return the sources of a new symbol in one of the node's results. The axis is counted from the end."""
        shapes = _shapes(node, scope)
        if not shapes:
            return _Sources()
        if node.op in (*ELEMENTWISE, "Concat") or (node.op == "MatMul" and axis < -2):
            return self._matched(_along(shapes, axis))
        if node.op == "Expand":
            return self._matched(_along([shapes[0], _value_of(node.inputs[-1], scope)], axis))
        if node.op == "Reshape":
            return self._reshaped(shapes[0], _value_of(node.inputs[-1], scope), axis)
        if node.op == "Slice":
            is_kept = _keeps_a_short_axis(InferenceContext(node, scope.operands(node)), axis)
            return self._joined(_along(shapes[:1], axis)) if is_kept else _Sources()
        if node.op == "Range" and len(node.inputs) == 3:
            # Like a Slice's, a start that inference doesn't know is taken for a window's.
            start, limit = (_value_of(name, scope) or (None,) for name in node.inputs[:2])
            return self.sources(limit[0]) if start[0] is None else _Sources()
        if node.op == "If":
            ends = (info.shape for inner in scope.inner.get(node, ()) for info in inner.outputs[position:][:1])
            return self._joined(_along(ends, axis))
        if (past := _past_of(node, scope, position)) is not None:
            sources = self._joined(_along([past], axis))
            self.appended |= sources.same if axis == -2 else 0
            return sources.longer() if axis == -2 else sources
        if node.op in RULED or node.op in TESTED:
            return _Sources()
        return self._joined(size for name in node.reads for size in scope.infos[name].shape or ()).lost()


def _union(all_sources: Iterable[_Sources]) -> _Sources:
    same = extended = unknown = 0
    for each in all_sources:
        same, extended, unknown = same | each.same, extended | each.extended, unknown | each.unknown
    return _Sources(same, extended, unknown)


def _along(shapes: Iterable[Shape | None], axis: int) -> Iterator[Size]:
    return (shape[axis] for shape in shapes if shape and len(shape) >= -axis)


def _shapes(node: ir.Node, scope: Scope) -> list[Shape | None]:
    return [info.shape for info in scope.operands(node) if info]


def _value_of(name: str, scope: Scope) -> Shape | None:
    """Return what is known of a tensor that holds sizes."""
    info = scope.infos.get(name)
    return None if info is None or info.value is None else tuple(info.value.ravel().tolist())


def _keeps_a_short_axis(context: InferenceContext, axis: int) -> bool:
    """Whether a Slice is a window, which keeps all of an axis until that is long, as `[-4096:]` does.

    One such as `[1:]`, `[:-1]` or `[-past:]` drops rows however few there are. A bound that inference doesn't
    know, such as `max(0, length - 4096)`, is taken for a window's.
    """
    try:
        start, end, _ = context.slices().get(len(context.shape(0)) + axis, (0, None, 1))
    except (LookupError, ValueError):
        return True
    is_from_start = start is None or (isinstance(start, int) and start <= 0)
    return is_from_start and (end is None or at_least(end, 1))


def _past_of(node: ir.Node, scope: Scope, position: int) -> Shape | None:
    """Return the shape of the cache that an attention operator renews in this result, if it is one."""
    formals = formals_of(node, scope.opsets) if "Attention" in node.op else None
    result = formals.outputs[position].name if formals and position < len(formals.outputs) else ""
    if not formals or not result.startswith("present"):
        return None
    past = dict(zip(formals.input_names, scope.operands(node), strict=False)).get(result.replace("present", "past"))
    return past.shape if past else None
