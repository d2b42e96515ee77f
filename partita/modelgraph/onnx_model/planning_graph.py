"""Builds the planning graph of an ONNX model whose passes have run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from partita.basics.errors import listed
from partita.basics.quantities import counted
from partita.modelgraph.graph import Graph, Node, Part
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.diagnoses import reading_warnings
from partita.modelgraph.onnx_model.node_signatures import signature_of
from partita.modelgraph.onnx_model.opsets.converter import OpsetConverter
from partita.modelgraph.onnx_model.planning_nodes import NodeBuilder
from partita.modelgraph.onnx_model.quantized_units import Unit, planned_nodes, unit_node
from partita.modelgraph.onnx_model.shapes.assumptions import assume
from partita.modelgraph.onnx_model.shapes.growth import find_growth
from partita.modelgraph.onnx_model.tensor_scales import annotate_scales
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.onnx_model.weights.weight_values import WeightValues

_NOTABLE_SHARE = 0.01
"""The share of a part's arithmetic that is worth a warning. A lower one would warn of a mask that is made again."""


def planning_graph(
    model: TypedModel, units: Mapping[str, Unit], values: WeightValues, converters: Mapping[str, OpsetConverter]
) -> Graph:
    """Describe the model without its weights. `converters` has one for each target, by the target's key."""
    main, options = model.graph, model.options
    growth = find_growth(model.shapes)
    guesses = model.surroundings.assumed_sizes if model.surroundings else {}
    assumed = assume(model, model.shapes, options, model.schemas, growth.appended, guesses)
    builder = NodeBuilder(model.shapes, assumed.priced, largest=assumed.largest)
    annotate_scales(model, model.shapes.infos, values.find, builder)
    nodes, weight_nodes = list[Node](), list[Node]()
    for node in planned_nodes(main, units):
        planned = _planning_node(model, node, units.get(node.name), builder, converters)
        (weight_nodes if node in model.shapes.weight_nodes else nodes).append(planned)
    stated = {**options.inputs["assume"], **options.inputs["up_to"]}
    inputs_and_outputs = {name: builder.tensor(name) for name in (*main.inputs, *main.outputs)}
    return Graph(
        nodes=tuple(nodes),
        tensors=builder.tensors | inputs_and_outputs,
        inputs=main.inputs,
        outputs=main.outputs,
        input_tree=list(main.inputs),
        output_tree=list(main.outputs),
        runnable=True,
        frozen_inputs=model.frozen_inputs,
        fixed_values={name: value for name, value in options.inputs["value"].items() if name in main.inputs},
        assumed_dimensions=assumed.dimensions,
        stated_dimensions=tuple(name for name in stated if name in assumed.dimensions),
        size_limits=assumed.limits,
        removed_nodes=_removed_nodes(model, nodes, weight_nodes),
        metadata={ir.as_text(entry.key): ir.as_text(entry.value) for entry in model.proto.metadata_props},
        warnings=(*reading_warnings(nodes, model.failures), *_bypass_warnings(model, nodes)),
        weight_nodes=tuple(weight_nodes),
        part=_part(model),
        growth=growth,
        cache=model.cache,
    )


def _part(model: TypedModel) -> Part | None:
    if (around := model.surroundings) is None:
        return None
    scope = replace(model.shapes, infos=dict(around.model_inputs))
    inputs = tuple(map(NodeBuilder(scope, scope).tensor, around.model_inputs))
    needed = {*model.graph.inputs, *around.before.graph.inputs}
    unneeded = tuple(name for name in around.model_inputs if name not in needed)
    values = {name: value for name, value in around.before.options.inputs["value"].items() if name in needed}
    return Part(around.start, around.end, inputs, unneeded, values)


def _bypass_warnings(model: TypedModel, nodes: list[Node]) -> Iterator[str]:
    """Warn where the part repeats much of the work before its start, since another tensor leads around that."""
    earlier = {node.name for node in model.surroundings.before.graph.nodes} if model.surroundings else set()
    repeated = [node for node in nodes if not earlier.isdisjoint(node.user_names)] if earlier else []
    if sum(node.flops for node in repeated) > _NOTABLE_SHARE * sum(node.flops for node in nodes):
        read = {name for node in nodes if earlier.isdisjoint(node.user_names) for name in node.inputs}
        bypassing = [name for node in repeated for name in node.outputs if name in read]
        yield (
            f"The part still has {counted(len(repeated), 'node')} from before its start, since it also reads "
            f"{listed(bypassing, 3)}. To leave them out, add --start for each such tensor."
        )


def _planning_node(
    model: TypedModel, node: ir.Node, unit: Unit | None, builder: NodeBuilder, converters: Mapping[str, OpsetConverter]
) -> Node:
    planned = unit_node(unit, builder) if unit else builder.node(node)
    if model.options.with_signatures:
        planned = replace(planned, signature=signature_of(planned, node.proto, model, model.shapes.infos))
    if not converters:
        return planned
    members = unit.nodes if unit else (node,)
    obstacles = {key: obstacle for key, converter in converters.items() if (obstacle := converter.obstacle(members))}
    return replace(planned, obstacles=obstacles) if obstacles else planned


def _removed_nodes(model: ir.Model, nodes: list[Node], weight_nodes: list[Node]) -> dict[str, str]:
    """Return the user's nodes that no placed node stands for, each with the reason."""
    present = {name for node in model.graph.nodes for name in node.origins}
    removed = {name: why for name, why in model.removed.items() if name not in present}
    placed = {name for node in nodes for name in node.user_names} if weight_nodes else set()
    unplaced = (name for node in weight_nodes for name in node.user_names if name not in placed)
    return removed | dict.fromkeys(unplaced, "computed from weights")
