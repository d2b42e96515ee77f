"""What is known of one tensor, and its conversion to and from ONNX's TypeProto."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from numpy.typing import NDArray
from onnx import NodeProto, SparseTensorProto, TensorProto, TensorShapeProto, TypeProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import INTEGERS
from partita.modelgraph.onnx_model.files.weight_store import WeightStore
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic

Shape: TypeAlias = tuple[Size, ...]
Array: TypeAlias = NDArray[Any]

MAX_VALUE_SIZE = 4096
"""Inference follows the values of tensors with up to this many elements.

A higher limit would fold larger masks and index tables, at the cost of time and of larger constants in the pieces.
"""
_MAX_FLOAT_WEIGHT_SIZE = 64
"""The limit for weights other than int32 and int64. It admits a Resize's scales, but few kernels."""
# Not float16: onnxruntime keeps float32 between such nodes, so one that runs alone would round once more.
VALUE_TYPES = INTEGERS | {TensorProto.BOOL, TensorProto.FLOAT, TensorProto.DOUBLE}


class TensorInfo(NamedTuple):
    """The type, shape and value of a tensor, as far as they are known."""

    dtype: int = 0
    """ONNX's code of the element type, or 0 if unknown. For a container, that of the tensors in it."""
    shape: Shape | None = None
    value: Array | None = None
    """The value, if it is followed. It is an array of `Size` objects where not every element is a number."""
    container: bytes | None = None
    """The serialized TypeProto of a sequence, optional, map or sparse tensor."""
    constant: bool = False

    @property
    def numbers(self) -> Array | None:
        """The value, if every element of it is a number."""
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size in it is a number."""
        for size in self.shape or ():
            if type(size) is not int:
                return None
        return cast("tuple[int, ...] | None", self.shape)

    @property
    def is_typed(self) -> bool:
        return bool(self.dtype or self.container)


UNKNOWN = TensorInfo()
Operands: TypeAlias = Sequence[TensorInfo | None]
"""A node's inputs by position, with None where an optional one is left out."""


def constant_info(constant: ir.Constant, store: WeightStore) -> TensorInfo:
    if isinstance(constant, NodeProto):
        constant = constant.attribute[0].sparse_tensor
    if isinstance(constant, SparseTensorProto):
        return TensorInfo(constant.values.data_type, tuple(constant.dims), constant=True)
    dtype, shape = constant.data_type, tuple(constant.dims)
    limit = _MAX_FLOAT_WEIGHT_SIZE if dtype not in (TensorProto.INT64, TensorProto.INT32) else MAX_VALUE_SIZE
    is_followed = dtype in VALUE_TYPES and math.prod(shape) <= limit and len(shape) <= 32
    return TensorInfo(dtype, shape, store.array(constant) if is_followed else None, constant=True)


def from_type(proto: TypeProto, named: Callable[[str], Size] = lambda name: None) -> TensorInfo:
    """Read a TypeProto. `named` gives the size that a dimension's name stands for."""
    kind = proto.WhichOneof("value")
    if kind is None:
        return UNKNOWN
    if kind == "tensor_type":
        tensor = proto.tensor_type
        shape = tuple(_size(dim, named) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
        return TensorInfo(tensor.elem_type, shape)
    copy = TypeProto()
    copy.CopyFrom(proto)
    inner = _innermost(copy)
    for dim in inner.shape.dim:
        if _size(dim, lambda name: None) is None:
            dim.Clear()
    return TensorInfo(inner.elem_type, container=copy.SerializeToString())


def rank_only(info: TensorInfo) -> TensorInfo:
    """Return the tensor's type and rank, with every size unknown."""
    shape, container = info.shape and (None,) * len(info.shape), info.container and without_inner_shape(info.container)
    return TensorInfo(info.dtype, shape, container=container)


def without_inner_shape(container: bytes) -> bytes:
    proto = TypeProto.FromString(container)
    inner = _innermost(proto)
    if inner.HasField("shape"):
        inner.ClearField("shape")
    return proto.SerializeToString()


def _innermost(proto: TypeProto) -> Any:
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        proto = proto.map_type.value_type if kind == "map_type" else getattr(proto, kind).elem_type
    return proto.sparse_tensor_type if kind == "sparse_tensor_type" else proto.tensor_type


def _size(dim: TensorShapeProto.Dimension, named: Callable[[str], Size]) -> Size:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return named(dim.dim_param) if dim.dim_param and isinstance(dim.dim_param, str) else None


def input_name(size: Symbolic) -> str | None:
    """Return the size's name, if it is just one dimension of the model's inputs."""
    (is_named, name), _ = size.single_symbol or ((False, ""), 0)
    return name if is_named else None


def to_type(info: TensorInfo, name_of: Callable[[Symbolic], str | None] = input_name) -> TypeProto:
    """Write a TypeProto. `name_of` gives the name to declare for an open size."""
    if info.container:
        return TypeProto.FromString(info.container)
    proto = TypeProto()
    if info.dtype:
        proto.tensor_type.elem_type = info.dtype
        if info.shape is not None:
            proto.tensor_type.shape.SetInParent()
            dims = proto.tensor_type.shape.dim
            for size in info.shape:
                if isinstance(size, int):
                    dims.add(dim_value=size)
                else:
                    dims.add(dim_param=size and name_of(size))
    return proto


def common(left: TensorInfo, right: TensorInfo) -> TensorInfo:
    """Return what holds for a tensor that may be either of the two."""
    if not left.is_typed or not right.is_typed:
        known = left if left.is_typed else right
        return TensorInfo(known.dtype, container=known.container and without_inner_shape(known.container))
    if left.container or right.container:
        # Of a sequence and an optional one, ONNX takes the optional, which is the longer to write.
        widest = max((without_inner_shape(info.container) for info in (left, right) if info.container), key=len)
        return TensorInfo(left.dtype, container=left.container if left.container == right.container else widest)
    if left.shape is None or right.shape is None or len(left.shape) != len(right.shape):
        return TensorInfo(left.dtype)
    return TensorInfo(left.dtype, tuple(a if a == b else None for a, b in zip(left.shape, right.shape, strict=True)))
