"""Rules for onnxruntime's operators on weights of a few bits, which are quantized in blocks and packed into bytes.

No rule reads a weight. Nodes unpack it, so a piece holds it in the smallest form that its device can start from, and
the rest is computed for one weight at a time as the bundle is written.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.rules.lengths import fixed_size
from partita.rewrites.site import Site

MATMUL = "com.microsoft:MatMulNBits"

_FIRST_BLOCKED_OPSET = 21
_SIGNED = {4: TensorProto.INT4, 8: TensorProto.INT8}
_UNSIGNED = {4: TensorProto.UINT4, 8: TensorProto.UINT8}


class _Matrix(NamedTuple):
    """A MatMulNBits's weight, with a column for each output."""

    bits: int
    block_size: int
    blocks: int
    codes: Value
    """As uint8. Its rows are padded to whole blocks."""
    scales: Value
    """It has a row for each block, as the zero points have."""
    zero_points: Value | None


def _matrix(s: Site) -> _Matrix:
    s.require(not s.attributes.get("weight_prepacked"), "its weight is packed for one provider")
    s.require(s.optional(4) is None, "it has g_idx")
    s.require(0 not in s.shape(s.input(1)), "its weight is empty")
    bits, block_size, columns = _bits(s), s.attributes["block_size"], s.attributes["N"]
    blocks = -(-s.attributes["K"] // block_size)
    codes = _unpacked(s, s.input(1), bits, columns, blocks * block_size)
    scales = s.op("Reshape", s.input(2), shape=[columns, blocks])
    zero_points = None
    if given := s.optional(3):
        is_packed = given.dtype == "uint8"
        by_column = _unpacked(s, given, bits if is_packed else 8, columns, blocks)
        zero_points = s.op("Transpose", by_column)
    return _Matrix(bits, block_size, blocks, s.op("Transpose", codes), s.op("Transpose", scales), zero_points)


def _by_dequantize(s: Site) -> Value:
    """The form that compilers know as a MatMul with a quantized weight."""
    s.require(s.opset >= _FIRST_BLOCKED_OPSET, f"DequantizeLinear has no blocks before opset {_FIRST_BLOCKED_OPSET}")
    matrix, given = _matrix(s), s.optional(3)
    s.require(matrix.bits in _SIGNED, f"its weight has {matrix.bits} bits")
    s.require(given is None or given.dtype == "uint8", "its zero points are floats")
    codes, zero_points = _without_padding(s, matrix, matrix.codes), matrix.zero_points
    if zero_points is None:
        centered = s.op("Sub", s.op("Cast", codes, to=TensorProto.INT32), np.array(2 ** (matrix.bits - 1), np.int32))
        codes = s.op("Cast", centered, to=_SIGNED[matrix.bits])
    elif matrix.bits < 8:
        codes, zero_points = (s.op("Cast", each, to=_UNSIGNED[matrix.bits]) for each in (codes, zero_points))
    return _product(
        s, s.op("DequantizeLinear", codes, matrix.scales, zero_points, axis=0, block_size=matrix.block_size)
    )


def _by_arithmetic(s: Site) -> Value:
    matrix, columns = _matrix(s), s.attributes["N"]

    def by_block(value: Value) -> Value:
        return s.op("Reshape", value, shape=[matrix.blocks, -1, columns])

    zero_point: Value = 2 ** (matrix.bits - 1)
    if matrix.zero_points is not None:
        zero_point = s.cast(by_block(matrix.zero_points), s.input(3).dtype, s.x.dtype)
    centered = s.op("Sub", s.cast(by_block(matrix.codes), "uint8", s.x.dtype), zero_point)
    weight = s.op("Reshape", s.op("Mul", centered, by_block(matrix.scales)), shape=[-1, columns])
    return _product(s, _without_padding(s, matrix, weight))


def _without_padding(s: Site, matrix: _Matrix, value: Value) -> Value:
    rows = s.attributes["K"]
    return value if rows == matrix.blocks * matrix.block_size else s.op("Slice", value, starts=[0], ends=[rows])


def _product(s: Site, weight: Value) -> Value:
    product, bias = s.op("MatMul", s.x, weight), s.optional(5)
    return s.op("Add", product, bias) if bias else product


def _gather(s: Site) -> Value:
    """Take the rows first, so that only those are dequantized."""
    s.require(s.x.dtype == "uint8" and len(s.shape(s.x)) == 2, "its table is not a matrix of packed bytes")
    axes = s.attributes.get("gather_axis", 0) % 2, s.attributes.get("quantize_axis", 1) % 2
    s.require(axes == (0, 1), "it doesn't gather rows that are quantized in blocks")
    bits, block_size, scales = _bits(s), s.attributes.get("block_size", 128), s.input(2)
    rows, width, blocks = fixed_size(s, s.x, 0), fixed_size(s, s.x, 1) * 8 // bits, fixed_size(s, scales, 1)
    s.require(width == blocks * block_size, "its rows are not whole blocks")
    kept = [0] * len(s.shape(s.input(1)))

    def gathered(table: Value, dtype: str | None) -> Value:
        found = s.cast(s.op("Gather", table, s.input(1)), dtype, scales.dtype)
        return s.op("Reshape", found, shape=[*kept, blocks, -1])

    zero_point: Value = np.array(2 ** (bits - 1), scales.dtype)
    if given := s.optional(3):
        zero_point = gathered(_unpacked(s, given, bits, rows, blocks), "uint8")
    centered = s.op("Sub", gathered(_unpacked(s, s.x, bits, rows, width), "uint8"), zero_point)
    return s.op("Reshape", s.op("Mul", centered, gathered(scales, scales.dtype)), shape=[*kept, width])


def _bits(s: Site) -> int:
    bits = int(s.attributes.get("bits", 4))
    s.require(bits in (2, 4, 8), f"its weight has {bits} bits")
    return bits


def _unpacked(s: Site, packed: Value, bits: int, rows: int, width: int) -> Value:
    """Return a matrix with a byte for each number. The low bits of a byte come first, and a row starts a new byte."""
    if bits < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        shifted = s.op("BitShift", s.op("Reshape", packed, shape=[rows, -1, 1]), shifts, direction="RIGHT")
        packed = s.op("Mod", shifted, np.array(2**bits, np.uint8))
    matrix = s.op("Reshape", packed, shape=[rows, -1])
    return s.op("Slice", matrix, starts=[0], ends=[width], axes=[1]) if width * bits % 8 else matrix


RULES = (
    built_in("matmulnbits-by-dequantize", MATMUL, "DequantizeLinear MatMul", _by_dequantize),
    built_in("matmulnbits-by-arithmetic", MATMUL, "MatMul", _by_arithmetic),
    built_in("gatherblockquantized-by-gather", "com.microsoft:GatherBlockQuantized", "Gather Cast Sub Mul", _gather),
)
