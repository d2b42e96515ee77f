"""Values between Python and onnxruntime, for the types where onnxruntime doesn't do it itself.

In Python a tensor is an array (of an `ml_dtypes` type where NumPy has none, and of objects for strings),
a sequence is a list, a map is a dict, and an empty optional is None.
"""

import copy
import ctypes
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from partita.runtime.providers import provider_lock
from partita.runtime.sessions import ort

Array = NDArray[Any]
Shape = Sequence[int | str | None]
"""A declared shape. A name, None or a negative number stands for an open dimension."""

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
BLOCK = 1 << 16
"""The elements of a large array that are worked on at a time. More would take fewer calls, but miss the cache."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The array type for a type's name, as a plan or onnxruntime writes it."""
    name = name.lower()
    return np.dtype(_NARROW[name][1] if name in _NARROW else _ALIASES.get(name, name))


def element_of(declared: str) -> str:
    """The element type in one of onnxruntime's type names: `float` for `seq(tensor(float))`."""
    match = _ELEMENT.search(declared)
    return match.group(1).lower() if match else ""


def is_plain_tensor(declared: str) -> bool:
    """Whether onnxruntime's type is that of an array of numbers which NumPy has."""
    return declared.startswith("tensor(") and element_of(declared) not in (*_NARROW, "string")


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the types that NumPy itself lacks."""
    return dtype in _BY_DTYPE


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or (is_narrow(dtype) and "float" in dtype.name)


def fits(shape: Sequence[int], declared: Shape) -> bool:
    """Whether a tensor of this shape may stand where `declared` is asked for."""
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int) or wanted < 0
        for size, wanted in zip(shape, declared, strict=True)
    )


def fixed_array(value: Any, dtype: np.dtype[Any] | None, shape: Shape | None) -> Array:
    """A value of `plan.fixed_values` as the tensor that it stands for."""
    array = np.asarray(value, dtype)
    if shape is None or fits(array.shape, shape):
        return array
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    return np.full(sizes, array) if array.size == 1 else array.reshape(sizes)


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


class SessionRunner:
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
        self._narrow = any(element_of(declared) in _NARROW for declared in self._types)
        self._lock = provider_lock(session.get_providers()[0])

    def __call__(self, feed: dict[str, Any], options: Any = None) -> Sequence[Any]:
        with self._lock:
            return self._run(feed, options)

    def _run(self, feed: dict[str, Any], options: Any) -> Sequence[Any]:
        if not self._narrow:
            return self.session.run(self.outputs, feed, options) if self.outputs else []
        declared = {item.name: item.type for item in self.session.get_inputs()}
        wrapped = {name: _wrapped(value, declared[name]) for name, value in feed.items() if value is not None}
        made = self.session.run_with_ort_values(self.outputs, wrapped, options)
        # An input that is handed on would point into an array that it doesn't own.
        return [
            _own(feed[name]) if name in feed else _unwrapped(value, declared)
            for name, value, declared in zip(self.outputs, made, self._types, strict=True)
        ]


def _own(value: Any) -> Any:
    """A copy, since an array may be the caller's. An `OrtValue` is copied later, by `for_python`."""
    return value if isinstance(value, ort.OrtValue) else copy.deepcopy(value)


def _wrapped(value: Any, declared: str) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return ort.OrtValue.ortvalue_from_numpy(value)
    return _wrapped_values().wrapped(value, element_of(declared))


def _unwrapped(value: Any, declared: str) -> Any:
    # Given to a session, an OrtValue without a value ends the process.
    if not value.has_value():
        return None
    if element_of(declared) in _NARROW:
        return value
    return value.numpy() if value.is_tensor() else _wrapped_values().unwrapped(value)


def _wrapped_values() -> Any:
    """Imports `wrapped_values`. Few models need it, and the others run without importing onnx."""
    from partita.runtime import wrapped_values

    return wrapped_values


def blocks_of(value: Array) -> Iterator[Array]:
    """The elements in flat runs of `BLOCK`. They are views if the array is contiguous."""
    flat = value.reshape(-1)
    return (flat[start : start + BLOCK] for start in range(0, flat.size, BLOCK))
