"""A finished rewrite of an excerpt, and how it goes back into a model."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from partita.modelgraph.onnx_model.protos import renamed
from partita.rewrites.excerpt import Array, Excerpt
from partita.rewrites.rule_types import NotCoveredError


@dataclass(frozen=True, slots=True)
class Expansion:
    """The nodes and weights that replace an excerpt, in the excerpt's neutral names."""

    rules: tuple[str, ...]
    """The name of the rule that was applied to the excerpt, then those applied to the nodes that it made."""
    nodes: tuple[NodeProto, ...]
    weights: tuple[TensorProto, ...]
    accessed_bytes: int
    max_error: float | None = None
    has_refused_ends: bool = False
    """Whether the device refuses a Reshape or a Cast at either end, which must cancel or run on another device."""

    def placed(self, excerpt: Excerpt) -> Replacement:
        """Return the replacement for the excerpt's nodes, in the names of the excerpt's model."""
        prefix = excerpt.originals[-1].name
        parsed = [ir.read_node(node, "") for node in self.nodes]
        local = [name for node in parsed for name in node.outputs]
        local += [name for node in parsed for body in node.bodies.values() for name in ir.tensor_names(body)]
        taken = set(excerpt.real_names.values())
        names = {name: _unused_name(f"{prefix}/{name}", taken) for name in local if name}
        names |= {name: excerpt.real_names[name] for name in (*excerpt.inputs, *excerpt.outputs)}
        nodes = [renamed(node, names) for node in self.nodes]
        return Replacement(
            old=[node.name for node in excerpt.originals],
            nodes=[node for node in nodes if not _is_copy(node)],
            weights=self.weights,
            aliases={node.output[0]: node.input[0] for node in nodes if _is_copy(node)},
        )


def _unused_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _is_copy(node: NodeProto) -> bool:
    return node.op_type == "Identity" and not node.domain


def flattened(excerpt: Excerpt, model: OnnxModel) -> tuple[tuple[NodeProto, ...], tuple[TensorProto, ...]]:
    """Return the nodes and the new weights of `model`, which is the rewritten excerpt."""
    graph = model.graph
    weights, names = {}, {}
    every = (*graph.weight_nodes, *graph.nodes)
    given = {*excerpt.inputs, *(name for node in graph.weight_nodes for name in node.outputs)}
    for name in dict.fromkeys([*(name for node in every for name in node.weights), *graph.outputs]):
        if graph.tensors[name].constant and name not in given:
            if (value := model.value_of(name)) is None:
                raise NotCoveredError("its body has a sparse weight")
            weight = named_for_content(value)
            names[name], weights[weight.name] = weight.name, weight
    members = dict.fromkeys(each.name for node in every for each in node.members or (node,))
    nodes = [renamed(model.node_proto(name), names) for name in members]
    nodes += [helper.make_node("Identity", [names[name]], [name]) for name in graph.outputs if name in names]
    for node in nodes:
        node.ClearField("name")
    return tuple(nodes), tuple(weights.values())


def named_for_content(value: Array) -> TensorProto:
    """Make a weight that is named by its hash, so that rewrites share equal weights."""
    weight = numpy_helper.from_array(value)
    weight.name = f"constant_{hashlib.sha256(weight.SerializeToString()).hexdigest()[:20]}"
    return weight


def sharing_weights(replacements: Iterable[Replacement]) -> Iterator[Replacement]:
    """Yield the replacements, with each weight defined only by the first one that has it."""
    seen: set[str] = set()
    for replacement in replacements:
        yield replace(replacement, weights=[weight for weight in replacement.weights if weight.name not in seen])
        seen.update(weight.name for weight in replacement.weights)
