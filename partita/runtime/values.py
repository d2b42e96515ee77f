"""Values between Python and onnxruntime, for the types where onnxruntime doesn't do it itself.

In Python a tensor is an array (of an `ml_dtypes` type where NumPy has none, and of objects for strings),
a sequence is a list, a map is a dict, and an empty optional is None.
"""

import copy
import ctypes
import math
import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session, ort

Array = NDArray[Any]

# ONNX's name for each type that NumPy lacks: its number in TensorProto, the ml_dtypes name, and its bits.
_NARROW = {
    "bfloat16": (16, "bfloat16", 16),
    "float8e4m3fn": (17, "float8_e4m3fn", 8),
    "float8e4m3fnuz": (18, "float8_e4m3fnuz", 8),
    "float8e5m2": (19, "float8_e5m2", 8),
    "float8e5m2fnuz": (20, "float8_e5m2fnuz", 8),
    "uint4": (21, "uint4", 4),
    "int4": (22, "int4", 4),
    "float4e2m1": (23, "float4_e2m1fn", 4),
    "float8e8m0": (24, "float8_e8m0fnu", 8),
    "uint2": (25, "uint2", 2),
    "int2": (26, "int2", 2),
}
_BY_DTYPE = {np.dtype(getattr(ml_dtypes, name)): (number, bits) for number, name, bits in _NARROW.values()}
_BY_NUMBER = {number: (dtype, bits) for dtype, (number, bits) in _BY_DTYPE.items()}
_ALIASES = {"float": "float32", "double": "float64", "string": "object"}
_ELEMENT = re.compile(r"tensor\((\w+)\)")


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The array type for a type's name, as a plan or onnxruntime writes it."""
    name = name.lower()
    return np.dtype(_NARROW[name][1] if name in _NARROW else _ALIASES.get(name, name))


def element_of(declared: str) -> str:
    """`float` from onnxruntime's `seq(tensor(float))`."""
    match = _ELEMENT.search(declared)
    return match.group(1).lower() if match else ""


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the types that NumPy itself lacks."""
    return dtype in _BY_DTYPE


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or (is_narrow(dtype) and "float" in dtype.name)


def for_session(value: Any) -> Any:
    """A Python value in a form that a session takes."""
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin == 1 or value.dtype not in _BY_DTYPE:
        return value
    number, bits = _BY_DTYPE[value.dtype]
    data = value.ravel().view(np.uint8)
    if bits < 8:
        data = np.packbits(np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
    tensor = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), number)
    if data.size:
        ctypes.memmove(tensor.data_ptr(), data.ctypes.data, data.size)
    return tensor


def for_python(value: Any) -> Any:
    """The reverse of `for_session`."""
    if not isinstance(value, ort.OrtValue):
        return value
    dtype, bits = _BY_NUMBER[value.element_type()]
    count = math.prod(value.shape())
    data = np.empty(-(-count * bits // 8), np.uint8)
    if count:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    if bits < 8:
        unpacked = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
        data = np.packbits(unpacked, axis=1, bitorder="little")
    return data.view(dtype).reshape(value.shape())


class Caller:
    """Runs a session on values of any type, and gives its outputs in a form that other sessions take.

    `InferenceSession.run` copies no numeric tensor: each array that it returns is a view that owns one `OrtValue`.
    `run_with_ort_values` is kept for the types that NumPy lacks. It costs 40 microseconds more a call, and its
    outputs share one owner, so none is freed until all are.
    """

    def __init__(self, session: Any, outputs: Sequence[str] | None = None) -> None:
        self.session = session
        declared = {output.name: output.type for output in session.get_outputs()}
        self.outputs = list(dict.fromkeys(declared if outputs is None else outputs))
        self._types = [declared.get(name, "") for name in self.outputs]
        # The public method's checks, which the native one repeats, take as long as a small piece does.
        self._run = getattr(session, "_sess", session).run
        self._narrow = any(element_of(declared) in _NARROW for declared in self._types)

    def __call__(self, feed: dict[str, Any], options: Any = None) -> Sequence[Any]:
        if not self._narrow:
            return self._run(self.outputs, feed, options) if self.outputs else []
        declared = {item.name: item.type for item in self.session.get_inputs()}
        wrapped = {name: _wrapped(value, declared[name]) for name, value in feed.items() if value is not None}
        made = self.session.run_with_ort_values(self.outputs, wrapped, options)
        # An input that is handed on would point into an array that it doesn't own.
        return [
            _own(feed[name]) if name in feed else _unwrapped(value, declared)
            for name, value, declared in zip(self.outputs, made, self._types, strict=True)
        ]


def _own(value: Any) -> Any:
    """The array may be the caller's. `for_python` copies an `OrtValue`."""
    return value if isinstance(value, ort.OrtValue) else copy.deepcopy(value)


def _wrapped(value: Any, declared: str) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return ort.OrtValue.ortvalue_from_numpy(value)
    # Python can't make an OrtValue of strings or a sequence. A model of constants can.
    from onnx import helper, numpy_helper

    arrays = value if isinstance(value, list) else [value]
    constants = [numpy_helper.from_array(array, str(position)) for position, array in enumerate(arrays)]
    if constants:
        op = "SequenceConstruct" if isinstance(value, list) else "Identity"
        node = helper.make_node(op, [constant.name for constant in constants], ["value"])
    else:
        element = helper.np_dtype_to_tensor_dtype(numpy_dtype(element_of(declared)))
        node = helper.make_node("SequenceEmpty", [], ["value"], dtype=element)
    graph = helper.make_graph([node], "wrap", [], [helper.make_empty_tensor_value_info("value")], constants)
    return _session_of(graph).run_with_ort_values(["value"], {})[0]


def _unwrapped(value: Any, declared: str) -> Any:
    # Given to a session, an OrtValue without a value ends the process.
    if not value.has_value():
        return None
    if element_of(declared) in _NARROW:
        return value
    if value.is_tensor():
        return value.numpy()
    from onnx import helper

    ends = [helper.make_value_info("value", _type_proto(value.data_type()))]
    return _session_of(helper.make_graph([], "unwrap", ends, ends)).run(None, {"value": value})[0]


def _type_proto(declared: str) -> Any:
    from onnx import TensorProto, helper

    kind, _, inner = declared.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_type_proto(inner))
    if kind == "map":
        key, _, item = inner.partition(",")
        return helper.make_map_type_proto(getattr(TensorProto, key.upper()), _type_proto(item))
    return helper.make_tensor_type_proto(getattr(TensorProto, (inner or kind).upper()), None)


def _session_of(graph: Any) -> Any:
    from onnx import helper

    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    return open_session(model.SerializeToString(), Runtime(threads=1, fuser="none"))
