"""What ONNX's operator schemas say."""

from collections.abc import Mapping
from functools import cache, lru_cache

from onnx import AttributeProto, defs, helper

from partita.modelgraph.graph import Attribute
from partita.modelgraph.onnx_model.program import Step, as_text, qualified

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
# Inputs that hold settings, though their type is that of data.
_SETTINGS = {
    "Clip": (1, 2),
    "Dropout": (1, 2),
    "Pad": (1, 2, 3),
    "Pow": (1,),
    "Resize": (1, 2, 3),
    "Upsample": (1,),
    "OneHot": (0, 1),
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "QLinearConv": (1, 2, 4, 5, 6, 7, 8),
    "QLinearMatMul": (1, 2, 4, 5, 6, 7),
    "ConvInteger": (2, 3),
    "MatMulInteger": (2, 3),
    "Loop": (0, 1),
    "If": (0,),
    "Where": (0,),
    "Compress": (1,),
    "Attention": (3,),
}
# What onnxruntime adds to ONNX's own domain.
_RUNTIME_EXTRAS = frozenset(
    {"SimplifiedLayerNormalization", "MemcpyFromHost", "MemcpyToHost", "Affine", "Crop", "DynamicSlice", "ImageScaler"}
    | {"ParametricSoftplus", "Scale", "ScaledTanh"}
)
_INDEX_TYPES = frozenset({"tensor(int32)", "tensor(int64)"})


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
    return _RUNTIME_EXTRAS | {qualified(schema.domain, schema.name) for schema in defs.get_all_schemas()}


def plain_value(attribute: AttributeProto) -> Attribute | None:
    if attribute.type not in _PLAIN_ATTRIBUTES or attribute.ref_attr_name:
        return None
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(map(as_text, value)) if attribute.type == AttributeProto.STRINGS else tuple(value)
    return as_text(value) if isinstance(value, bytes) else value


@lru_cache(maxsize=4096)
def _defaults(op: str, version: int) -> Mapping[str, Attribute]:
    schema = _schema(op, version)
    values = {name: plain_value(spec.default_value) for name, spec in schema.attributes.items()} if schema else {}
    return {name: value for name, value in sorted(values.items()) if value is not None}


def default_attributes(op: str, opsets: Mapping[str, int]) -> Mapping[str, Attribute]:
    return _defaults(op, opsets.get(op.rpartition(":")[0], 0))


def attributes_of(step: Step, opsets: Mapping[str, int]) -> Mapping[str, Attribute]:
    defaults = default_attributes(step.op, opsets)
    if not step.proto.attribute:
        return defaults
    written = ((as_text(attribute.name), plain_value(attribute)) for attribute in step.proto.attribute)
    return {**defaults, **{name: value for name, value in written if value is not None}}


def data_positions(step: Step, opsets: Mapping[str, int]) -> tuple[int, ...] | None:
    """The inputs that hold data, and not indices, shapes, conditions or settings. None without a schema."""
    positions = _data_positions(step.op, opsets.get(step.op.rpartition(":")[0], 0), len(step.inputs))
    return positions if positions is None or all(step.inputs) else tuple(p for p in positions if step.inputs[p])


@lru_cache(maxsize=4096)
def _data_positions(op: str, version: int, count: int) -> tuple[int, ...] | None:
    schema = _schema(op, version)
    if schema is None:
        return None
    formals = schema.inputs
    return tuple(
        position
        for position in range(count if formals else 0)
        if position not in _SETTINGS.get(op, ())
        and not set(formals[min(position, len(formals) - 1)].types) <= _INDEX_TYPES
    )
