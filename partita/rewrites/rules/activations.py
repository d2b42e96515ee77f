"""Rules for activations whose ONNX body is missing, overflows, or needs the comparisons that accelerators lack."""

import math

import numpy as np

from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.site import Site

# A Clip that is made of Relus rounds in proportion to its bounds. These limit the bounds, and the ratio between them.
# Higher limits would cover more Clips, with larger errors near zero.
_WIDEST_BOUND = 16.0
_WIDEST_RATIO = 1000
_UNBOUNDED = float(np.finfo(np.float32).max)


def _hard_sigmoid(s: Site) -> Value:
    return s.op("Clip", s.op("Add", s.op("Mul", s.x, s.attributes["alpha"]), s.attributes["beta"]), min=0.0, max=1.0)


def _softplus(s: Site) -> Value:
    """Compute max(x, 0) + log(1 + exp(-|x|)), which can't overflow."""
    tail = s.op("Log", s.op("Add", s.op("Exp", s.op("Neg", s.op("Abs", s.x))), 1.0))
    return s.op("Add", s.op("Relu", s.x), tail)


def _prelu(s: Site) -> Value:
    return s.op("Sub", s.op("Relu", s.x), s.op("Mul", s.op("Relu", s.op("Neg", s.x)), s.input(1)))


def _leaky_relu_by_max(s: Site) -> Value:
    s.require(0 < s.attributes["alpha"] <= 1, "its alpha is not between 0 and 1")
    return s.op("Max", s.x, s.op("Mul", s.x, s.attributes["alpha"]))


def _elu(s: Site) -> Value:
    below = s.op("Sub", s.op("Exp", s.op("Min", s.x, 0.0)), 1.0)
    return s.op("Add", s.op("Relu", s.x), s.op("Mul", below, s.attributes["alpha"]))


def _clip_by_min_max(s: Site) -> Value:
    result: Value = s.x
    for op, name, position in (("Max", "min", 1), ("Min", "max", 2)):
        bound = s.optional(position) or _bound(s.attributes.get(name))
        if bound is not None:
            result = s.op(op, result, bound)
    return result


def _bound(value: float | list[float] | None) -> float | None:
    number = None if value is None else float(np.asarray(value).item())
    return None if number is None or abs(number) >= _UNBOUNDED else number


def _clip_by_relu(s: Site) -> Value:
    """Compute the Clip as low + Relu((high - low) - Relu(high - x)), or less if a bound is missing."""
    s.require("float" in (s.x.dtype or ""), "its input is not a float")
    low, high = _bound(s.setting("min", 1)), _bound(s.setting("max", 2))
    s.require(all(abs(bound or 0) <= _WIDEST_BOUND for bound in (low, high)), "its bounds are too wide for Relu")
    if high is None and low is None:
        return s.x
    if high is None:
        above = s.op("Relu", s.op("Sub", s.x, low) if low else s.x)
    else:
        below = s.op("Relu", s.op("Sub", high, s.x))
        if low is None:
            return s.op("Sub", high, below)
        s.require(low <= high, "its bounds cross")
        # A tiny bound guards a Log or a Div, which needs the digits that the other bound would round away.
        small, large = sorted((abs(low), abs(high)))
        s.require(not small or large <= small * _WIDEST_RATIO, "Relu would round away values near its smaller bound")
        above = s.op("Relu", s.op("Sub", high - low, below))
    return s.op("Add", above, low) if low else above


def _gelu(s: Site, x: Value, inner: Value) -> Value:
    return s.op("Mul", s.op("Mul", x, 0.5), s.op("Add", inner, 1.0))


def gelu_by_erf(s: Site, x: Value | None = None) -> Value:
    x = s.x if x is None else x
    return _gelu(s, x, s.op("Erf", s.op("Mul", x, math.sqrt(0.5))))


def _tanh_of_cubic(s: Site, x: Value, linear: float, cubic: float) -> Value:
    return s.op("Tanh", s.op("Mul", x, s.op("Add", s.op("Mul", s.op("Mul", x, x), cubic), linear)))


def gelu_by_tanh(s: Site, x: Value | None = None) -> Value:
    """Compute the tanh form of Hendrycks and Gimpel, "Gaussian Error Linear Units" (2016)."""
    x = s.x if x is None else x
    return _gelu(s, x, _tanh_of_cubic(s, x, math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)))


def _erf_by_tanh(s: Site) -> Value:
    """Approximate Erf by the curve in Gelu's tanh form, with x scaled by the square root of 2."""
    return _tanh_of_cubic(s, s.x, 2 / math.sqrt(math.pi), 0.044715 * 4 / math.sqrt(math.pi))


def _quick_gelu(s: Site) -> Value:
    return s.op("Mul", s.x, s.op("Sigmoid", s.op("Mul", s.x, s.attributes.get("alpha", 1.702))))


RULES = (
    built_in("hardsigmoid-by-clip", "HardSigmoid", "Mul Add Clip", _hard_sigmoid),
    built_in("softplus-by-exp", "Softplus", "Abs Neg Exp Add Log Relu", _softplus),
    built_in("prelu-by-relu", "PRelu", "Relu Neg Mul Sub", _prelu),
    built_in("leakyrelu-by-prelu", "LeakyRelu", "PRelu", lambda s: s.op("PRelu", s.x, s.attributes["alpha"])),
    built_in("leakyrelu-by-max", "LeakyRelu", "Mul Max", _leaky_relu_by_max),
    built_in("elu-by-min", "Elu", "Min Exp Sub Mul Relu Add", _elu),
    built_in("relu-by-clip", "Relu", "Clip", lambda s: s.op("Clip", s.x, min=0.0, max=math.inf)),
    built_in("clip-by-min-max", "Clip", "Max Min", _clip_by_min_max),
    built_in("clip-by-relu", "Clip", "Sub Relu", _clip_by_relu),
    built_in("gelu-by-erf", "Gelu", "Mul Erf Add", gelu_by_erf, lambda n: n.attributes.get("approximate") != "tanh"),
    built_in("gelu-by-tanh", "Gelu", "Mul Add Tanh", gelu_by_tanh, lambda n: n.attributes.get("approximate") == "tanh"),
    built_in("gelu-by-erf", "com.microsoft:Gelu", "Mul Erf Add", gelu_by_erf),
    built_in("quickgelu-by-sigmoid", "com.microsoft:QuickGelu", "Mul Sigmoid", _quick_gelu),
    # Inside a Gelu the curve's error is 4.8e-4. Alone it is 3.6e-4.
    built_in("erf-by-tanh", "Erf", "Mul Add Tanh", _erf_by_tanh, max_error=4.8e-4),
)
