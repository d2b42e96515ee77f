"""Applies `--start` and `--end`, which cut a part out of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from onnx import TypeProto

from partita.basics.errors import InputError, quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import nodes_between
from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.passes.part_checks import check_names, check_types, check_units, part_outputs
from partita.modelgraph.onnx_model.shapes.assumptions import assume
from partita.modelgraph.onnx_model.shapes.growth import find_growth
from partita.modelgraph.onnx_model.shapes.symbolic import Symbolic
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo, to_type
from partita.modelgraph.onnx_model.typed_model import Surroundings, TypedModel
from partita.modelgraph.size_formulas import exact_formula


def cut_part(model: TypedModel) -> TypedModel:
    """Make inputs of the start tensors and outputs of the end tensors, and remove the nodes that those don't need.

    A start tensor has the type that inference finds in the nodes before it. An open size keeps the name that it has
    from the model's inputs. Any other is named "tensor[axis]", after the first start tensor that has it.

    Requires: `fix_inputs` and `state_types` have run. Nothing is folded yet, so all variants keep the same inputs.
    Ensures: the settings for the start tensors are applied too, and the part reads each of its inputs.
    """
    main, options = model.graph, model.options.inputs
    if not (options["start"] or options["end"]):
        return model
    start, end = list(dict.fromkeys(options["start"])), _matching_outputs(main, options["end"])
    check_names(model, start, end)
    computed = [name for name in start if name not in main.inputs]
    part = _between(model, computed, part_outputs(main, start, end))
    check_units(model, part.graph, computed)
    before = _without_unread_inputs(_between(model, (), computed))
    check_types(before, computed, "start")
    declared = _declarations({name: before.shapes.infos[name] for name in computed})
    around = Surroundings(tuple(start), tuple(end), before, _assumed_sizes(before, declared))
    # The model's own inputs stay for this, since a setting for one of them may fix a size of another.
    graph = replace(part.graph, inputs=(*computed, *main.inputs), declared=main.declared | declared)
    fixed = fix_inputs(_with_axes_named(replace(part, graph=graph, surroundings=around), declared))
    around = replace(around, model_inputs={name: fixed.input_infos[name] for name in main.inputs})
    part = replace(_without_unread_inputs(fixed), surroundings=around)
    check_types(part, end, "end")
    return part


def _matching_outputs(main: ir.Graph, names: Sequence[str]) -> list[str]:
    """Replace a pattern such as "present.*" by the outputs that it matches, since a decoder has dozens."""
    tensors = set(ir.tensor_names(main))
    matches = ([] if name in tensors else [each for each in main.outputs if fnmatchcase(each, name)] for name in names)
    return list(dict.fromkeys(each for name, found in zip(names, matches, strict=True) for each in found or [name]))


def _without_unread_inputs(model: TypedModel) -> TypedModel:
    read = {*model.graph.outputs, *(name for node in model.graph.nodes for name in node.reads)}
    infos = {name: info for name, info in model.input_infos.items() if name in read}
    return replace(model, graph=replace(model.graph, inputs=tuple(infos)), input_infos=infos)


def _between(model: TypedModel, start: Sequence[str], end: Sequence[str]) -> TypedModel:
    """Return the model with `end` as its outputs, and only the nodes that compute them from `start` and its inputs."""
    main = model.graph
    nodes = nodes_between(main, start, end)
    kept, read = {node.name for node in nodes}, {name for node in nodes for name in node.reads}
    removed = {name: "outside the part" for node in main.nodes if node.name not in kept for name in node.user_names}
    constants = {name: constant for name, constant in main.constants.items() if name in read}
    return replace(model, graph=replace(main, outputs=tuple(end))).with_nodes(nodes, constants, removed)


def _declarations(infos: Mapping[str, TensorInfo]) -> dict[str, TypeProto]:
    """Return the start tensors' types. Sizes that are sure to be equal get one name."""
    names: dict[Symbolic, str] = {}
    for tensor, info in infos.items():
        for axis, size in enumerate(info.shape or ()):
            if isinstance(size, Symbolic):
                is_named = size.is_named and (size.is_plain or exact_formula(str(size)))
                names.setdefault(size, str(size) if is_named else f"{tensor}[{axis}]")
    return {tensor: to_type(info, names.get) for tensor, info in infos.items()}


def _assumed_sizes(before: TypedModel, declared: Mapping[str, TypeProto]) -> dict[str, int]:
    """Return the sizes that the whole model would be priced at, up to and with those of the start tensors."""
    assumed = assume(before, before.shapes, before.options, before.schemas, find_growth(before.shapes).appended)
    sizes = dict(assumed.dimensions)
    for tensor, proto in declared.items():
        found = assumed.priced.infos[tensor].static_shape or ()
        named = zip(proto.tensor_type.shape.dim, found, strict=False)
        sizes |= {dim.dim_param: size for dim, size in named if dim.dim_param}
    return sizes


def _with_axes_named(model: TypedModel, declared: Mapping[str, TypeProto]) -> TypedModel:
    """Let "tensor[axis]" stand for any axis of a start tensor, since other settings decide which have that name."""
    axes = {
        f"{tensor}[{axis}]": dim
        for tensor, proto in declared.items()
        for axis, dim in enumerate(proto.tensor_type.shape.dim)
    }

    def resolved(sizes: Mapping[str, int], field: str) -> dict[str, int]:
        found = {name: size for name, size in sizes.items() if name not in axes}
        for label in filter(axes.__contains__, sizes):
            dim, size = axes[label], sizes[label]
            known = found.setdefault(dim.dim_param, size) if dim.dim_param else dim.dim_value
            if known != size:
                message = f"The size {quoted(label)} is already {known:,}, so it can't be {size:,}. Remove a setting."
                raise InputError("bad-dim", message, field)
        return found

    given = model.options.inputs
    inputs = given | {
        "dim": resolved(given["dim"], "dim"),
        "assume": resolved(given["assume"], "assume"),
        "up_to": resolved(given["up_to"], "up_to"),
    }
    return replace(model, options=replace(model.options, inputs=inputs))
