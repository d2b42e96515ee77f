"""Narrows tensors to a device's types, and leaves them in their own type, so that any kernel can read them.

Floats are rounded to the nearest, keep their subnormals, and saturate, so 0 times a mask of -3.4e38 is 0. Integers
wrap. Qualcomm's NPU does the same, except that some of its operators saturate only at twice float16's largest value.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.devices.number_types import COARSE_TABLES
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.node_runner import IR_VERSION, Runner, loaded
from partita.runtime.values import BLOCK, blocks_of, is_float

_FLOAT32_BITS, _BFLOAT16_BITS = 24, 8
_LARGEST = {"float16": float(np.finfo(np.float16).max), "bfloat16": 2.0**111}
"""bfloat16's is the largest power of 2 that `with_bits` can take."""
_WRAPPED: dict[int, int] = {TensorProto.INT64: TensorProto.INT32, TensorProto.UINT64: TensorProto.UINT32}
_OPSET = 17


class Precision(NamedTuple):
    """What a device does to numbers."""

    floats: str | None
    wraps_integers: bool
    headroom: float = 1.0
    """Floats saturate at their type's largest value divided by this."""
    has_tables: bool = False

    @staticmethod
    def of(computes_in: Iterable[str], headroom: float = 1.0) -> "Precision":
        types = set(computes_in)
        floats = next((name for name in _LARGEST if name in types), None)
        return Precision(floats, "int32" in types, headroom, COARSE_TABLES in types)

    @property
    def limit(self) -> float:
        """Where floats saturate. Only a precision that narrows them has one."""
        return _LARGEST[self.floats or ""] / self.headroom

    def of_exponential(self) -> "Precision":
        """The precision of an Exp, whose operand gets the headroom: twice the operand is the square of the result."""
        largest = _LARGEST.get(self.floats or "", 1.0)
        return self._replace(headroom=largest ** (1 - 1 / self.headroom))

    def narrows(self, dtype: int) -> bool:
        return bool(self.floats) if dtype in FLOATS else self.wraps_integers and dtype in _WRAPPED


class NodeWriter:
    """Collects new nodes, in a form that the opset has."""

    def __init__(self, opset: int, names: ir.Names, precision: Precision) -> None:
        self.precision = precision
        self._opset = opset
        self._names = names
        self.nodes: list[NodeProto] = []

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self._names.fresh(f"narrowed/{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def like(self, node: ir.Node, op_type: str, inputs: Sequence[str]) -> str:
        """Add a node with the attributes of another."""
        output = self.op(op_type, *inputs)
        self.nodes[-1].attribute.extend(node.proto.attribute)
        return output

    def number(self, value: float) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def cast(self, tensor: str, source: int, target: int) -> str:
        return tensor if source == target else self.op("Cast", tensor, to=target)

    def narrowed(self, tensor: str, dtype: int = TensorProto.FLOAT) -> str:
        """Add the nodes that narrow a tensor, and return the last one's result."""
        if dtype in _WRAPPED:
            return self.op("Cast", self.op("Cast", tensor, to=_WRAPPED[dtype]), to=dtype)
        limit = self.precision.limit
        tensor = self.cast(tensor, dtype, TensorProto.FLOAT)
        if self._opset < 11:
            tensor = self.op("Clip", tensor, min=-limit, max=limit)
        else:
            tensor = self.op("Clip", tensor, self.number(-limit), self.number(limit))
        if self.precision.floats == "float16":
            return self.cast(self.op("Cast", tensor, to=TensorProto.FLOAT16), TensorProto.FLOAT16, dtype)
        # Old opsets can't cast to bfloat16.
        return self.cast(self.with_bits(tensor, _BFLOAT16_BITS), TensorProto.FLOAT, dtype)

    def with_bits(self, tensor: str, bits: int) -> str:
        """Round a float32 to this many significant bits, by Veltkamp's splitting."""
        scaled = self.op("Mul", tensor, self.number(2 ** (_FLOAT32_BITS - bits) + 1))
        return self.op("Sub", scaled, self.op("Sub", scaled, tensor))


def narrowed_value(value: Any, precision: Precision, in_place: bool = False) -> Any:
    """Narrow an array, or a sequence of them. Any other value stays as it is."""
    if isinstance(value, list):
        return [narrowed_value(item, precision) for item in value]
    if not isinstance(value, np.ndarray) or not precision.narrows(dtype := dtype_of(value)):
        return value
    narrow = _narrower(dtype, precision)
    if value.size <= BLOCK:
        return narrow({"x": value.reshape(-1)})[0].reshape(value.shape)
    result = value if in_place and value.flags.carray else np.empty(value.shape, value.dtype)
    for source, target in zip(blocks_of(value), blocks_of(result), strict=True):
        (target[:],) = narrow({"x": source})
    return result


def may_saturate(value: Any, precision: Precision) -> bool:
    """Whether an array, or one of a sequence, has a float that isn't below the precision's limit."""
    if isinstance(value, list):
        return any(may_saturate(item, precision) for item in value)
    if not (precision.floats and isinstance(value, np.ndarray) and value.size and is_float(value.dtype)):
        return False
    return not -precision.limit < float(value.min()) <= float(value.max()) < precision.limit


def dtype_of(value: np.ndarray[Any, Any]) -> int:
    """Return ONNX's code for an array's type."""
    return int(helper.np_dtype_to_tensor_dtype(value.dtype))


@lru_cache(maxsize=64)
def _narrower(dtype: int, precision: Precision) -> Runner:
    """A session for flat arrays. It is ten times as fast as NumPy, which converts to float16 in software."""
    writer = NodeWriter(_OPSET, ir.Names(["x"]), precision)
    result = helper.make_empty_tensor_value_info(writer.narrowed("x", dtype))
    graph = helper.make_graph(writer.nodes, "narrow", [helper.make_tensor_value_info("x", dtype, [None])], [result])
    return loaded(helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)]))
