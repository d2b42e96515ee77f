"""Looks up ONNX's operator schemas, and reads a node's attributes by them."""

from collections.abc import Mapping
from functools import cache, lru_cache

from onnx import AttributeProto, defs, helper

from partita.modelgraph.graph import Attribute
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import byte_size

QUANTIZE = ("QuantizeLinear", "com.microsoft:QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", "com.microsoft:DequantizeLinear")

_PLAIN_ATTRIBUTES = (
    AttributeProto.INT,
    AttributeProto.FLOAT,
    AttributeProto.STRING,
    AttributeProto.INTS,
    AttributeProto.FLOATS,
    AttributeProto.STRINGS,
)
# What onnxruntime adds to ONNX's own domain.
_RUNTIME_EXTRAS = frozenset(
    {"SimplifiedLayerNormalization", "MemcpyFromHost", "MemcpyToHost", "Affine", "Crop", "DynamicSlice", "ImageScaler"}
    | {"ParametricSoftplus", "Scale", "ScaledTanh"}
)
_LARGEST_SETTING = 256
"""An attribute of more bytes than this counts as a weight."""


@lru_cache(maxsize=4096)
def _schema(op: str, version: int) -> defs.OpSchema | None:
    domain, _, op_type = op.rpartition(":")
    try:
        return defs.get_schema(op_type, version, domain)
    except (defs.SchemaError, TypeError):
        return None


def schema_of(op: str, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    return _schema(op, opsets.get(op.rpartition(":")[0], 0))


@cache
def standard_operators() -> frozenset[str]:
    return _RUNTIME_EXTRAS | {ir.qualified(schema.domain, schema.name) for schema in defs.get_all_schemas()}


def plain_value(attribute: AttributeProto) -> Attribute | None:
    """Return an attribute's value if it is a number, a string or a list of them."""
    if attribute.type not in _PLAIN_ATTRIBUTES or attribute.ref_attr_name:
        return None
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(map(ir.as_text, value)) if attribute.type == AttributeProto.STRINGS else tuple(value)
    return ir.as_text(value) if isinstance(value, bytes) else value


@lru_cache(maxsize=4096)
def _defaults(op: str, version: int) -> Mapping[str, Attribute]:
    schema = _schema(op, version)
    values = {name: plain_value(spec.default_value) for name, spec in schema.attributes.items()} if schema else {}
    return {name: value for name, value in sorted(values.items()) if value is not None}


def default_attributes(op: str, opsets: Mapping[str, int]) -> Mapping[str, Attribute]:
    return _defaults(op, opsets.get(op.rpartition(":")[0], 0))


def attributes_of(node: ir.Node, opsets: Mapping[str, int]) -> Mapping[str, Attribute]:
    """Return the node's plain attributes, with the schema's defaults filled in."""
    defaults = default_attributes(node.op, opsets)
    if not node.proto.attribute:
        return defaults
    written = ((ir.as_text(attribute.name), plain_value(attribute)) for attribute in node.proto.attribute)
    return {**defaults, **{name: value for name, value in written if value is not None}}


def attribute_weight_bytes(node: ir.Node) -> int:
    """Return the size of the weights in a node's attributes, as ai.onnx.ml and compiled nodes have."""
    total = 0
    for attribute in node.proto.attribute:
        size = 4 * len(attribute.floats) + 8 * len(attribute.ints) + sum(map(len, attribute.strings))
        size += sum(byte_size(t.data_type, t.dims) for t in (attribute.t, *attribute.tensors) if t.data_type)
        if (size and node.op.startswith("ai.onnx.ml:")) or (size := size + len(attribute.s)) > _LARGEST_SETTING:
            total += size
    return total
