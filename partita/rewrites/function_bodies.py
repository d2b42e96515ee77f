"""Finds the body of a model-local function, or of ONNX's schema for an operator, and binds it to one call."""

from collections.abc import Iterator

from onnx import FunctionProto, NodeProto, TensorProto, defs, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.modelgraph.onnx_model.protos import nested_nodes, renamed
from partita.modelgraph.onnx_model.shapes.scope import FunctionBodies
from partita.rewrites.excerpt import Excerpt
from partita.rewrites.rule_types import NotCoveredError

# The opset in which each of these got a body. Their meaning didn't change, so that body serves older opsets too.
_FIRST_BODY = {"LeakyRelu": 16, "PRelu": 16, "Relu": 14}


def body_of(excerpt: Excerpt) -> tuple[list[NodeProto], list[TensorProto], list[str]]:
    """Return the body's nodes, which read the excerpt's inputs; their weights; and the names of their results."""
    source, call = excerpt.source, ir.read_node(excerpt.nodes[0], "")
    local = source.ir.functions.get((call.op, call.proto.overload))
    function = local or _schema_function(excerpt)
    if missing := {ir.domain_of(node.domain) for node in nested_nodes(function.node)} - source.ir.opsets.keys():
        raise NotCoveredError(f"only its body imports the domain {min(missing) or 'ai.onnx'}")
    body, _ = FunctionBodies().bind(function, call, source.ir.opsets)
    names = {name: f"body_{name}" for name in ir.tensor_names(body) if name}
    names |= dict(zip(body.inputs, call.inputs, strict=False))
    weights = {names[name]: _dense(constant) for name, constant in body.constants.items()}
    nodes = [renamed(node.proto, names) for node in body.nodes]
    if not local:
        nodes = list(_without_cast_like(excerpt, nodes, weights))
    for name, weight in weights.items():
        weight.name = name
    return nodes, list(weights.values()), [names.get(name, name) for name in body.outputs]


def _dense(constant: object) -> TensorProto:
    if not isinstance(constant, TensorProto):
        raise NotCoveredError("its body has a sparse weight")
    return TensorProto.FromString(constant.SerializeToString())


def _schema_function(excerpt: Excerpt) -> FunctionProto:
    node, op = excerpt.nodes[0], excerpt.originals[0].op
    opset = excerpt.source.ir.opsets.get("", 0)
    schema = schema_of(op, {"": max(opset, _FIRST_BODY.get(op, 0))})
    plain = list(schema.function_opset_versions) if schema else []  # type: ignore[attr-defined]
    versions = plain or (schema and list(schema.context_dependent_function_opset_versions))  # type: ignore[attr-defined]
    if not schema or not versions:
        raise NotCoveredError(f"ONNX has no body for it at opset {opset}")
    version = max((each for each in versions if each <= opset), default=min(versions))
    function = FunctionProto.FromString(_body_bytes(excerpt, schema, version, bool(plain)))
    if not function.node:
        raise NotCoveredError("ONNX has no body for this form")
    given = {attribute.name for attribute in node.attribute}
    defaults = (spec.default_value for name, spec in schema.attributes.items() if name not in given)
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _body_bytes(excerpt: Excerpt, schema: defs.OpSchema, version: int, is_plain: bool) -> bytes:
    if is_plain:
        return bytes(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]
    node, source = excerpt.nodes[0], excerpt.source
    types = [source.type_of(excerpt.real_names[name]).SerializeToString() if name else b"" for name in node.input]
    build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
    return bytes(build(version, node.SerializeToString(), types))


def _without_cast_like(
    excerpt: Excerpt, nodes: list[NodeProto], weights: dict[str, TensorProto]
) -> Iterator[NodeProto]:
    """Cast the body's constants here. Bodies do that by CastLike, which devices and opsets before 15 lack."""
    source = excerpt.source
    dtypes = {name: source.type_of(excerpt.real_names[name]).tensor_type.elem_type for name in excerpt.inputs}
    for node in nodes:
        if node.op_type == "CastLike" and node.input[0] in weights and dtypes.get(node.input[1]):
            dtype = helper.tensor_dtype_to_np_dtype(dtypes[node.input[1]])
            weights[node.output[0]] = numpy_helper.from_array(
                numpy_helper.to_array(weights[node.input[0]]).astype(dtype)
            )
        else:
            yield node
