"""A second shape inference, with a number for every size. It serves costs alone, and never reaches a piece.

`input_sizes.py` chooses the inputs' open sizes. A size that the data decides is the one that the user stated, or
else is estimated from the operator.
"""

import math
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from partita.modelgraph.graph import Axis
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.input_sizes import LENGTH, InputSizes
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.size_estimates import estimated_size
from partita.modelgraph.onnx_model.shapes.size_relations import size_relations
from partita.modelgraph.onnx_model.shapes.symbolic import Label, Size, Symbolic, symbol
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, from_type

_SELECTIONS = ("NonZero", "Compress", "Unique")
_MAY_GROW = ("Range", "ConstantOfShape", "Loop", "NonMaxSuppression")


class Assumed(NamedTuple):
    priced: Scope
    """The shapes that times and transfers are priced at."""
    largest: Scope
    """The shapes with the open sizes at their `limits`, which count against a memory limit."""
    dimensions: dict[str, int]
    """The sizes that were assumed for `priced`: those of the inputs, and those that the data decides."""
    limits: dict[str, int]


def assume(
    model: ir.Model,
    inferred: Scope,
    options: ReadOptions,
    schemas: SchemaInference,
    appended: Collection[Axis],
    guesses: Mapping[str, int] = MappingProxyType({}),
) -> Assumed:
    """Infer the model at the assumed sizes, and again at their limits if those differ.

    `appended` has the inputs' axes along which the model appends, so that another input's size may be their sum.
    `guesses` take the place of those that the inputs' names and axes give.
    """
    if all(info.static_shape is not None for info in inferred.infos.values()):
        return Assumed(inferred, inferred, {}, {})
    sizes = InputSizes(inferred, options.inputs["dim"], guesses)
    assumed, up_to = options.inputs["assume"], options.inputs["up_to"]

    def infer_at(stated: Mapping[str, int]) -> tuple[Scope, dict[str, int]]:
        inference = _AssumingInference(model, options.max_nodes, inferred, schemas, assumed)
        known = {name: inferred.infos[name] for name in model.graph.constants}
        known |= inference.assume_inputs(sizes, sizes.chosen(stated))
        return inference.run(model.graph, model.opsets, known), inference.assumed

    def infer_all() -> Assumed:
        priced, dimensions = infer_at({**up_to, **assumed})
        limits = sizes.limits(up_to)
        largest = priced if limits.items() <= dimensions.items() else infer_at({**assumed, **limits})[0]
        return Assumed(priced, largest, dimensions, limits)

    # Finding the relations costs one more inference, which is spared where the names give sizes that fit.
    if not sizes.may_have_unnamed_sum(appended):
        found = infer_all()
        if not sizes.axes or found.priced.failing_nodes() | found.largest.failing_nodes() <= inferred.failing_nodes():
            return found
    sizes.relations = size_relations(model, inferred, sizes.axes, options.max_nodes, schemas)
    return infer_all()


class _AssumingInference(Inference):
    """Inference that trusts every rule, and guesses each size that is left."""

    guesses = True

    def __init__(
        self, model: ir.Model, max_nodes: int, inferred: Scope, schemas: SchemaInference, given: Mapping[str, int]
    ) -> None:
        """`given` has the sizes that the user assumes."""
        super().__init__(model, max_nodes, {}, schemas)
        self._given = given
        self.assumed: dict[str, int] = {}
        self.functions = inferred.functions
        self._inferred = inferred
        self._sizes: dict[Label, int] = {}

    def assume_inputs(self, sizes: InputSizes, chosen: Mapping[str, int]) -> dict[str, TensorInfo]:
        """Return the inputs with the `chosen` number for every open size, and record those in `assumed`."""
        self.assumed |= chosen
        for axis in sizes.axes:
            self._bind(axis.size, chosen[axis.label])
        return {
            name: info._replace(shape=tuple(map(self._evaluate, info.shape))) if info.shape else info
            for name, info in sizes.inputs.items()
        }

    def settle(self, name: str, info: TensorInfo, node: ir.Node, scope: Scope) -> TensorInfo:
        """Give every size a number: the proven one if there is one, else an estimate or a guess."""
        proven = self._inferred.infos.get(name, UNKNOWN) if scope.depth == 0 else UNKNOWN
        if not info.is_typed:
            info = TensorInfo(proven.dtype, info.shape, container=proven.container)
        if proven.shape is not None and (info.shape is None or len(info.shape) != len(proven.shape)):
            info = TensorInfo(info.dtype, (None,) * len(proven.shape))
        if not info.shape:
            return info
        shape = list(info.shape)
        for axis, size in enumerate(shape):
            proven_size = proven.shape[axis] if proven.shape else None
            if isinstance(proven_size, int):
                shape[axis] = proven_size
            elif not isinstance(size, int) or not 0 <= size < 2**48:
                shape[axis] = self._evaluate(proven_size)
        for axis, size in enumerate(shape):
            if size is None:
                label = f"{name}[{axis}]"
                size = self._given.get(label) if scope.depth == 0 else None
                if size is None:
                    size = estimated_size(node, scope.operands(node), scope.opsets, name, axis)
                if size is None:
                    size = self._declared_size(name, node, scope, len(shape), axis)
                    size = size or _result_size(node, scope.operands(node), shape, axis)
                shape[axis] = size
                if scope.depth == 0:
                    self.assumed[label] = size
            if proven.shape and isinstance(size, int):
                self._bind(proven.shape[axis], size)
        return info if tuple(shape) == info.shape else TensorInfo(info.dtype, tuple(shape))

    def _declared_size(self, name: str, node: ir.Node, scope: Scope, rank: int, axis: int) -> int | None:
        """Return the size that the file declares, if it is named like an input's.

        A declared number may be that of one traced run, so it is used only where nothing else is known.
        """
        declared = scope.graph.declared.get(name)
        shape = declared and from_type(declared, lambda written: symbol(written, True)).shape
        if not shape or len(shape) != rank:
            return None
        knows_nothing = ":" in node.op or not any(info and info.shape is not None for info in scope.operands(node)[:1])
        return self._evaluate(shape[axis]) if knows_nothing or isinstance(shape[axis], Symbolic) else None

    def _evaluate(self, size: Size) -> int | None:
        value = size.evaluate(self._sizes) if isinstance(size, Symbolic) else size
        return value if value is None or 0 <= value < 2**48 else None

    def _bind(self, size: Size, value: int) -> None:
        if isinstance(size, Symbolic) and size.is_plain:
            self._sizes.setdefault(size.labels.pop(), value)


def _result_size(node: ir.Node, operands: list[TensorInfo | None], shape: list[Size], axis: int) -> int:
    """Guess a size that depends on the data. Selections keep everything, and most others their operand's size."""
    source = operands[0].static_shape if operands and operands[0] else None
    if source is not None and node.op == "Reshape":
        rest = math.prod(size for size in shape if isinstance(size, int))
        return 1 if None in shape[axis + 1 :] else math.prod(source) // max(rest, 1)
    if source is not None and len(source) == len(shape) and node.op not in (*_MAY_GROW, "NonZero"):
        return source[axis]
    if source is not None and node.op in _SELECTIONS:
        return math.prod(source)
    return 1 if None in shape[axis + 1 :] else LENGTH
