"""Finds, for a node that a device refuses, the cheapest equivalent form that the device accepts.

It is a depth-first search with a cache. Each rule for the node is applied to an excerpt, which is then inferred like
any model. The new nodes that the device still refuses are rewritten in turn, but never if their operator is already
being rewritten further up, so the search ends. A node that fails only conditions may instead keep its operator, and
get other shapes or types (`forms/`). The results are checked against the original: exact ones first, and then in the
order of their memory traffic. Equal excerpts are worked out once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from partita.basics.errors import InputError, printable
from partita.devices.support import Refusal
from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.model import ReadOptions, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.loaded_model import OnnxModel, load_model
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement, replace_nodes
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.rewrites.equivalence import check
from partita.rewrites.excerpt import Array, Excerpt, Values
from partita.rewrites.expansion import Expansion, flattened, sharing_weights
from partita.rewrites.folds import fold, fold_names
from partita.rewrites.forms.builder import built, starting_node
from partita.rewrites.forms.cancel_pairs import cancel_pairs
from partita.rewrites.forms.form import CONVERSIONS
from partita.rewrites.forms.search import SupportCheck, accepted_forms, may_have_forms
from partita.rewrites.masks.masked_regions import UNMASK, unmasked
from partita.rewrites.rule import RewriteRule
from partita.rewrites.rule_types import NotCoveredError
from partita.rewrites.site import Site

MAX_DEPTH = 12
"""The most rules that are applied in turn. It bounds the search, whose time can grow exponentially with it."""
MAX_NEW_NODES = 20_000
"""The most nodes that one node may become. More would unroll longer layers, and slow every trial plan."""
NEEDS_APPROXIMATION = "only an approximation would do, which needs --approximate"
NOTHING_APPLIES = "it has no rule, and no form that the device accepts"
_INLINE = "inline-function"
_IN_A_FORM = ""
"""Among the ancestors, it marks the nodes that a form made. They get no forms of their own."""


class _Method(NamedTuple):
    """A way to replace an excerpt: a rule, a form, a fold, a function's body, or a Where for a mask."""

    names: tuple[str, ...]
    apply: Callable[[Excerpt], Replacement]
    max_error: float | None = None
    is_form: bool = False


class Rewriter:
    """Rewrites the nodes of one model for one device."""

    def __init__(
        self,
        rules: Sequence[RewriteRule],
        approximate: bool,
        refusal_of: SupportCheck,
        target: Target,
        with_signatures: bool = False,
    ) -> None:
        """`with_signatures` gives new nodes their signatures, for a device that goes by a provider's answers."""
        self._rules: dict[str, list[RewriteRule]] = {}
        for rule in rules:
            self._rules.setdefault(rule.op, []).append(rule)
        self._approximate = approximate
        self._refusal_of = refusal_of
        targets = (target,) if target.opset or target.max_ir_version else ()
        self._options = ReadOptions(targets=targets, with_signatures=with_signatures)
        self._schemas = SchemaInference()
        self._cache: dict[Hashable, Expansion | str] = {}

    def has_rule(self, model: OnnxModel, node: Node) -> bool:
        """Whether the node has a rule, or may have a form."""
        return bool(self._methods(model, [node])) or may_have_forms(self._refusal_of(node))

    def expand(self, excerpt: Excerpt, ancestors: frozenset[str] = frozenset()) -> Expansion:
        """Return the best form of the excerpt, or raise NotCoveredError with the reason why there is none.

        `ancestors` has the operators whose rewriting led to this excerpt.
        """
        key = (excerpt.key, ancestors)
        outcome = self._cache.get(key) or self._best(excerpt, ancestors)
        if not excerpt.has_read_weights:
            self._cache[key] = outcome
        if isinstance(outcome, str):
            raise NotCoveredError(outcome)
        return outcome

    def _methods(self, model: OnnxModel, nodes: Sequence[Node]) -> list[_Method]:
        if len(nodes) > 1 and any(node.op == "NonZero" for node in nodes):
            return [_Method((UNMASK,), unmasked)]
        if len(nodes) > 1:
            return [_Method(fold_names(nodes), fold)]
        node = nodes[0]
        rules = [rule for rule in self._rules.get(node.op, ()) if rule.covers(node)]
        methods = [_Method((rule.name,), partial(_run_rule, rule.build), rule.max_error) for rule in rules]
        if model.ir.functions and (node.op, model.node_proto(node.name).overload) in model.ir.functions:
            return [_Method((_INLINE,), partial(_run_rule, Site.inlined))]
        return [] if node.body else methods

    def _forms(self, excerpt: Excerpt) -> list[_Method]:
        if len(excerpt.originals) > 1 or excerpt.originals[0].body:
            return []
        forms = accepted_forms(starting_node(excerpt), self._refusal_of, excerpt.small_values)
        builds = [(form.names, partial(built, excerpt, form, self._refusal_of)) for form in forms]
        return [_Method(names, partial(_run_rule, build), is_form=True) for names, build in builds]

    def _best(self, excerpt: Excerpt, ancestors: frozenset[str]) -> Expansion | str:
        """Return the best form that passes the check, or the reason why there is none."""
        found, reasons = [], []
        methods = [] if excerpt.originals[0].op in ancestors else self._methods(excerpt.source, excerpt.originals)
        methods += [] if _IN_A_FORM in ancestors else self._forms(excerpt)
        if len(excerpt.originals) == 1:
            ancestors |= {excerpt.originals[0].op}
        for method in methods:
            try:
                found.append(self._lower(excerpt, method, ancestors | {_IN_A_FORM} if method.is_form else ancestors))
            except NotCoveredError as error:
                reasons.append(str(error))
        for expansion in sorted(found, key=_preference):
            try:
                if expansion.max_error and not self._approximate:
                    raise NotCoveredError(NEEDS_APPROXIMATION)
                # A function's body is its definition, and whatever was rewritten within it has been checked.
                if expansion.rules[0] != _INLINE:
                    check(excerpt, expansion.nodes, expansion.weights, expansion.max_error or 0)
                return expansion
            except NotCoveredError as error:
                reasons.insert(0, str(error))
        return NEEDS_APPROXIMATION if NEEDS_APPROXIMATION in reasons else next(iter(reasons), NOTHING_APPLIES)

    def _lower(self, excerpt: Excerpt, method: _Method, ancestors: frozenset[str]) -> Expansion:
        """Apply a method, and rewrite the new nodes until the device accepts them all."""
        model = self._apply_to(excerpt, method.apply(excerpt))
        needed = {*model.graph.outputs, *(name for node in model.graph.nodes for name in node.inputs)}
        values = partial(_value_of, excerpt, model)
        refused, parts = self._refused(model), []
        for node, why in refused:
            try:
                parts.append(self._expand_new_node(model, node, why, needed, values, ancestors))
            except NotCoveredError:
                if not _may_be_left(node, why):
                    raise
        if parts:
            if len(model.graph.nodes) + sum(len(part.nodes) for part, _ in parts) > MAX_NEW_NODES:
                raise NotCoveredError(f"it would take over {MAX_NEW_NODES:,} nodes")
            model = model.replaced(list(sharing_weights(replacement for _, replacement in parts)), cancel_pairs)
            refused = self._refused(model)
        ends = _ends(model.graph) if refused else set()
        for node, why in refused:
            if node.name not in ends or not _may_be_left(node, why):
                raise _would_need(node, why)
        self._check_new_tensors(excerpt, model)
        errors = [method.max_error or 0, *(part.max_error or 0 for part, _ in parts)]
        return Expansion(
            tuple(dict.fromkeys([*method.names, *(name for part, _ in parts for name in part.rules)])),
            *flattened(excerpt, model),
            accessed_bytes=sum(node.accessed_bytes for node in model.graph.nodes if node.op != "Identity"),
            max_error=max(errors) or None,
            has_refused_ends=bool(refused),
        )

    def _check_new_tensors(self, excerpt: Excerpt, model: OnnxModel) -> None:
        """Refuse results that a device would take on paper, and that defeat the rewrite's purpose."""
        # NPUs take no empty tensor, and a provider may crash on one.
        if not any(0 in (tensor.shape or ()) for tensor in excerpt.tensors.values()):
            for node in model.graph.nodes:
                if any(0 in (model.graph.tensors[name].shape or ()) for name in node.outputs):
                    raise NotCoveredError(f"it would need {printable(node.op)} with an empty result")
        # Without that node, the piece would hold the weight as floats. Another rule may keep it smaller.
        for node in model.graph.weight_nodes:
            if node.op in DEQUANTIZE and (why := self._refusal_of(node)):
                raise _would_need(node, why)

    def _refused(self, model: OnnxModel) -> list[tuple[Node, Refusal]]:
        # An Identity is dropped when the nodes are put back into the model.
        return [(node, why) for node in model.graph.nodes if node.op != "Identity" and (why := self._refusal_of(node))]

    def _expand_new_node(
        self, model: OnnxModel, node: Node, why: Refusal, needed: set[str], values: Values, ancestors: frozenset[str]
    ) -> tuple[Expansion, Replacement]:
        is_open = (node.op not in ancestors and self._methods(model, [node])) or may_have_forms(why)
        if len(ancestors) >= MAX_DEPTH or node.members or not is_open:
            raise _would_need(node, why)
        excerpt = Excerpt(model, [node], needed, values)
        try:
            expansion = self.expand(excerpt, ancestors)
        except NotCoveredError as error:
            raise (error if str(error) == NEEDS_APPROXIMATION else _would_need(node, why)) from None
        return expansion, expansion.placed(excerpt)

    def _apply_to(self, excerpt: Excerpt, replacement: Replacement) -> OnnxModel:
        """Return the excerpt as a model of its own, with the replacement made."""
        if len(replacement.nodes) > MAX_NEW_NODES:
            raise NotCoveredError(f"it would take over {MAX_NEW_NODES:,} nodes")
        try:
            parsed = ir.read_model(excerpt.model(excerpt.nodes, []), excerpt.source.ir.store, self._options.max_nodes)
            model = load_model(replace_nodes(TypedModel.of(parsed, self._options, self._schemas), [replacement]))
        except InputError as error:
            raise NotCoveredError(f"what it would become is not valid: {error.message.rstrip('.')}") from None
        for why in model.failures.values():
            raise NotCoveredError(f"what it would become is not valid: {why.rstrip('.')}")
        return model


def _preference(expansion: Expansion) -> tuple[float, ...]:
    sizes = expansion.accessed_bytes, len(expansion.nodes), len(expansion.rules)
    return expansion.max_error or 0, expansion.has_refused_ends, *sizes


def _may_be_left(node: Node, why: Refusal) -> bool:
    """Whether a refused node may yet cancel against a neighbour, or is worth leaving to another device.

    A device that has no Reshape at all would be cut around every form. One that has no Cast is cut there anyway.
    """
    return node.op == "Cast" or (node.op in CONVERSIONS and bool(why.conditions))


def _ends(graph: Graph) -> set[str]:
    """Return the conversions that lie wholly before the other nodes, or after them. Empty if there are no others."""
    conversions = {node.name for node in graph.nodes if node.op in CONVERSIONS}
    computed, used, first, last = set[str](), set[str](), set[str](), set[str]()
    for node in graph.nodes:
        if node.name in conversions and computed.isdisjoint(node.inputs):
            first.add(node.name)
        else:
            computed.update(node.outputs)
    for node in reversed(graph.nodes):
        if (node.name in conversions or node.op == "Identity") and used.isdisjoint(node.outputs):
            last.add(node.name)
        else:
            used.update(node.inputs)
    return first | last if len(last) < len(graph.nodes) else set()


def _run_rule(build: Callable[[Site], object], excerpt: Excerpt) -> Replacement:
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


def _would_need(node: Node, why: Refusal) -> NotCoveredError:
    return NotCoveredError(f"it would need {printable(node.op)} ({why.message.rstrip('.')})")
