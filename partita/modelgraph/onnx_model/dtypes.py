"""ONNX's element types."""

import math
from collections.abc import Iterable

from onnx import TensorProto

_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}
_BITS = {"bool": 8, "string": 128, "complex64": 64, "complex128": 128}


def _name(onnx_name: str) -> str:
    name = _NUMPY_NAMES.get(onnx_name, onnx_name.lower())
    return f"{name[:6]}_{name[6:]}" if name.startswith("float") and name[6:7] == "e" else name


def _bits(name: str) -> int:
    return _BITS.get(name) or int(name.partition("_")[0].lstrip("abfilnotu"))


NAMES: dict[int, str] = {code: _name(name) for name, code in TensorProto.DataType.items() if code}
if "FLOAT4E2M1" in TensorProto.DataType.keys():  # noqa: SIM118 (not a dict)
    NAMES[TensorProto.FLOAT4E2M1] = "float4_e2m1fn"
CODES = {name: code for code, name in NAMES.items()}
SCHEMA_NAMES: dict[int, str] = {code: f"tensor({name.lower()})" for name, code in TensorProto.DataType.items()}
"""The types' names as operator schemas and onnxruntime write them, such as "tensor(float)"."""
SCHEMA_CODES = {name: code for code, name in SCHEMA_NAMES.items()}
BITS = {code: _bits(name) for code, name in NAMES.items()}
FLOATS = frozenset(CODES[name] for name in ("float16", "bfloat16", "float32", "float64"))
INTEGERS = frozenset(CODES[f"{sign}int{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64))


def byte_size(dtype: int, shape: Iterable[int]) -> int:
    """Return a tensor's size. Narrow types are packed. A string counts as 16 bytes, and an unknown type as 4."""
    return (math.prod(shape) * BITS.get(dtype, 32) + 7) // 8


def ir_version_for(dtype: int) -> int:
    """Return the first IR version that has the type."""
    firsts = ((27, 14), (25, 13), (24, 12), (23, 11), (21, 10), (17, 9), (16, 4))
    return next((version for first_code, version in firsts if dtype >= first_code), 3)
