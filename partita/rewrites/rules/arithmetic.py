"""Rules for sums, products and powers."""

from functools import reduce

import numpy as np

from partita.modelgraph.graph import Node
from partita.rewrites.rule import built_in, has_constant
from partita.rewrites.rule_types import NotCoveredError, Value
from partita.rewrites.site import Site

LARGEST_EXPONENT = 16
"""The largest power that is made of Muls. Each squaring doubles the relative rounding error."""


def _sum(s: Site) -> Value:
    return reduce(lambda total, term: s.op("Add", total, term), map(s.input, range(len(s.inputs))))


def _mean(s: Site) -> Value:
    count = len(s.inputs)
    if s.x.dtype == "float16" and count > 1:
        # The sum alone could overflow.
        shares = [s.op("Mul", term, 1 / count) for term in s.inputs]
        return reduce(lambda total, term: s.op("Add", total, term), shares)
    return s.op("Mul", _sum(s), 1 / count) if count > 1 else s.x


def _has_matrices(node: Node) -> bool:
    return all(tensor and (tensor.shape is None or len(tensor.shape) == 2) for tensor in node.operands[:2])


def _gemm(s: Site) -> Value:
    def operand(position: int, flag: str) -> Value:
        tensor = s.input(position)
        if not s.attributes[flag]:
            return tensor
        value = s.value(tensor)
        return s.op("Transpose", tensor, perm=[1, 0]) if value is None else value.T

    def scaled(value: Value, name: str) -> Value:
        return value if s.attributes[name] == 1 else s.op("Mul", value, s.attributes[name])

    product = scaled(s.op("MatMul", operand(0, "transA"), operand(1, "transB")), "alpha")
    bias = s.optional(2)
    return s.op("Add", product, scaled(bias, "beta")) if bias and s.attributes["beta"] else product


def _matmul_integer(s: Site) -> Value:
    """Multiply in float32, which is exact as long as no sum can pass 2^24."""
    weight, weight_zero = s.value(s.input(1)), s.value(s.optional(3))
    if weight is None or weight.ndim != 2 or (weight_zero is None and s.optional(3)):
        raise NotCoveredError("its weight is not a constant matrix")
    weight = weight.astype(np.float32) - (0 if weight_zero is None else weight_zero.astype(np.float32))
    s.require(255 * np.abs(weight).sum(0, np.float64).max(initial=0) <= 2**24, "float32 would round its sums")
    rows = s.cast(s.x, s.x.dtype, "float32")
    if zero := s.optional(2):
        s.require(s.shape(zero) in ((), (1,)), "its rows have zero points of their own")
        rows = s.op("Sub", rows, s.cast(zero, zero.dtype, "float32"))
    return s.cast(s.op("MatMul", rows, weight), "float32", "int32")


def _pow(s: Site) -> Value:
    """Compute a whole power by repeated squaring, or a power of one half by Sqrt."""
    values = np.unique(s.setting("exponent", 1))
    keeps_shape = s.shape(s.input(1)) == () or s.shape(s.results[0]) == s.shape(s.x)
    s.require(values.size == 1 and keeps_shape, "its exponent is not one number")
    exponent = float(values[0])
    s.require(exponent >= 1 or "float" in (s.x.dtype or ""), "its input is not a float")
    if abs(exponent) == 0.5:
        power: Value = s.op("Sqrt", s.x)
    elif exponent.is_integer() and 1 <= abs(exponent) <= LARGEST_EXPONENT:
        power = s.x
        for digit in f"{int(abs(exponent)):b}"[1:]:
            power = s.op("Mul", power, power)
            power = s.op("Mul", power, s.x) if digit == "1" else power
    else:
        raise NotCoveredError(
            f"its exponent is not a half, or a whole number from 1 to {LARGEST_EXPONENT}, either sign"
        )
    return power if exponent > 0 else s.op("Reciprocal", power)


def _reduction(s: Site) -> tuple[list[int], int]:
    """Return a reduction's axes, and how many elements go into each result."""
    shape = s.shape(s.x)
    axes = list(s.setting("axes", 1) or ([] if s.attributes.get("noop_with_empty_axes") else range(len(shape))))
    sizes = [size for axis in axes if isinstance(size := shape[axis], int)]
    s.require(len(sizes) == len(axes), "the size of what it reduces is not fixed")
    s.require(axes and all(sizes), "it reduces nothing")
    s.require("float" in (s.x.dtype or ""), "its input is not a float")
    return axes, int(np.prod(sizes))


def _reduce_mean(s: Site) -> Value:
    axes, count = _reduction(s)
    keepdims = s.attributes["keepdims"]
    if s.x.dtype == "float16":
        # The sum alone could overflow, and the share of each element underflow.
        total = s.op("ReduceSum", s.op("Mul", s.x, count**-0.5), axes=axes, keepdims=keepdims)
        return s.op("Mul", total, count**-0.5)
    return s.op("Mul", s.op("ReduceSum", s.x, axes=axes, keepdims=keepdims), 1 / count)


def _reduce_sum(s: Site) -> Value:
    axes, count = _reduction(s)
    return s.op("Mul", s.op("ReduceMean", s.x, axes=axes, keepdims=s.attributes["keepdims"]), float(count))


def _reduce_l2(s: Site) -> Value:
    """Compute the norm in at least float32, since the squares could overflow a narrower type."""
    working = "float64" if s.x.dtype == "float64" else "float32"
    x = s.cast(s.x, s.x.dtype, working)
    settings = {name: value for name, value in s.attributes.items() if name != "axes"}
    total = s.op("ReduceSum", s.op("Mul", x, x), s.optional(1), axes=s.attributes.get("axes") or None, **settings)
    return s.cast(s.op("Sqrt", total), working, s.x.dtype)


RULES = (
    built_in("sum-by-add", "Sum", "Add", _sum),
    built_in("mean-by-add", "Mean", "Add Mul", _mean),
    built_in("gemm-by-matmul", "Gemm", "MatMul Add", _gemm, _has_matrices),
    built_in("gemm-by-onnx-body", "Gemm", "MatMul Add", lambda s: s.inlined(), lambda node: not _has_matrices(node)),
    built_in("matmulinteger-by-matmul", "MatMulInteger", "Cast Sub MatMul", _matmul_integer, has_constant(1)),
    built_in("pow-by-mul", "Pow", "Mul", _pow, has_constant(1)),
    built_in("neg-by-mul", "Neg", "Mul", lambda s: s.op("Mul", s.x, -1.0)),
    built_in("sub-by-add", "Sub", "Neg Add", lambda s: s.op("Add", s.x, s.op("Neg", s.input(1)))),
    built_in("abs-by-max", "Abs", "Neg Max", lambda s: s.op("Max", s.x, s.op("Neg", s.x))),
    built_in(
        "abs-by-relu", "Abs", "Neg Relu Add", lambda s: s.op("Add", s.op("Relu", s.x), s.op("Relu", s.op("Neg", s.x)))
    ),
    built_in("reciprocal-by-div", "Reciprocal", "Div", lambda s: s.op("Div", 1.0, s.x)),
    built_in("isnan-by-equal", "IsNaN", "Equal Not", lambda s: s.op("Not", s.op("Equal", s.x, s.x))),
    built_in("reducel2-by-sum", "ReduceL2", "Mul ReduceSum Sqrt", _reduce_l2),
    built_in("reducemean-by-sum", "ReduceMean", "ReduceSum Mul", _reduce_mean),
    built_in("reducesum-by-mean", "ReduceSum", "ReduceMean Mul", _reduce_sum),
)
