"""Walks a graph in running order, and records a `TensorInfo` for every tensor.

A size may be folded into a piece, so it is never a guess: it comes from a rule that is tested against onnxruntime,
ours or ONNX's, or from onnxruntime itself. The values of shape tensors are followed as polynomials in the input sizes,
and onnxruntime computes those that are numbers. Linear in the nodes visited.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from partita.basics.errors import InputError, quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.modelgraph.onnx_model.shapes import body_inference
from partita.modelgraph.onnx_model.shapes.lone_node import COMPILED
from partita.modelgraph.onnx_model.shapes.runtime_inference import computed, has_known_operands, measured
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference, as_runtime_reads, node_key
from partita.modelgraph.onnx_model.shapes.scope import FunctionBodies, Scope, declared_info
from partita.modelgraph.onnx_model.shapes.shape_rules import RULED, sharpen, squeezes_every_one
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
from partita.modelgraph.onnx_model.signatures import signature_of

_VISITS_PER_NODE = 4
_LARGEST_SIZE = 2**62
_TRIAL_SIZE = 2


class _Finding(NamedTuple):
    """Of one node. `Scope` says what its fields mean."""

    results: list[TensorInfo]
    failure: str | None
    is_nonconforming: bool
    is_conflicting: bool = False


class Inference:
    """Finds what holds for every input."""

    guesses = False
    """Whether ONNX's inference is believed on every operator."""

    def __init__(
        self, model: ir.Model, max_nodes: int, given: Mapping[str, TensorInfo], schemas: SchemaInference
    ) -> None:
        """`given` are the user's own types for tensors of the main graph."""
        self.model = model
        self.functions = FunctionBodies()
        self._schemas = schemas
        self._given = given
        self._max_nodes = max_nodes
        self._findings: dict[Hashable, _Finding] = {}
        self._visits = 0
        self._symbols = 0

    def enter(
        self, body: ir.Graph, opsets: Mapping[str, int], known: Mapping[str, TensorInfo], depth: int = 0
    ) -> Scope:
        """A scope in which no step has run. `known` has the body's inputs and captures."""
        infos = {name: self._with_symbols(info) for name, info in known.items()}
        for name, constant in body.constants.items():
            if name not in infos:
                infos[name] = constant_info(constant, self.model.store)
        return Scope(body, opsets, infos, self.functions, depth)

    def run(self, body: ir.Graph, opsets: Mapping[str, int], known: Mapping[str, TensorInfo], depth: int = 0) -> Scope:
        scope = self.enter(body, opsets, known, depth)
        for node in body.nodes:
            self.visit(node, scope)
        return scope

    def visit(self, node: ir.Node, scope: Scope) -> None:
        # Nested calls can stand for exponentially many nodes.
        self._visits += 1
        ir.check_node_count(self._visits // _VISITS_PER_NODE, self._max_nodes)
        operands = scope.operands(node)
        results = body_inference.infer(self, node, scope) if node.bodies or self.model.functions else None
        if results is None:
            results = self._plain(node, operands, scope)
        for inner in scope.inner.get(node, ()):
            if inner.nonconforming:
                scope.nonconforming.add(node.name)
            if inner.conflicting:
                scope.conflicting.add(node.name)
        for position, (name, info) in enumerate(zip(node.outputs, results, strict=True)):
            if name:
                if info.shape is None and _rank_varies(node, position, operands, scope):
                    scope.any_rank.add(name)
                scope.infos[name] = self.settle(name, info, node, scope)

    def _plain(self, node: ir.Node, operands: Operands, scope: Scope) -> list[TensorInfo]:
        """The results of a node, where no body is followed. Real models repeat their layers, so each is worked once."""
        key = None if node.bodies else node_key(node, operands, scope.opsets)
        if (finding := self._findings.get(key)) is None:
            finding = self._finding(node, operands, scope)
            if key:
                self._findings[key] = finding
        if finding.failure is not None:
            scope.failures[node.name] = finding.failure
        if finding.is_conflicting:
            scope.conflicting.add(node.name)
        if finding.is_nonconforming or finding.is_conflicting:
            scope.nonconforming.add(node.name)
        return finding.results

    def _finding(self, node: ir.Node, operands: Operands, scope: Scope) -> _Finding:
        captured = {name: scope.infos[name] for name in node.reads} if node.bodies else {}
        claimed, failure = self._schemas.infer(node, operands, scope.opsets, captured)
        if relaxed := as_runtime_reads(node, operands) if failure else None:
            operands = relaxed
            claimed, failure = self._schemas.infer(node, operands, scope.opsets, captured)
        results = claimed
        if failure is None:
            results, failure = self._sized(node, operands, claimed, scope)
        if failure is not None:
            return _Finding(results, failure, is_nonconforming=True)
        is_known = has_known_operands(node, operands)
        known = self._schemas.by_running(computed, node, operands, results, scope.opsets) if is_known else None
        results = known or with_symbolic_values(node, operands, results)
        is_conflicting = any(_contradict(claim.shape, info.shape) for claim, info in zip(claimed, results, strict=True))
        return _Finding(results, None, bool(relaxed), is_conflicting)

    def _sized(
        self, node: ir.Node, operands: Operands, claimed: list[TensorInfo], scope: Scope
    ) -> tuple[list[TensorInfo], str | None]:
        if self.guesses or node.op in TESTED:
            return sharpen(node, operands, claimed)
        # Where ONNX has no schema, the claim is onnxruntime's own. A run still overrules it.
        is_runtimes = schema_of(node.op, scope.opsets) is None and node.op not in RULED
        results, failure = sharpen(node, operands, claimed if is_runtimes else list(map(rank_only, claimed)))
        is_open = results == claimed if is_runtimes else any(info.static_shape is None for info in results)
        if failure or not is_open or all(size is None for claim in claimed for size in claim.shape or ()):
            return results, failure
        if any(info.static_shape is None for info in operands if info):
            return self._confirmed(node, operands, results, scope) if is_runtimes else results, None
        return self._schemas.by_running(measured, node, operands, claimed, scope.opsets) or results, None

    def _confirmed(
        self, node: ir.Node, operands: Operands, claimed: list[TensorInfo], scope: Scope
    ) -> list[TensorInfo]:
        """Without the sizes that a run refutes, in which each open size of the operands is a small number."""
        if any(info.shape is None for info in operands if info):
            return claimed
        tried = [info and _at_trial_size(info) for info in operands]
        expected = list(map(_at_trial_size, claimed))
        found = self._schemas.by_running(measured, node, tried, expected, scope.opsets)
        return list(map(_unrefuted, claimed, expected, found or expected))

    def settle(self, name: str, info: TensorInfo, node: ir.Node, scope: Scope) -> TensorInfo:
        """Fill the gaps in what was inferred."""
        if scope.depth == 0 and name in self._given:
            if info.is_typed and info.dtype != self._given[name].dtype:
                message = f"Tensor {quoted(name)} is {NAMES.get(info.dtype)}, not the type given. Remove that setting."
                raise InputError("bad-tensor-type", message, "tensor_type")
            info = _filled(info, self._given[name], True)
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
        known = {name: outer.infos[name] for name in body.captures}
        for position, name in enumerate(body.inputs):
            info = inputs[position] if position < len(inputs) else UNKNOWN
            known[name] = _filled(info, declared_info(body, name), False)
        return self.run(body, outer.opsets, known, outer.depth + 1)


def _at_trial_size(info: TensorInfo) -> TensorInfo:
    shape = info.shape and tuple(_TRIAL_SIZE if isinstance(size, Symbolic) else size for size in info.shape)
    return info._replace(shape=shape, value=info.numbers)


def _unrefuted(claim: TensorInfo, expected: TensorInfo, found: TensorInfo) -> TensorInfo:
    if claim.shape is None or expected.shape is None or found.shape is None or len(found.shape) != len(claim.shape):
        return claim._replace(shape=None)
    sizes = zip(claim.shape, expected.shape, found.shape, strict=True)
    return claim._replace(shape=tuple(size if wanted == real else None for size, wanted, real in sizes))


def _is_opaque(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether only the model can say what the node gives: it has no schema, or holds a vendor's program."""
    return signature_of(node, opsets) is None or node.proto.op_type in COMPILED


def _contradict(left: Shape | None, right: Shape | None) -> bool:
    if left is None or right is None:
        return left is not None
    pairs = zip(left, right, strict=False)
    return len(left) != len(right) or any(isinstance(a, int) and b not in (a, None) for a, b in pairs)


def _rank_varies(node: ir.Node, position: int, operands: Sequence[TensorInfo | None], scope: Scope) -> bool:
    """Of a result whose rank was not inferred. Exporters write `squeeze` in both of these ways."""
    if squeezes_every_one(node, operands) or not scope.any_rank.isdisjoint(node.reads):
        return True
    if node.op != "If":
        return node.op == "Loop" and node.name in scope.nonconforming
    ends = [(inner, name) for inner in scope.inner.get(node, ()) for name in inner.graph.outputs[position:][:1]]
    ranks = {len(shape) for inner, name in ends if (shape := inner.infos[name].shape) is not None}
    return len(ranks) > 1 or any(name in inner.any_rank for inner, name in ends)


def _filled(info: TensorInfo, declared: TensorInfo, trust_sizes: bool) -> TensorInfo:
    """Declared sizes are often those of one traced run, and `[]` often means that the author didn't say."""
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
