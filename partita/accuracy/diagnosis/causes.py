"""Says why a node's result on the device is off."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from partita.accuracy.diagnosis.trials import DECIDING
from partita.accuracy.scores import score_of
from partita.devices.findings import FindingCause
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.random_operators import may_be_random
from partita.runtime.comparison.differences import Tolerance, compare
from partita.runtime.values import Array, is_float

# A device may round within an operator, which the emulation doesn't. With more, a wrong result passes for rounding.
_BEYOND_EMULATION_DB = 15.0
# Two float32 kernels may be this far apart.
_OTHER_KERNEL_DB = 100.0
# Rounding a result leaves it above this. One that is below lost its range.
_BROKEN_DB = 20.0
# The smallest normal number of each type, and the largest.
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 3.38e38), "float32": (2.0**-126, math.inf)}


def cause_of_error(
    node: ir.Node, operands: Sequence[Array], right: Array, got: Array, emulated: Any, computes_in: Sequence[str]
) -> FindingCause:
    """`got` and `emulated` are the node's results from the right `operands`, on the device and on its emulation."""
    if may_be_random(node.proto):
        return "random"
    if (got.shape, got.dtype) != (right.shape, right.dtype):
        return "wrong-result"
    if "int32" in computes_in and _largest(each for each in (*operands, right) if each.dtype == np.int64) >= 2**31:
        return "wide-integers"
    floats = [each for each in (*operands, right) if is_float(each.dtype)]
    smallest, largest = _RANGES[next((name for name in computes_in if name in _RANGES), "float32")]
    on_device, on_emulation = score_of(got, right), score_of(emulated, right)
    if node.op in DECIDING:
        return "flipped-comparison" if floats and _is_whole(got) and on_emulation < math.inf else "wrong-result"
    if right.dtype.kind in "iu" and right.dtype.itemsize <= 2:
        # Another quantized kernel may be a step off.
        return "rounding" if compare(got, right, Tolerance(0, 0)).max_error <= 1 else "wrong-result"
    if on_device < min(on_emulation - _BEYOND_EMULATION_DB, _OTHER_KERNEL_DB):
        return "overflow" if on_device < _BROKEN_DB and _sums_overflow(node, operands, largest) else "wrong-result"
    if _largest(floats) > largest:
        return "overflow"
    if any(_is_mostly_below(each, smallest) for each in floats):
        return "underflow"
    return "overflow" if on_emulation < _BROKEN_DB and _sums_overflow(node, operands, largest) else "rounding"


def _is_whole(values: Array) -> bool:
    return not is_float(values.dtype) or bool(np.all(np.floor(values) == values))


def _largest(arrays: Iterable[Array]) -> float:
    sizes = (np.abs(each.astype(np.float64)) for each in arrays)
    return max((float(np.max(each, where=np.isfinite(each), initial=0)) for each in sizes), default=0.0)


def _is_mostly_below(values: Array, limit: float) -> bool:
    sizes = np.abs(values[values != 0])
    return bool(np.count_nonzero(sizes < limit) * 2 > sizes.size)


def _sums_overflow(node: ir.Node, operands: Sequence[Array], limit: float) -> bool:
    """Whether a sum inside the node may overflow, although its operands and its result are in range."""
    if not operands or not any(word in node.op for word in ("Norm", "Reduce", "Pool")):
        return False
    values = np.abs(operands[0].astype(np.float64))
    return bool(np.sum(values**2 if "Norm" in node.op or "L2" in node.op else values) > limit)
