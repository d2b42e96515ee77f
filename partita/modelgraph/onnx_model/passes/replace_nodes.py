"""Puts new nodes in the place of a model's own. This is how rewrites are applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto, TensorProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.typed_model import TypedModel


@dataclass(frozen=True, slots=True)
class Replacement:
    """What to compute in place of some nodes.

    `nodes` read the model's tensors, and write those outputs of the old nodes that are still read, under their names.
    Every other name that they or `weights` define is local, and is changed if it is taken.
    """

    old: Sequence[str]
    """The names of the planning nodes to replace. Of a quantized unit, only the inner operator is replaced."""
    nodes: Sequence[NodeProto] = ()
    weights: Sequence[TensorProto] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The old outputs that simply become another tensor, as when an Identity is dropped."""


def replace_nodes(model: TypedModel, replacements: Sequence[Replacement]) -> TypedModel:
    """Apply the replacements. Unlike the listed passes, this one runs only when rewrites are tried.

    Requires: no node is in two replacements.
    Ensures: the model's inputs and outputs keep their names, and each new node's `origins` has the nodes that it
    replaced. Unused nodes may be left.
    """
    main = model.graph
    by_name = {node.name: node for node in main.nodes}
    node_names, tensors = ir.Names([*by_name, *model.removed]), ir.Names(ir.tensor_names(main))
    constants, aliases, removed = dict(main.constants), dict[str, str](), dict[str, str]()
    new_nodes: dict[str, list[ir.Node]] = {}
    for replacement in replacements:
        old = [by_name[name] for name in replacement.old]
        origins = tuple(dict.fromkeys(name for node in old for name in node.user_names))
        kept = {"", *(name for node in old for name in node.outputs)}
        defined = [
            *(w.name for w in replacement.weights),
            *(name for proto in replacement.nodes for name in proto.output),
        ]
        renames = {name: tensors.fresh(name) for name in defined if name not in kept}
        constants |= {renames.get(weight.name, weight.name): weight for weight in replacement.weights}
        aliases |= {name: renames.get(source, source) for name, source in replacement.aliases.items()}
        removed |= dict.fromkeys(origins, "rewritten")
        new_nodes |= {node.name: [] for node in old}
        for proto in replacement.nodes:
            node = ir.read_node(
                renamed(proto, renames), node_names.fresh(f"{origins[0]}/{proto.name or proto.op_type}"), origins
            )
            if (constant := ir.constant_of(node)) is None:
                new_nodes[old[-1].name].append(node)
            else:
                constants[node.outputs[0]] = constant
    nodes = [new for node in main.nodes for new in new_nodes.get(node.name, (node,))]
    if aliases:
        nodes = _aliased(nodes, aliases, model, node_names)
    return model.with_nodes(ir.sort_nodes(nodes, {*main.inputs, *constants}, main.outputs), constants, removed)


def _aliased(nodes: list[ir.Node], aliases: Mapping[str, str], model: ir.Model, node_names: ir.Names) -> list[ir.Node]:
    """Make the readers of each alias read its source."""
    sources: dict[str, str] = {}
    for name in aliases:
        chain = [name]
        while chain[-1] in aliases and chain[-1] not in sources:
            chain.append(aliases[chain[-1]])
        sources |= dict.fromkeys(chain[:-1], sources.get(chain[-1], chain[-1]))
    # A model output keeps its name: its source takes that name, or is copied if it has to keep its own.
    outputs = dict.fromkeys(model.graph.outputs)
    free = {name for node in nodes for name in node.outputs} - outputs.keys()
    writers = {name: node for node in model.graph.nodes for name in node.outputs}
    taken, copies = {}, {}
    for name in filter(sources.__contains__, outputs):
        source = sources.pop(name)
        if source in free and source not in taken:
            taken[source] = name
        else:
            copies[name] = source
    # A new tensor takes the name of the one that it replaces, by which the whole model's shapes are looked up.
    for name, source in sources.items():
        if source in free and source not in writers:
            taken.setdefault(source, name)
    renames = {name: taken.get(source, source) for name, source in sources.items()} | taken
    nodes = [
        node
        if renames.keys().isdisjoint((*node.reads, *node.outputs))
        else ir.read_node(renamed(node.proto, renames), node.name, node.origins)
        for node in nodes
    ]
    for name, source in copies.items():
        origins = writers[name].user_names
        copy = helper.make_node("Identity", [taken.get(source, source)], [name])
        nodes.append(ir.read_node(copy, node_names.fresh(f"{origins[0]}/Identity"), origins))
    return nodes
