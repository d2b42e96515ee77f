"""Rules that take apart the operators which onnxruntime's optimizer fuses."""

from typing import Any

from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.rules.activations import gelu_by_erf, gelu_by_tanh
from partita.rewrites.rules.normalizations import normalized_last_axis
from partita.rewrites.site import Site

# What FusedConv's `activation_params` are, in order.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}


def _without_activation(s: Site) -> dict[str, Any]:
    return {name: value for name, value in s.attributes.items() if not name.startswith("activation")}


def _plus_input(s: Site, value: Value, position: int) -> Value:
    """Add the node's input at that position to `value`, if the node has that input."""
    term = s.optional(position)
    return value if term is None else s.op("Add", value, term)


def _conv(s: Site) -> Value:
    result = _plus_input(s, s.op("Conv", s.x, s.input(1), s.optional(2), **_without_activation(s)), 3)
    activation = s.attributes.get("activation", "")
    settings = dict(zip(_PARAMETERS.get(activation, ()), s.attributes.get("activation_params", ()), strict=False))
    return s.op(activation, result, **settings) if activation else result


def _gemm(s: Site) -> Value:
    result = s.op("Gemm", s.x, s.input(1), s.optional(2), **_without_activation(s))
    pairs = (name.partition("activation_") for name in s.attributes)
    settings = {name: s.attributes[prefix + name] for _, prefix, name in pairs if prefix}
    return s.op(activation, result, **settings) if (activation := s.attributes.get("activation")) else result


def _matmul(s: Site) -> Value:
    def operand(position: int, letter: str) -> Value:
        tensor = s.input(position)
        moves_batch, swaps = (s.attributes.get(flag + letter) for flag in ("transBatch", "trans"))
        if not (moves_batch or swaps) or len(s.shape(tensor)) < 2:
            return tensor
        order = list(range(len(s.shape(tensor))))
        if moves_batch:
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order[-2:] = order[-1], order[-2]
        return s.op("Transpose", tensor, perm=order)

    product = s.op("MatMul", operand(0, "A"), operand(1, "B"))
    return product if (alpha := s.attributes.get("alpha", 1)) == 1 else s.op("Mul", product, alpha)


def _skip_layer(s: Site) -> list[Value | None]:
    total = _plus_input(s, s.op("Add", s.x, s.input(1)), 4)
    if s.opset >= 17:
        epsilon = s.attributes.get("epsilon", 1e-12)
        return [s.op("LayerNormalization", total, s.input(2), s.optional(3), epsilon=epsilon), None, None, total]
    return [_plus_input(s, s.op("Mul", normalized_last_axis(s, total, True), s.input(2)), 3), None, None, total]


def _skip_root_mean_square(s: Site) -> list[Value | None]:
    total = _plus_input(s, s.op("Add", s.x, s.input(1)), 3)
    return [s.op("Mul", normalized_last_axis(s, total, False), s.input(2)), None, None, total]


_UNFUSED = {
    "FusedConv": ("Conv Relu", _conv),
    "FusedGemm": ("Gemm Relu", _gemm),
    "FusedMatMul": ("Transpose MatMul Mul", _matmul),
    "BiasGelu": ("Add Mul Erf", lambda s: gelu_by_erf(s, _plus_input(s, s.x, 1))),
    "FastGelu": ("Add Mul Tanh", lambda s: gelu_by_tanh(s, _plus_input(s, s.x, 1))),
    "SkipLayerNormalization": ("Add LayerNormalization", _skip_layer),
    "SkipSimplifiedLayerNormalization": ("Add Mul ReduceMean Sqrt Div", _skip_root_mean_square),
}

RULES = tuple(built_in(f"unfuse-{op.lower()}", f"com.microsoft:{op}", *way) for op, way in _UNFUSED.items())
