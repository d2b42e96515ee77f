"""Takes one node through each version of its operator that lies between two opsets."""

from functools import lru_cache
from itertools import pairwise

from onnx import ModelProto, NodeProto, defs, helper, numpy_helper, version_converter

from partita.modelgraph.onnx_model.diagnoses import brief
from partita.modelgraph.onnx_model.dtypes import NAMES, SCHEMA_NAMES
from partita.modelgraph.onnx_model.formal_parameters import runtime_schema_of
from partita.modelgraph.onnx_model.op_schemas import plain_value, schema_of
from partita.modelgraph.onnx_model.opsets.adapters import ADAPTERS_COMPLETE_UP_TO, DOWN, OLDEST_OPSET, UP
from partita.modelgraph.onnx_model.opsets.draft_node import DraftNode, ObstacleError, require
from partita.modelgraph.onnx_model.shapes.schema_inference import ONNX_ERRORS, infer_types
from partita.modelgraph.onnx_model.shapes.tensor_info import rank_only, to_type

_TAKEN_OVER = ("LayerNormalization", "ThresholdedRelu")
"""The operators that onnxruntime had in ONNX's domain before ONNX adopted them unchanged."""


@lru_cache(maxsize=4096)
def versions_between(op: str, source: int, target: int) -> tuple[defs.OpSchema, ...]:
    """Return the operator's schemas from one opset to the other: at most one, if it is the same in both."""
    schemas: dict[int, defs.OpSchema] = {}
    require(max(source, target) <= defs.onnx_opset_version(), "the installed onnx package doesn't know that opset")
    if schema_of(op, {"": source}) is None and (own := runtime_schema_of(op, source)):
        # onnxruntime keeps some operators of its own in ONNX's domain. ONNX later took over a few, unchanged.
        standard = schema_of(op, {"": target})
        is_same = runtime_schema_of(op, target) is own or (standard and op in _TAKEN_OVER)
        require(is_same, "onnxruntime has no such operator there")
        return ()
    for opset in range(source, target + 1) if source <= target else range(source, target - 1, -1):
        schema = schema_of(op, {"": opset})
        if schema is None or schema.deprecated:
            is_too_new = schema is None and schemas and target < source
            raise ObstacleError(f"it needs opset {opset + 1}" if is_too_new else "ONNX has no such operator there")
        schemas.setdefault(schema.since_version, schema)
    return tuple(schemas.values())


def convert(draft: DraftNode, source: int, target: int, has_bodies: bool) -> None:
    """Convert the draft from one opset to the other, one version of its operator at a time.

    Each step takes our adapter if there is one, nothing if the version only extends the operator, and else ONNX's
    converter. Raises ObstacleError.
    """
    schemas = versions_between(draft.node.op_type, source, target)
    for current, following in pairwise(schemas):
        is_down = following.since_version < current.since_version
        version = max(current.since_version, following.since_version)
        require(version > OLDEST_OPSET or not is_down, f"onnxruntime runs no form older than opset {OLDEST_OPSET}")
        dropped = [name for name in current.attributes if name not in following.attributes] if is_down else []
        for name in dropped:
            default = plain_value(current.attributes[name].default_value)
            if _can_drop(draft, name, default):
                draft.pop(name)
        if adapter := (DOWN if is_down else UP).get((draft.node.op_type, version)):
            adapter(draft)
        for name in dropped:
            require(draft.get(name) is None, f"it has no attribute {name}")
        if not adapter and not has_bodies and not _only_extends(draft.node.op_type, version):
            _convert_by_onnx(draft, version - (not is_down), version - is_down)
    _check(draft, schemas[-1], target, has_bodies)


def _can_drop(draft: DraftNode, name: str, default: object) -> bool:
    """Whether the older version, which lacks this attribute, behaves as the node's value of it asks."""
    value = draft.get(name)
    if name == "dilations":
        return set(value or ()) <= {1}
    if name == "saturate":
        return not NAMES.get(draft.infos[draft.node.output[0]].dtype, "").startswith("float8")
    # Here the older version behaves like some other value than the newer one's default.
    return value == default and name not in ("coordinate_transformation_mode", "nearest_mode")


@lru_cache(maxsize=4096)
def _only_extends(op: str, version: int) -> bool:
    """Whether the version just allows more types or attributes. ONNX's converter takes 20 ms to find the same."""
    older, newer = versions_between(op, version - 1, version)

    def formals(schema: defs.OpSchema) -> object:
        return [(formal.name, formal.option) for formal in (*schema.inputs, *schema.outputs)]

    def defaults(schema: defs.OpSchema) -> dict[str, object]:
        return {name: plain_value(spec.default_value) for name, spec in schema.attributes.items()}

    def texts(schema: defs.OpSchema) -> object:
        return schema.doc, {name: spec.description for name, spec in schema.attributes.items()}

    is_covered = OLDEST_OPSET < version <= ADAPTERS_COMPLETE_UP_TO
    keeps_meaning = is_covered or (bool(older.doc) and texts(older) == texts(newer))
    return keeps_meaning and formals(older) == formals(newer) and defaults(older).items() <= defaults(newer).items()


def _convert_by_onnx(draft: DraftNode, source: int, target: int) -> None:
    """Convert the draft by ONNX's converter. Its tensors get stand-in names, so equal nodes share the work."""
    node = draft.node
    stand_ins = {name: f"t{position}" for position, name in enumerate(draft.infos)}
    lone = NodeProto(op_type=node.op_type, attribute=node.attribute)
    lone.input.extend(stand_ins.get(name, "") for name in node.input)
    lone.output.extend(stand_ins.get(name, "") for name in node.output)
    graph = helper.make_graph([lone], "node", [], [])
    for names, values in ((node.input, graph.input), (node.output, graph.output)):
        for name in dict.fromkeys(filter(None, names)):
            values.add(name=stand_ins[name], type=to_type(rank_only(draft.infos[name])))
    model = ModelProto(ir_version=10, graph=graph, opset_import=[helper.make_opsetid("", source)])
    converted = _converted(model.SerializeToString(), target).graph
    nodes = [made for made in converted.node if made.op_type != "Constant"]
    require([made.op_type for made in nodes] == [node.op_type], "it would take other operators")
    constants = {tensor.name: tensor for tensor in converted.initializer}
    constants |= {made.output[0]: made.attribute[0].t for made in converted.node if made.op_type == "Constant"}
    back = {stand_in: name for name, stand_in in stand_ins.items()}
    back |= {name: draft.constant(numpy_helper.to_array(tensor)) for name, tensor in constants.items()}
    node.input[:] = [back.get(name, "") for name in nodes[0].input]
    del node.attribute[:]
    node.attribute.extend(nodes[0].attribute)
    draft.trim()


@lru_cache(maxsize=4096)
def _converted(model: bytes, target: int) -> ModelProto:
    try:
        return version_converter.convert_version(ModelProto.FromString(model), target)
    except (version_converter.ConvertError, *ONNX_ERRORS) as error:
        lacks_adapter = "No Adapter" in str(error)
        raise ObstacleError("ONNX can't convert it" if lacks_adapter else brief(str(error))) from None


def _check(draft: DraftNode, schema: defs.OpSchema, opset: int, has_bodies: bool) -> None:
    """Require that the converted node fits the target's schema, and keeps its results' types and shapes."""
    node = draft.node
    for names, formals in ((node.input, schema.inputs), (node.output, schema.outputs)):
        for position, name in enumerate(names if formals else ()):
            info, allowed = draft.infos.get(name), formals[min(position, len(formals) - 1)].types
            if info and info.container:
                kind = "seq(" if to_type(info).HasField("sequence_type") else "optional("
                require(any(text.startswith(kind) for text in allowed), "it takes only tensors")
            elif info and info.dtype:
                require(SCHEMA_NAMES.get(info.dtype) in allowed, f"it doesn't take {NAMES.get(info.dtype)}")
    if has_bodies:
        return
    inputs = {name: draft.infos[name] for name in node.input if name}
    require(all(info.is_typed for info in inputs.values()), "the type of an input is unknown")
    values = {name: info.numbers for name, info in inputs.items() if info.numbers is not None}
    try:
        found = infer_types(node, schema, {name: to_type(info) for name, info in inputs.items()}, values, {"": opset})
    except ONNX_ERRORS as error:
        raise ObstacleError(brief(str(error))) from None
    for name, proto in found.items():
        info, tensor = draft.infos.get(name), proto.tensor_type
        if info and info.dtype and tensor.elem_type:
            sizes = zip(tensor.shape.dim, info.shape or (), strict=False)
            same = all(
                not dim.HasField("dim_value") or not isinstance(s, int) or dim.dim_value == s for dim, s in sizes
            )
            require(same and tensor.elem_type == info.dtype, "its result would have another type or shape")
