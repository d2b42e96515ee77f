"""The operators that lose more on a device than the rounding of their results.

Each form here was fitted to the simulator of Qualcomm's NPU. It has errors of the same size, and not the same bits.
Every device that computes in float16 is taken to be as coarse, but one with another provider gets no tables.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from partita.accuracy.emulation.modes import Mode
from partita.accuracy.emulation.rounding import NodeWriter
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import BITS, FLOATS
from partita.modelgraph.onnx_model.quantized_units import Unit
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo

_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_SIGMOID_STEP = 2**-10
"""A sigmoid's error is that of rounding to a multiple of this, however small its result is."""
_TABLE_STEPS = {"Tanh": 1 / 3, "Sigmoid": 0.55, "Erf": 0.18}
"""The distance between the entries of the matrix unit's table. A Tanh of small values loses 3.5% of its gain."""
_SOFTMAX_BITS = 9
_SOFTMAX_SUM = 0.9989
_REQUANTIZING_BITS = {8: 9, 16: 12}
"""The right bits of a quantized product, by the bits of its integers. Of those of 8 bits, about 3% come out 1 off."""
OVERFLOWING_INSIDE = frozenset({"Div", "Reciprocal", "ReduceL2"})
"""The operators whose forms narrow a value that is neither an operand nor a result."""
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_FLOAT = TensorProto.FLOAT


class _Site(NamedTuple):
    """A node to write, with its float operands as float32."""

    writer: NodeWriter
    node: ir.Node
    operands: Sequence[str]
    infos: Mapping[str, TensorInfo]
    uses_table: bool


def is_approximated(op: str, mode: Mode) -> bool:
    return mode.precision.floats == "float16" and not mode.wide and (op in _FORMS or mode.uses_table)


def write_approximated(
    node: ir.Node, inputs: Sequence[str], infos: Mapping[str, TensorInfo], mode: Mode, writer: NodeWriter
) -> bool:
    """Write the node on these inputs if the device approximates it, and tell whether it does."""
    dtypes = [infos.get(name, UNKNOWN).dtype for name in node.inputs]
    if not is_approximated(node.op, mode) or dtypes[0] not in FLOATS:
        return False
    pairs = zip(inputs, dtypes, strict=True)
    operands = [writer.cast(name, dtype, _FLOAT) if dtype in FLOATS else name for name, dtype in pairs]
    form = _FORMS.get(node.op, _activation)
    writer.cast(form(_Site(writer, node, operands, infos, mode.uses_table)), _FLOAT, dtypes[0])
    return True


def write_unit_operator(unit: Unit, infos: Mapping[str, TensorInfo], writer: NodeWriter) -> None:
    """Write the operator of a quantized unit. The device computes it exactly, unless it is a product."""
    node = unit.inner
    sources = {each.outputs[0]: each for each in unit.before}
    integers = [infos[sources[name].inputs[0]] for name in node.inputs[:2] if name in sources]
    is_product = node.op in _PRODUCTS and len(integers) == 2 and infos[node.outputs[0]].dtype == _FLOAT
    bits = _REQUANTIZING_BITS.get(BITS.get(integers[0].dtype, 0)) if is_product else None
    if not bits or writer.precision.floats != "float16":
        writer.nodes.append(node.proto)
        return
    first, second, *others = node.inputs
    is_activation = not integers[1].constant and infos[sources[second].inputs[1]].static_shape == ()
    if is_activation and integers[1].dtype == TensorProto.UINT16:
        second = _as_second_operand(writer, sources[second])
    writer.with_bits(writer.like(node, node.op, [first, second, *others]), bits)
    writer.nodes[-1].output[:] = node.outputs


def _as_second_operand(writer: NodeWriter, dequantize: ir.Node) -> str:
    """The matrix unit takes a second uint16 operand in 8 bits, unless its zero point is the middle of its range."""
    _, scale, *zero_point = filter(None, dequantize.inputs)
    zero = writer.op("Cast", *zero_point, to=_FLOAT) if zero_point else writer.number(0)
    is_off_centre = writer.op(
        "Greater", writer.op("Abs", writer.op("Sub", zero, writer.number(2**15))), writer.number(0)
    )
    extra_steps = writer.op("Mul", writer.op("Cast", is_off_centre, to=_FLOAT), writer.number(2**8))
    step = writer.op("Mul", scale, writer.op("Add", extra_steps, writer.number(1)))
    return writer.op("Mul", _to_multiple(writer, writer.op("Div", dequantize.outputs[0], step), 1), step)


def _reciprocal(site: _Site, flushes: bool = True) -> str:
    """That of the last operand. It saturates, so 0 / 0 is 0. If it `flushes`, a divisor over 16,384 gives 0."""
    writer = site.writer
    result = writer.narrowed(writer.op("Reciprocal", site.operands[-1]))
    if not flushes:
        return result
    smallest = writer.number(_SMALLEST_NORMAL * writer.precision.headroom)
    is_normal = writer.op("Not", writer.op("Less", writer.op("Abs", result), smallest))
    return writer.op("Mul", result, writer.op("Cast", is_normal, to=_FLOAT))


def _division(site: _Site) -> str:
    """A product with the reciprocal, which keeps its subnormals only if it is one number."""
    shape = site.infos.get(site.node.inputs[1], UNKNOWN).static_shape
    return site.writer.op("Mul", site.operands[0], _reciprocal(site, flushes=shape is None or math.prod(shape) > 1))


def _length(site: _Site) -> str:
    """The sum of the squares is narrowed, so it can overflow where its root would fit."""
    writer = site.writer
    return writer.op("Sqrt", writer.narrowed(writer.like(site.node, "ReduceSumSquare", site.operands)))


def _softmax(site: _Site) -> str:
    """Its results have few right bits, and add up to a little less than 1."""
    writer = site.writer
    coarse = writer.with_bits(writer.like(site.node, "Softmax", site.operands), _SOFTMAX_BITS)
    return writer.op("Mul", coarse, writer.number(_SOFTMAX_SUM))


def _activation(site: _Site) -> str:
    return _curve(site, site.node.op, site.operands[0])


def _gelu(site: _Site) -> str:
    writer, x = site.writer, site.operands[0]
    erf = _curve(site, "Erf", writer.op("Mul", x, writer.number(math.sqrt(0.5))))
    return writer.op("Mul", writer.op("Mul", x, writer.number(0.5)), writer.op("Add", erf, writer.number(1)))


def _curve(site: _Site, op: str, x: str) -> str:
    """A Tanh, a Sigmoid or an Erf: interpolated linearly in a table, or else with a sigmoid's error over its range."""
    writer = site.writer
    if not site.uses_table:
        return _to_multiple(writer, writer.op(op, x), _SIGMOID_STEP * (1 if op == "Sigmoid" else 2))
    step = writer.number(_TABLE_STEPS[op])
    position = writer.op("Div", x, step)
    entry = writer.op("Floor", position)
    start = writer.op("Mul", entry, step)
    low, high = writer.op(op, start), writer.op(op, writer.op("Add", start, step))
    return writer.op("Add", low, writer.op("Mul", writer.op("Sub", high, low), writer.op("Sub", position, entry)))


def _to_multiple(writer: NodeWriter, tensor: str, step: float) -> str:
    """Round to a multiple of `step`, which is a power of 2. A float32 of 1.5 * 2**23 steps has no finer digits."""
    offset = writer.number(1.5 * 2**23 * step)
    return writer.op("Sub", writer.op("Add", tensor, offset), offset)


_FORMS: dict[str, Callable[[_Site], str]] = {
    "Div": _division,
    "Reciprocal": _reciprocal,
    "ReduceL2": _length,
    "Softmax": _softmax,
    "Sigmoid": _activation,
    "Erf": _activation,
    "Gelu": _gelu,
    "com.microsoft:Gelu": _gelu,
}
