"""Finds how the inputs' open sizes follow from each other, such as a mask's length from the past and the new tokens.

It is one more symbolic inference, in which two sizes of one name are equal and no size is 0. That needn't hold for
every input, so the result serves assumed sizes and their limits, and never reaches a piece. Where a node needs two
sizes to agree, and one of them is an input's, the other is a formula for it. The time is linear in the nodes.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.input_sizes import OpenAxis
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.shape_rules import ELEMENTWISE
from partita.modelgraph.onnx_model.shapes.symbolic import (
    POSITIVE,
    Size,
    Symbolic,
    add,
    at_least,
    divide,
    product,
    symbol,
)
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.shapes.value_rules import InferenceContext
from partita.modelgraph.size_formulas import Formula


class _Agreement(NamedTuple):
    """Sizes that a node needs to agree."""

    sizes: Sequence[Size]
    axis: int | None
    """The axis of the result that has this size, counted from the end."""
    may_broadcast: bool = False
    may_be_longer: bool = False


def size_relations(
    model: ir.Model, inferred: Scope, axes: Sequence[OpenAxis], max_nodes: int, schemas: SchemaInference
) -> dict[str, list[Formula]]:
    """Return the formulas for each label's size. The surest come first."""
    inference = _RelatingInference(model, max_nodes, inferred, schemas, axes)
    sizes: dict[Size, Size] = {axis.size: symbol(axis.label, True, POSITIVE) for axis in axes}
    known = {name: inferred.infos[name] for name in (*model.graph.constants, *model.graph.inputs)}
    for name in model.graph.inputs:
        if shape := known[name].shape:
            known[name] = known[name]._replace(shape=tuple(sizes.get(size, size) for size in shape))
    inference.run(model.graph, model.opsets, known)
    return {label: sorted((_formula(*each) for each in found), key=_doubt) for label, found in inference.found.items()}


class _RelatingInference(Inference):
    guesses = True

    def __init__(
        self, model: ir.Model, max_nodes: int, inferred: Scope, schemas: SchemaInference, axes: Sequence[OpenAxis]
    ) -> None:
        super().__init__(model, max_nodes, {}, schemas)
        self.functions = inferred.functions
        self.found: dict[str, dict[tuple[int | Symbolic, bool], None]] = {}
        """For each label, the sizes that it must have, and whether it can be no larger."""
        self._guesses = {axis.label: axis.guess for axis in reversed(axes)}

    def settle(self, name: str, info: TensorInfo, node: ir.Node, scope: Scope) -> TensorInfo:
        """Record the sizes that must agree, and give the result the most telling one."""
        shape = list(info.shape or ())
        try:
            agreements = list(_agreements(InferenceContext(node, scope.operands(node))))
        except (LookupError, ValueError):
            agreements = []  # An operand is not known well enough.
        for agreement in agreements:
            sizes = [size for size in dict.fromkeys(agreement.sizes) if size is not None and _is_of_inputs(size)]
            sizes = [size for size in sizes if size != 1 or not agreement.may_broadcast]
            for size in sizes:
                for other in sizes:
                    self._record(size, other, agreement)
            if sizes and agreement.axis is not None and -agreement.axis <= len(shape):
                shape[agreement.axis] = max(sizes, key=_weight)
        return super().settle(name, info._replace(shape=tuple(shape)) if shape else info, node, scope)

    def _record(self, size: int | Symbolic, other: int | Symbolic, agreement: _Agreement) -> None:
        if not isinstance(size, Symbolic) or not size.is_plain or size == other:
            return
        is_computed = isinstance(other, Symbolic) and not other.is_plain
        # A batch of 1 is meant to broadcast. And where `other` may be 1, the size may be anything.
        is_loose = agreement.may_broadcast and not is_computed
        if not (is_loose and self._guesses[str(size)] == 1):
            self.found.setdefault(str(size), {})[other, not (is_loose or agreement.may_be_longer)] = None


def _agreements(context: InferenceContext) -> Iterator[_Agreement]:
    op, positions = context.node.op, range(len(context.operands))
    if op in ELEMENTWISE:
        yield from _broadcast([context.shape(position) for position in positions])
    elif op == "Expand":
        yield from _broadcast([context.shape(0), context.sizes(1)])
    elif op == "MatMul":
        left, right = context.shape(0), context.shape(1)
        yield _Agreement((left[-1], right[-2:][0]), None)
        yield from _broadcast([(*left[:-2], 1, 1), (*right[:-2], 1, 1)] if min(len(left), len(right)) > 1 else [])
    elif op == "Concat":
        columns = list(zip(*map(context.shape, positions), strict=True))
        joined = range(len(columns))[context.node.attribute("axis", 1)]
        yield from (_Agreement(sizes, axis - len(columns)) for axis, sizes in enumerate(columns) if axis != joined)
    elif op == "Slice":
        # Exporters cut a mask to the length of the keys, though it has that length already.
        shape = context.shape(0)
        for axis, (start, end, step) in context.slices().items():
            if (start, step) == (0, 1) and _is_sum(end) and isinstance(shape[axis], Symbolic):
                yield _Agreement((shape[axis], end), axis - len(shape), may_be_longer=True)
    elif op == "Gather":
        # Others look the mask up, flattened, with an index for each key of each row of the batch.
        length, indexes = context.shape(0)[context.node.attribute("axis", 0)], context.shape(1)
        for axis, count in enumerate(indexes):
            if _is_sum(count):
                rows = product((*indexes[:axis], *indexes[axis + 1 :]))
                yield _Agreement((divide(length, rows), count), None, may_be_longer=True)
    elif op == "com.microsoft:GroupQueryAttention" and isinstance(past := context.shape(3)[2], Symbolic):
        yield _Agreement((context.sizes(6)[0], add(past, context.shape(0)[1])), None)
    elif op == "Attention":
        keys = context.shape(1)[-2]
        total = add(context.shape(4)[-2], keys) if context.has(4) else keys
        yield _Agreement((context.shape(3)[-1], total), None, may_broadcast=True)


def _broadcast(shapes: Sequence[Sequence[Size]]) -> Iterator[_Agreement]:
    for position, sizes in enumerate(zip_longest(*map(reversed, shapes), fillvalue=1)):
        yield _Agreement(sizes, -1 - position, may_broadcast=True)


def _is_sum(size: Size) -> bool:
    return isinstance(size, Symbolic) and len(size.terms) > 1 and at_least(size, 1)


def _is_of_inputs(size: int | Symbolic) -> bool:
    return isinstance(size, int) or all(number == POSITIVE for _, number in size.symbols)


def _weight(size: int | Symbolic) -> tuple[bool, int]:
    """Order sizes by how much they tell: a number, then the one with the most variables, then any but a plain name."""
    return (True, 0) if isinstance(size, int) else (False, 2 * len(size.labels) - size.is_plain)


def _doubt(formula: Formula) -> tuple[bool, int, bool]:
    """Order formulas as `_weight` orders sizes, with the bounded ones first among equals."""
    return bool(formula.names), -len(formula.names), not formula.is_bounded


def _formula(size: int | Symbolic, is_largest: bool) -> Formula:
    if isinstance(size, int):
        return Formula(frozenset(), lambda sizes: size, is_largest)

    def evaluate(sizes: Mapping[str, int]) -> int | None:
        return size.evaluate({label: sizes[label[1]] for label in size.labels})

    is_increasing = all(factor > 0 for symbols, factor in size.terms if symbols)
    return Formula(frozenset(name for _, name in size.labels), evaluate, is_largest and is_increasing)
