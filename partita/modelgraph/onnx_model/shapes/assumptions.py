"""A second shape inference, with a number for every size. It serves costs alone, and never reaches a piece.

An open input size is the one that the user stated, or else a guess from its name and axis. A size that the data decides
is estimated from the operator.
"""

import math
import re
from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.size_estimates import estimated_size
from partita.modelgraph.onnx_model.shapes.symbolic import Label, Size, Symbolic, symbol
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, from_type

BATCH, LENGTH, IMAGE_SIDE, CHANNELS = 1, 128, 224, 3
"""The sizes that are assumed for a batch, a sequence, an image's side and its channels."""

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


def assume(model: ir.Model, inferred: Scope, options: ReadOptions, schemas: SchemaInference) -> Assumed:
    """Infer the model at the assumed sizes, and again at their limits if those differ."""
    if all(info.static_shape is not None for info in inferred.infos.values()):
        return Assumed(inferred, inferred, {}, {})

    def infer_at(stated: Mapping[str, int]) -> tuple[Scope, _AssumingInference]:
        inference = _AssumingInference(model, options.max_nodes, inferred, schemas)
        known = {name: inferred.infos[name] for name in model.graph.constants}
        inputs = [name for name in model.graph.inputs if name not in known]
        known |= inference.assume_inputs(inputs, stated, options.inputs["up_to"])
        return inference.run(model.graph, model.opsets, known), inference

    priced, pricing = infer_at({**options.inputs["up_to"], **options.inputs["assume"]})
    is_largest = pricing.limits.items() <= pricing.assumed.items()
    largest = priced if is_largest else infer_at({**options.inputs["assume"], **pricing.limits})[0]
    return Assumed(priced, largest, pricing.assumed, pricing.limits)


class _AssumingInference(Inference):
    """Inference that trusts every rule, and guesses each size that is left."""

    guesses = True

    def __init__(self, model: ir.Model, max_nodes: int, inferred: Scope, schemas: SchemaInference) -> None:
        super().__init__(model, max_nodes, {}, schemas)
        self.assumed: dict[str, int] = {}
        self.limits: dict[str, int] = {}
        self.functions = inferred.functions
        self._inferred = inferred
        self._sizes: dict[Label, int] = {}

    def assume_inputs(
        self, names: list[str], stated: Mapping[str, int], up_to: Mapping[str, int]
    ) -> dict[str, TensorInfo]:
        """Return the inputs with a number for every size, and record those in `assumed`."""
        infos = {name: self._inferred.infos[name] for name in names}
        places = [
            (name, axis, info.shape) for name, info in infos.items() if info.shape for axis in range(len(info.shape))
        ]
        fixed = self._fixed_sizes(names)
        earlier = ChainMap(self.assumed, fixed)
        # Sums such as "past + new" come after their terms.
        for name, axis, shape in sorted(
            places, key=lambda place: bool(re.search(r"\+|total", str(place[2][place[1]])))
        ):
            size = shape[axis]
            if isinstance(size, Symbolic) and size.evaluate(self._sizes) is None:
                label = str(size) if size.is_named else f"{name}[{axis}]"
                terms = _terms(label, earlier) if size.is_named else []
                guess = sum(int(t) if t.isdecimal() else earlier.get(t, LENGTH) for t in terms)
                if not terms:
                    guess = _input_size(str(size) if size.is_named else "", axis, shape)
                self.assumed[label] = stated.get(label, guess)
                # A sum of sizes that can't grow further can't either.
                is_bounded = terms and all(t.isdecimal() or t in fixed or t in self.limits for t in terms)
                if label in up_to or (is_bounded and any(t in self.limits for t in terms)):
                    most = sum(int(t) if t.isdecimal() else self.limits.get(t, fixed.get(t, 0)) for t in terms)
                    self.limits[label] = up_to.get(label, most)
                self._bind(size, self.assumed[label])
        return {
            n: info._replace(shape=tuple(map(self._evaluate, info.shape))) if info.shape else info
            for n, info in infos.items()
        }

    def _fixed_sizes(self, inputs: list[str]) -> dict[str, int]:
        """Return the named sizes that the user's settings fixed."""
        return {
            dim.dim_param: size
            for name in inputs
            for dim, size in zip(
                self.model.graph.declared[name].tensor_type.shape.dim,
                self._inferred.infos[name].shape or (),
                strict=False,
            )
            if dim.dim_param and isinstance(dim.dim_param, str) and isinstance(size, int)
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
                size = estimated_size(node, scope.operands(node), scope.opsets, name, axis)
                if size is None:
                    size = self._declared_size(name, node, scope, len(shape), axis)
                    size = size or _result_size(node, scope.operands(node), shape, axis)
                shape[axis] = size
                if scope.depth == 0:
                    self.assumed[f"{name}[{axis}]"] = size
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


def _terms(name: str, earlier: Mapping[str, int]) -> list[str]:
    """Return the names and numbers that a size of this name is the sum of. Empty for a size of its own."""
    if "+" in name:
        # Exporters call the mask's length "past + 1", however many tokens are new.
        new = "sequence_length" if name.startswith("past") and "sequence_length" in earlier else "1"
        terms = [new if term.strip() == "1" else term.strip() for term in name.split("+")]
        return [term if len(term) < 10 or not term.isdecimal() else "" for term in terms]
    past = next((key for key in earlier if "past" in key), None)
    return [past, "sequence_length"] if past and "total" in name.lower() else []


def _input_size(name: str, axis: int, shape: tuple[Size, ...]) -> int:
    """Guess an input's size from the dimension's name and its place in the shape."""
    name = name.lower()
    if "batch" in name or (axis == 0 and len(shape) > 1 and not re.search("seq|len|time", name)):
        return BATCH
    is_image = len(shape) == 4 and not re.search("seq|len|time|past", name)
    if "channel" in name or (is_image and axis == 1 and shape[3] not in (1, 3, 4)):
        return CHANNELS
    return IMAGE_SIDE if is_image else LENGTH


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
