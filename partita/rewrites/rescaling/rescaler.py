"""Rescales a model's variants for the devices that compute in float16."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from onnx import NodeProto, TensorProto, helper

from partita.devices.cost_tables import CostLayers
from partita.devices.node_prices import price_graph
from partita.devices.spec import DeviceList
from partita.devices.support import Support
from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.planning.inputs.instances import instances_of
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.plan import Rewrite
from partita.planning.variants.variant import Planned, PlannedModel
from partita.rewrites.choice.candidates import Variants
from partita.rewrites.choice.node_rewrites import support_check
from partita.rewrites.choice.user_constraints import UserConstraints
from partita.rewrites.equivalence import check
from partita.rewrites.excerpt import Excerpt
from partita.rewrites.rescaling.exponents import Freedom, NodeExponents, choose_exponents
from partita.rewrites.rescaling.homogeneity import MOVING, homogeneity_of
from partita.rewrites.rescaling.ranges import Range
from partita.rewrites.rescaling.scaled_model import ScaledModel, factor, with_epsilon
from partita.rewrites.rule_types import NotCoveredError

RULE = "rescale"


@dataclass(frozen=True)
class Rescaled:
    """The variants after rescaling, and what was done to them."""

    variants: Variants
    tensors: frozenset[str] = frozenset()
    """The user's tensors that were scaled. If there are none, the variants are the given ones."""
    changed_nodes: Sequence[Sequence[Node]] = field(default_factory=list)
    """By variant: the nodes that got a Mul, a scaled weight or another epsilon."""

    def listed_in(self, planned: Planned) -> Planned:
        """Add the changed nodes to the `rewrites` of a plan for `variants`."""
        if not self.tensors:
            return planned
        return Planned(tuple(map(_with_entries, planned.variants, self.changed_nodes)))


def rescaled(variants: Variants, ranges: Mapping[str, Range], devices: DeviceList, options: PlanOptions) -> Rescaled:
    """Bring the tensors that are too large or too small for float16 into its range, where that is exact.

    Where a node then fails its check, it keeps its true values, and the exponents are chosen again.
    """
    if not any("float16" in (device.computes_in or ()) for device in devices.devices):
        return Rescaled(variants)
    models = [each.model for each in variants]
    graphs, freedom, checker = [each.graph for each in models], _freedom(models, devices, options), _Checker()
    weights = {name: model for model in models for node in model.graph.nodes for name in node.weights}

    @cache
    def measure(weight: str) -> Range:
        value = weights[weight].value_of(weight)
        return Range(0) if value is None else Range.of(value)

    while exponents := choose_exponents(graphs, ranges, measure, freedom):
        scaled = ((model, node) for model in models for node in model.graph.nodes if node.name in exponents)
        failed = {node.name for model, node in scaled if not checker.passes(model, node, exponents[node.name])}
        if not failed:
            return _applied(variants, exponents)
        freedom = replace(freedom, fixed_nodes={*freedom.fixed_nodes, *failed})
    return Rescaled(variants)


def _freedom(models: Sequence[OnnxModel], devices: DeviceList, options: PlanOptions) -> Freedom:
    graph = models[0].graph
    instances = instances_of(devices, price_graph(graph, devices, CostLayers()), options)
    constraints = UserConstraints(graph, devices, instances, options)
    narrow = {index: each for index, each in enumerate(devices.devices) if "float16" in (each.computes_in or ())}
    refusals = [support_check(device, constraints.barred_operators(index)) for index, device in narrow.items()]
    supports = [Support(device) for device in narrow.values()]
    nodes = [node for model in models for node in model.graph.nodes]

    @cache
    def can_multiply(tensor: Tensor) -> bool:
        scalar = Tensor("factor", tensor.dtype, (), (), constant=True)
        mul = Node("", "Mul", (tensor.name,), ("product",), (scalar.name,), opset=models[0].ir.opsets.get(""))
        mul = replace(mul, operands=(tensor, scalar), results=(replace(tensor, name="product"),), data_operands=(0, 1))
        return not any(refusal_of(mul) for refusal_of in refusals)

    fixed = {node.name for node in nodes if constraints.names_a_tensor_of([node])}
    fixed.update(name for model in models for name in model.failures)
    decomposed = {node.name for node in nodes if any(support.refusal(node) for support in supports)}
    return Freedom(fixed, can_multiply, decomposed)


def _epsilon(node: Node, exponents: NodeExponents) -> float | None:
    """A normalization's epsilon for its scaled input, or None if it stays."""
    if (epsilon := homogeneity_of(node).epsilon) is None or not exponents.inputs[0]:
        return None
    return epsilon * 4.0 ** exponents.inputs[0]


class _Checker:
    """Checks that a node, between Muls by its exponents, gives its own results. Equal nodes are checked once."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, bool] = {}

    def passes(self, model: OnnxModel, node: Node, exponents: NodeExponents) -> bool:
        # These never look at a value, and seldom take made-up shapes and indices.
        if node.op in MOVING or node.op in ("Shape", "Size"):
            return True
        excerpt = Excerpt(model, [node], node.outputs, model.value_of)
        key = (excerpt.key, exponents)
        if key not in self._verdicts:
            try:
                check(excerpt, *_between_factors(excerpt, exponents), 0)
                self._verdicts[key] = True
            except NotCoveredError:
                self._verdicts[key] = False
        return self._verdicts[key]


def _between_factors(excerpt: Excerpt, exponents: NodeExponents) -> tuple[list[NodeProto], list[TensorProto]]:
    node = with_epsilon(excerpt.nodes[0], _epsilon(excerpt.originals[0], exponents))
    before, after, factors = list[NodeProto](), list[NodeProto](), dict[str, TensorProto]()

    def factor_for(name: str, exponent: int) -> str:
        weight = factor(exponent, CODES[excerpt.tensors[name].dtype or ""])
        return factors.setdefault(weight.name, weight).name

    for position, (name, exponent) in enumerate(zip(node.input, exponents.inputs, strict=True)):
        if exponent:
            node.input[position] = f"scaled_input_{position}"
            before.append(helper.make_node("Mul", [name, factor_for(name, exponent)], [node.input[position]]))
    for position, (name, exponent) in enumerate(zip(node.output, exponents.results, strict=True)):
        if exponent:
            node.output[position] = f"scaled_result_{position}"
            after.append(helper.make_node("Mul", [node.output[position], factor_for(name, -exponent)], [name]))
    return [*before, node, *after], list(factors.values())


def _applied(variants: Variants, exponents: Mapping[str, NodeExponents]) -> Rescaled:
    results, tensors, changed = [], set[str](), []
    for variant in variants:
        nodes = {node.name: node for node in variant.model.graph.nodes}
        own = {name: each for name, each in exponents.items() if name in nodes}
        epsilons = {name: new for name, each in own.items() if (new := _epsilon(nodes[name], each)) is not None}
        scaled = ScaledModel(variant.model.ir, own, epsilons)
        results.append(replace(variant, model=variant.model.after(scaled.model)))
        tensors |= scaled.tensors
        changed.append([nodes[name] for name in scaled.changed_nodes if name in nodes])
    return Rescaled(results, frozenset(tensors), changed)


def _with_entries(planned: PlannedModel, changed: Sequence[Node]) -> PlannedModel:
    """A node that was also rewritten by a rule keeps its one entry, which then names both."""
    standing_for: dict[str, list[str]] = {}
    for node in planned.problem.nodes:
        for name in node.user_names:
            standing_for.setdefault(name, []).append(node.name)
    names, rewritten = {node.name for node in changed}, {name for each in planned.plan.rewrites for name in each.nodes}
    entries = [
        each if names.isdisjoint(each.nodes) else each.model_copy(update={"rule": f"{RULE}+{each.rule}"})
        for each in planned.plan.rewrites
    ]
    entries += [
        Rewrite(rule=RULE, nodes=[node.name], ops=[node.op], new_nodes=standing_for.get(node.name, []))
        for node in changed
        if node.name not in rewritten
    ]
    return replace(planned, plan=planned.plan.model_copy(update={"rewrites": entries}))
