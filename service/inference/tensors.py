"""Tensors between NumPy and the protocol: as JSON lists, or as the binary extension's little-endian bytes."""

import math
import struct
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.service.inference.messages import DATATYPE_BY_DTYPE, DTYPE_BY_DATATYPE, InferTensor, TensorMetadata

_LENGTH = struct.Struct("<I")
_SPECIAL_DTYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "BYTES": object}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}


class NonFinite(float):
    """A `NaN` or an `Infinity` that was written as such in JSON. A number like 1e999 is parsed as infinite too."""


def to_array(tensor: InferTensor, binary: memoryview | None) -> NDArray[Any]:
    if tensor.datatype not in DTYPE_BY_DATATYPE:
        hint = did_you_mean(tensor.datatype, DTYPE_BY_DATATYPE)
        raise _input_error(tensor, f"has the unknown datatype {quoted(tensor.datatype)}.{hint}")
    if (binary is None) == (tensor.data is None):
        raise _input_error(tensor, "needs either data or a binary_data_size.")
    dtype = _dtype(tensor.datatype)
    flat = _from_json(tensor, dtype) if binary is None else _from_binary(tensor, dtype, binary)
    if flat.size != math.prod(tensor.shape):
        raise _input_error(tensor, f"has {flat.size:,} values, and its shape takes {math.prod(tensor.shape):,}.")
    try:
        return flat.reshape(tensor.shape)
    except ValueError:
        raise _input_error(tensor, "has a shape that is too large.") from None


def from_raw(inputs: list[TensorMetadata], body: bytes) -> dict[str, NDArray[Any]]:
    """The inputs of a request that is only one tensor's bytes. Their length gives the dimension that may be open."""
    if len(inputs) != 1 or inputs[0].shape.count(-1) > 1 or inputs[0].datatype not in DTYPE_BY_DATATYPE:
        raise InputError(
            "bad-input",
            "With an Inference-Header-Content-Length of 0, the model must have one input: a tensor with at most one "
            "open dimension. Describe the inputs in JSON.",
        )
    name, datatype, shape = inputs[0].name, inputs[0].datatype, inputs[0].shape
    if datatype == "BYTES":
        count, body = 1, _LENGTH.pack(len(body)) + body
    else:
        count = len(body) // _dtype(datatype).itemsize
    open_size = max(count // (abs(math.prod(shape)) or 1), 1)
    tensor = InferTensor(name=name, datatype=datatype, shape=[open_size if size == -1 else size for size in shape])
    return {name: to_array(tensor, memoryview(body))}


def _dtype(datatype: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(_SPECIAL_DTYPES.get(datatype, DTYPE_BY_DATATYPE[datatype]))
    return dtype


def _from_json(tensor: InferTensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    values: list[Any] = tensor.data or []
    while values and (types := set(map(type, values))) == {list}:
        if len(set(map(len, values))) > 1:
            raise _input_error(tensor, "has rows of different lengths.")
        values = [value for row in values for value in row]
    # NumPy would turn 1.5 into an integer, and "1" into a number.
    if values and not types <= _JSON_TYPES.get(dtype.kind, {int, float, NonFinite}):
        raise _input_error(tensor, f"holds values that are not {tensor.datatype}.")
    try:
        return np.array(values, dtype) if dtype.kind in _JSON_TYPES else _floats(values, dtype)
    except OverflowError:
        raise _input_error(tensor, f"holds a number outside the range of {tensor.datatype}.") from None


def _floats(values: list[float], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rounds numbers to a float type, and raises `OverflowError` if one is too large for it."""
    with np.errstate(over="ignore"):
        rounded = np.array(values, np.float64).astype(dtype)
    if not all(isinstance(values[at], NonFinite) for at in np.flatnonzero(np.isinf(rounded))):
        raise OverflowError
    return rounded


def _from_binary(tensor: InferTensor, dtype: np.dtype[Any], binary: memoryview) -> NDArray[Any]:
    if dtype.kind == "O":
        return np.array(_strings(tensor, binary), object)
    if len(binary) % dtype.itemsize:
        raise _input_error(tensor, f"has {len(binary):,} bytes, which is no whole number of {tensor.datatype} values.")
    if dtype.kind == "b":
        return np.frombuffer(binary, np.uint8).astype(bool)
    # The JSON before it may have any length, and kernels expect aligned memory.
    return np.frombuffer(binary, dtype).copy()


def _strings(tensor: InferTensor, binary: memoryview) -> list[str]:
    strings, end = [], 0
    try:
        while end < len(binary):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(binary, end)[0]
            strings.append(str(binary[start:end], "utf-8"))
    except (struct.error, UnicodeDecodeError):
        end = -1
    if end != len(binary):
        raise _input_error(tensor, "should hold UTF-8 strings, each after its length in 4 bytes.")
    return strings


def from_array(name: str, value: Any, binary: bool) -> tuple[dict[str, Any], bytes]:
    """Encodes an output as its JSON object, and the binary data that follows the reply's JSON for it."""
    is_array = isinstance(value, np.ndarray)
    datatype = is_array and DATATYPE_BY_DTYPE.get("string" if value.dtype.kind in "OU" else value.dtype.name)
    if not datatype:
        what = f"of type {value.dtype.name}" if is_array else "not a tensor"
        message = f"The output {quoted(name)} is {what}, which the protocol can't carry. List the others in outputs."
        raise InputError("bad-output", message, "outputs")
    described = {"name": name, "datatype": datatype, "shape": list(value.shape)}
    if not binary:
        return described | {"data": value.ravel().tolist()}, b""
    if datatype == "BYTES":
        data = b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, value.ravel().tolist()))
    else:
        data = value.tobytes()
    return described | {"parameters": {"binary_data_size": len(data)}}, data


def _input_error(tensor: InferTensor, fault: str) -> InputError:
    return InputError("bad-input", f"The input {quoted(tensor.name)} {fault}", "inputs")
