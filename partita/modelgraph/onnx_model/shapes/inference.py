"""Shape inference: walks a graph in topological order, and records a `TensorInfo` for every tensor.

A size may be folded into a piece, so it is never a guess. For each node:

- ONNX's inference gives the types and a claim about the shapes (`schema_inference.py`).
- The claimed sizes are trusted only for operators that are tested against onnxruntime (`tested_operators.py`). Our own
  rules add symbolic sizes (`shape_rules.py`). Any other size comes from running the node, or stays unknown.
- Small values are followed, since shapes are computed from them. onnxruntime computes those that are numbers, and
  `value_rules.py` those that hold symbolic sizes.
- A size that is still unknown gets a new symbol, so that later nodes can tell that it is the same size.

The time is linear in the nodes visited. Equal nodes with equal operands are worked out once.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from partita.basics.errors import InputError, quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES
from partita.modelgraph.onnx_model.formal_parameters import formals_of
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.modelgraph.onnx_model.shapes import body_inference
from partita.modelgraph.onnx_model.shapes.lone_node import COMPILED
from partita.modelgraph.onnx_model.shapes.runtime_inference import computed, has_known_operands, measured
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference, as_runtime_reads, node_key
from partita.modelgraph.onnx_model.shapes.scope import FunctionBodies, Scope, declared_info
from partita.modelgraph.onnx_model.shapes.shape_rules import RULED, refine_shapes, squeezes_every_one
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic, numbered, symbol
from partita.modelgraph.onnx_model.shapes.tensor_info import (
    UNKNOWN,
    Operands,
    Shape,
    TensorInfo,
    constant_info,
    from_type,
    rank_only,
)
from partita.modelgraph.onnx_model.shapes.tested_operators import TESTED
from partita.modelgraph.onnx_model.shapes.value_rules import with_symbolic_values

_VISITS_PER_NODE = 4
"""The visits allowed for each node of the limit, since a Loop's body is inferred up to four times."""
_LARGEST_SIZE = 2**62
_TRIAL_SIZE = 2
"""The value of every open size when a claim is checked by running the node. A 1 would broadcast."""


class _NodeResult(NamedTuple):
    """What inference found for one node. `Scope` says what the fields mean."""

    results: list[TensorInfo]
    failure: str | None
    is_nonconforming: bool
    is_conflicting: bool = False


class Inference:
    """Finds the types and shapes that hold for every input."""

    guesses = False
    """Whether ONNX's inference is trusted on every operator, as it is for costs."""

    def __init__(
        self, model: ir.Model, max_nodes: int, stated: Mapping[str, TensorInfo], schemas: SchemaInference
    ) -> None:
        """`stated` has types for tensors of the main graph, which fill the gaps in what is inferred."""
        self.model = model
        self.functions = FunctionBodies()
        self._schemas = schemas
        self._stated = stated
        self._max_nodes = max_nodes
        self._results: dict[Hashable, _NodeResult] = {}
        self._visits = 0
        self._symbols = 0

    def enter(
        self, body: ir.Graph, opsets: Mapping[str, int], known: Mapping[str, TensorInfo], depth: int = 0
    ) -> Scope:
        """Return a scope in which no node has been inferred. `known` has the graph's inputs and captures."""
        infos = {name: self._with_symbols(info) for name, info in known.items()}
        for name, constant in body.constants.items():
            if name not in infos:
                infos[name] = constant_info(constant, self.model.store)
        return Scope(body, opsets, infos, self.functions, depth)

    def run(self, body: ir.Graph, opsets: Mapping[str, int], known: Mapping[str, TensorInfo], depth: int = 0) -> Scope:
        """Infer a whole graph."""
        scope = self.enter(body, opsets, known, depth)
        for node in body.nodes:
            self.visit(node, scope)
        return scope

    def visit(self, node: ir.Node, scope: Scope) -> None:
        """Infer one node, and record its results in the scope."""
        # Nested Loops multiply the visits to their bodies.
        self._visits += 1
        ir.check_node_count(self._visits // _VISITS_PER_NODE, self._max_nodes)
        operands = scope.operands(node)
        results = body_inference.infer(self, node, scope) if node.bodies or self.model.functions else None
        if results is None:
            results = self._infer_cached(node, operands, scope)
        for inner in scope.inner.get(node, ()):
            if inner.nonconforming:
                scope.nonconforming.add(node.name)
            if inner.conflicting:
                scope.conflicting.add(node.name)
            if inner.shape_sensitive:
                scope.shape_sensitive.add(node.name)
        for position, (name, info) in enumerate(zip(node.outputs, results, strict=True)):
            if name:
                if info.shape is None and _rank_varies(node, position, operands, scope):
                    scope.any_rank.add(name)
                scope.infos[name] = self.settle(name, info, node, scope)

    def _infer_cached(self, node: ir.Node, operands: Operands, scope: Scope) -> list[TensorInfo]:
        """Infer a node without entering any body. Real models repeat their layers, so this is cached."""
        key = None if node.bodies else node_key(node, operands, scope.opsets)
        if (result := self._results.get(key)) is None:
            result = self._infer_node(node, operands, scope)
            if key:
                self._results[key] = result
        if result.failure is not None:
            scope.failures[node.name] = result.failure
        if result.is_conflicting:
            scope.conflicting.add(node.name)
        if result.is_nonconforming or result.is_conflicting:
            scope.nonconforming.add(node.name)
        return result.results

    def _infer_node(self, node: ir.Node, operands: Operands, scope: Scope) -> _NodeResult:
        """Find a node's types, then the sizes that can be trusted, then any values."""
        captured = {name: scope.infos[name] for name in node.reads} if node.bodies else {}
        claimed, failure = self._schemas.infer(node, operands, scope.opsets, captured)
        if relaxed := as_runtime_reads(node, operands) if failure else None:
            operands = relaxed
            claimed, failure = self._schemas.infer(node, operands, scope.opsets, captured)
        results = claimed
        if failure is None:
            results, failure = self._trusted_shapes(node, operands, claimed, scope)
        if failure is not None:
            return _NodeResult(results, failure, is_nonconforming=True)
        is_known = has_known_operands(node, operands)
        known = self._schemas.by_running(computed, node, operands, results, scope.opsets) if is_known else None
        results = known or with_symbolic_values(node, operands, results)
        is_conflicting = any(_contradict(claim.shape, info.shape) for claim, info in zip(claimed, results, strict=True))
        return _NodeResult(results, None, bool(relaxed), is_conflicting)

    def _trusted_shapes(
        self, node: ir.Node, operands: Operands, claimed: list[TensorInfo], scope: Scope
    ) -> tuple[list[TensorInfo], str | None]:
        """Return the results with only the sizes that can be trusted, and any reason why the node fails."""
        if self.guesses or node.op in TESTED:
            return refine_shapes(node, operands, claimed)
        # Where ONNX has no schema, the claim is onnxruntime's own. A run still overrules it.
        is_runtime_operator = schema_of(node.op, scope.opsets) is None and node.op not in RULED
        results, failure = refine_shapes(
            node, operands, claimed if is_runtime_operator else list(map(rank_only, claimed))
        )
        is_open = results == claimed if is_runtime_operator else any(info.static_shape is None for info in results)
        if failure or not is_open or all(size is None for claim in claimed for size in claim.shape or ()):
            return results, failure
        if any(info.static_shape is None for info in operands if info):
            return self._confirmed(node, operands, results, scope) if is_runtime_operator else results, None
        return self._schemas.by_running(measured, node, operands, claimed, scope.opsets) or results, None

    def _confirmed(
        self, node: ir.Node, operands: Operands, claimed: list[TensorInfo], scope: Scope
    ) -> list[TensorInfo]:
        """Run the node with each open size set to a small number, and drop the sizes that the run refutes."""
        if any(info.shape is None for info in operands if info):
            return claimed
        tried = [info and _at_trial_size(info) for info in operands]
        expected = list(map(_at_trial_size, claimed))
        found = self._schemas.by_running(measured, node, tried, expected, scope.opsets)
        return list(map(_without_refuted_sizes, claimed, expected, found or expected))

    def settle(self, name: str, info: TensorInfo, node: ir.Node, scope: Scope) -> TensorInfo:
        """Fill the gaps in an inferred tensor: from stated types, from declared ones, and then with new symbols."""
        if scope.depth == 0 and name in self._stated:
            if info.is_typed and info.dtype != self._stated[name].dtype:
                message = f"Tensor {quoted(name)} is {NAMES.get(info.dtype)}, not the type given. Remove that setting."
                raise InputError("bad-tensor-type", message, "tensor_type")
            info = _filled(info, self._stated[name], True)
        if name in scope.graph.declared and (info.shape is None or None in info.shape):
            is_custom = node not in scope.inner and _is_opaque(node, scope.opsets)
            declared = from_type(scope.graph.declared[name])
            declared = declared._replace(shape=None) if name in scope.any_rank else declared
            info = _filled(info, declared, is_custom and info.shape is None)
        return self._with_symbols(info)

    def _with_symbols(self, info: TensorInfo) -> TensorInfo:
        if not info.shape or all(type(size) is int and 0 <= size < _LARGEST_SIZE for size in info.shape):
            return info
        shape = tuple(map(self._with_symbol, info.shape))
        return info if shape == info.shape else info._replace(shape=shape)

    def _with_symbol(self, size: Size) -> Size:
        self._symbols += 1
        if size is None or (isinstance(size, int) and not 0 <= size < _LARGEST_SIZE):
            return symbol(str(self._symbols), False)
        return numbered(size, self._symbols)

    def run_inner(self, body: ir.Graph, inputs: Sequence[TensorInfo], outer: Scope) -> Scope:
        """Infer a control-flow body, which sees the tensors of the scope around it."""
        known = {name: outer.infos[name] for name in body.captures}
        for position, name in enumerate(body.inputs):
            info = inputs[position] if position < len(inputs) else UNKNOWN
            known[name] = _filled(info, declared_info(body, name), False)
        return self.run(body, outer.opsets, known, outer.depth + 1)


def _at_trial_size(info: TensorInfo) -> TensorInfo:
    shape = info.shape and tuple(_TRIAL_SIZE if isinstance(size, Symbolic) else size for size in info.shape)
    return info._replace(shape=shape, value=info.numbers)


def _without_refuted_sizes(claim: TensorInfo, expected: TensorInfo, found: TensorInfo) -> TensorInfo:
    if claim.shape is None or expected.shape is None or found.shape is None or len(found.shape) != len(claim.shape):
        return claim._replace(shape=None)
    sizes = zip(claim.shape, expected.shape, found.shape, strict=True)
    return claim._replace(shape=tuple(size if wanted == real else None for size, wanted, real in sizes))


def _is_opaque(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether only the model can say what the node gives: it has no schema, or holds a vendor's compiled code."""
    return formals_of(node, opsets) is None or node.proto.op_type in COMPILED


def _contradict(left: Shape | None, right: Shape | None) -> bool:
    """Whether ONNX's claim, `left`, states a rank or a number that `right` doesn't bear out."""
    if left is None or right is None:
        return left is not None
    pairs = zip(left, right, strict=False)
    return len(left) != len(right) or any(isinstance(a, int) and b not in (a, None) for a, b in pairs)


def _rank_varies(node: ir.Node, position: int, operands: Sequence[TensorInfo | None], scope: Scope) -> bool:
    """Whether the rank of a result, which was not inferred, depends on the inputs.

    Exporters write `squeeze` as a Squeeze without axes or as an If, and both have such a rank.
    """
    if squeezes_every_one(node, operands) or not scope.any_rank.isdisjoint(node.reads):
        return True
    if node.op != "If":
        return node.op == "Loop" and node.name in scope.nonconforming
    ends = [(inner, name) for inner in scope.inner.get(node, ()) for name in inner.graph.outputs[position:][:1]]
    ranks = {len(shape) for inner, name in ends if (shape := inner.infos[name].shape) is not None}
    return len(ranks) > 1 or any(name in inner.any_rank for inner, name in ends)


def _filled(info: TensorInfo, declared: TensorInfo, trust_sizes: bool) -> TensorInfo:
    """Fill in a missing type and rank from a declaration, and the sizes too if `trust_sizes`.

    Declared sizes are often those of one traced run, and `[]` often means that the author didn't say.
    """
    if not info.is_typed:
        info = TensorInfo(declared.dtype, info.shape, container=declared.container)
    if info.container or declared.shape is None or not (declared.shape or trust_sizes):
        return info
    sizes = declared.shape if trust_sizes else (None,) * len(declared.shape)
    if info.shape is None:
        return info._replace(shape=sizes)
    if len(info.shape) != len(sizes):
        return info
    return info._replace(shape=tuple(b if a is None else a for a, b in zip(info.shape, sizes, strict=True)))
