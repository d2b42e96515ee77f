"""Finds, for a node that a device refuses, the cheapest equal form that it accepts.

Each rule for the node is applied to an excerpt, which is then inferred like any model. What the device still refuses
there is rewritten in turn, never through an operator that is already on the way. The forms that are left are checked
in the order of their memory traffic, exact ones first. Equal excerpts are worked out once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from partita.basics.errors import InputError, printable
from partita.modelgraph.graph import Node
from partita.modelgraph.model import ReadOptions, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.loaded_model import OnnxModel, load_model
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement, replace_nodes
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.rewrites.equivalence import check
from partita.rewrites.excerpt import Array, Excerpt, Values
from partita.rewrites.expansion import Expansion, flattened, sharing_weights
from partita.rewrites.folds import fold, fold_names
from partita.rewrites.masks.masked_regions import UNMASK, unmasked
from partita.rewrites.rule import RewriteRule
from partita.rewrites.rule_types import NotCoveredError
from partita.rewrites.site import Site

MAX_DEPTH = 12
MAX_NEW_NODES = 20_000
"""For one node."""
NEEDS_APPROXIMATION = "only an approximation would do, which needs --approximate"

Judge: TypeAlias = Callable[[Node], str | None]
"""Why the device refuses a node, as a clause."""


class _Way(NamedTuple):
    names: tuple[str, ...]
    apply: Callable[[Excerpt], Replacement]
    max_error: float | None = None


class Rewriter:
    """For one model and one device."""

    def __init__(
        self, rules: Sequence[RewriteRule], approximate: bool, judge: Judge, target: Target, signed: bool = False
    ) -> None:
        """`signed` gives new nodes their signatures, for a judge that goes by a provider's answers."""
        self._rules: dict[str, list[RewriteRule]] = {}
        for rule in rules:
            self._rules.setdefault(rule.op, []).append(rule)
        self._approximate = approximate
        self._judge = judge
        targets = (target,) if target.opset or target.max_ir_version else ()
        self._options = ReadOptions(targets=targets, with_signatures=signed)
        self._schemas = SchemaInference()
        self._known: dict[Hashable, Expansion | str] = {}

    def has_rule(self, model: OnnxModel, node: Node) -> bool:
        return bool(self._ways(model, [node]))

    def expand(self, excerpt: Excerpt, above: frozenset[str] = frozenset()) -> Expansion:
        """Raises NotCoveredError, with the reason of the rule that came first."""
        key = (excerpt.key, above)
        outcome = self._known.get(key) or self._best(excerpt, above)
        if not excerpt.has_read_weights:
            self._known[key] = outcome
        if isinstance(outcome, str):
            raise NotCoveredError(outcome)
        return outcome

    def _ways(self, model: OnnxModel, nodes: Sequence[Node]) -> list[_Way]:
        if len(nodes) > 1 and any(node.op == "NonZero" for node in nodes):
            return [_Way((UNMASK,), unmasked)]
        if len(nodes) > 1:
            return [_Way(fold_names(nodes), fold)]
        node = nodes[0]
        rules = [rule for rule in self._rules.get(node.op, ()) if rule.covers(node)]
        ways = [_Way((rule.name,), partial(_built, rule.build), rule.max_error) for rule in rules]
        if model.ir.functions and (node.op, model.node_proto(node.name).overload) in model.ir.functions:
            return [_Way(("inline-function",), partial(_built, Site.inlined))]
        return [] if node.body else ways

    def _best(self, excerpt: Excerpt, above: frozenset[str]) -> Expansion | str:
        found, reasons = [], []
        if len(excerpt.originals) == 1:
            above |= {excerpt.originals[0].op}
        for way in self._ways(excerpt.source, excerpt.originals):
            try:
                found.append(self._lowered(excerpt, way, above))
            except NotCoveredError as error:
                reasons.append(str(error))
        for expansion in sorted(found, key=_preference):
            try:
                if expansion.max_error and not self._approximate:
                    raise NotCoveredError(NEEDS_APPROXIMATION)
                is_checked = check(excerpt, expansion.nodes, expansion.weights, expansion.max_error or 0)
                return replace(expansion, is_checked=is_checked)
            except NotCoveredError as error:
                reasons.insert(0, str(error))
        return NEEDS_APPROXIMATION if NEEDS_APPROXIMATION in reasons else reasons[0]

    def _lowered(self, excerpt: Excerpt, way: _Way, above: frozenset[str]) -> Expansion:
        model = self._inferred(excerpt, way.apply(excerpt))
        needed = {*model.graph.outputs, *(name for node in model.graph.nodes for name in node.inputs)}
        values = partial(_value_of, excerpt, model)
        parts = [self._part(model, node, why, needed, values, above) for node, why in self._refused(model)]
        if parts:
            if len(model.graph.nodes) + sum(len(part.nodes) for part, _ in parts) > MAX_NEW_NODES:
                raise NotCoveredError(f"it would take over {MAX_NEW_NODES:,} nodes")
            model = model.replaced(list(sharing_weights(replacement for _, replacement in parts)))
            for node, why in self._refused(model):
                raise _needs(node, why)
        errors = [way.max_error or 0, *(part.max_error or 0 for part, _ in parts)]
        return Expansion(
            tuple(dict.fromkeys([*way.names, *(name for part, _ in parts for name in part.rules)])),
            *flattened(excerpt, model),
            accessed_bytes=sum(node.accessed_bytes for node in model.graph.nodes if node.op != "Identity"),
            max_error=max(errors) or None,
        )

    def _refused(self, model: OnnxModel) -> list[tuple[Node, str]]:
        # Copies go when the nodes are put back.
        return [(node, why) for node in model.graph.nodes if node.op != "Identity" and (why := self._judge(node))]

    def _part(
        self, model: OnnxModel, node: Node, why: str, needed: set[str], values: Values, above: frozenset[str]
    ) -> tuple[Expansion, Replacement]:
        if node.op in above or len(above) >= MAX_DEPTH or node.members or not self.has_rule(model, node):
            raise _needs(node, why)
        excerpt = Excerpt(model, [node], needed, values)
        try:
            expansion = self.expand(excerpt, above)
        except NotCoveredError as error:
            raise (error if str(error) == NEEDS_APPROXIMATION else _needs(node, why)) from None
        return expansion, expansion.placed(excerpt)

    def _inferred(self, excerpt: Excerpt, replacement: Replacement) -> OnnxModel:
        if len(replacement.nodes) > MAX_NEW_NODES:
            raise NotCoveredError(f"it would take over {MAX_NEW_NODES:,} nodes")
        try:
            parsed = ir.read_model(excerpt.model(excerpt.nodes, []), excerpt.source.ir.store, self._options.max_nodes)
            model = load_model(replace_nodes(TypedModel.of(parsed, self._options, self._schemas), [replacement]))
        except InputError as error:
            raise NotCoveredError(f"what it would become is not valid: {error.message.rstrip('.')}") from None
        for why in model.ir.failures.values():
            raise NotCoveredError(f"what it would become is not valid: {why.rstrip('.')}")
        return model


def _preference(expansion: Expansion) -> tuple[float, ...]:
    return expansion.max_error or 0, expansion.accessed_bytes, len(expansion.nodes), len(expansion.rules)


def _built(build: Callable[[Site], object], excerpt: Excerpt) -> Replacement:
    site = Site(excerpt)
    try:
        return site.replacement(build(site))  # type: ignore[arg-type]
    except (LookupError, ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        # A plug-in's faults arrive as PartitaError. These come from attributes or shapes that the operator forbids.
        raise NotCoveredError("the node is malformed") from error


def _value_of(excerpt: Excerpt, model: OnnxModel, name: str) -> Array | None:
    if name in excerpt.inputs:
        return excerpt.value_of(name)
    # The excerpt's large weights have no values in `model`, so nothing can be computed from them there.
    return None if any(name in node.outputs for node in model.graph.weight_nodes) else model.value_of(name)


def _needs(node: Node, why: str) -> NotCoveredError:
    return NotCoveredError(f"it would need {printable(node.op)} ({why.rstrip('.')})")
