"""How an operator's results scale when its inputs do.

If a node's inputs are multiplied by powers of 2^a and 2^b, for any integers a and b, its results are too. A `Degree`
says by which: Mul takes 2^a and 2^b and gives 2^(a+b), and Sqrt takes 2^2a and gives 2^a.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.onnx_model.dtypes import CODES, FLOATS


class Degree(NamedTuple):
    """The exponent of an input or a result, as a sum of multiples of the node's two exponents."""

    a: int = 0
    b: int = 0


_NONE, _A, _B, _PRODUCT, _SQUARE, _INVERSE = (Degree(*each) for each in ((), (1,), (0, 1), (1, 1), (2,), (-1,)))


@dataclass(frozen=True, slots=True)
class Homogeneity:
    """The degrees of a node's inputs and results, by position. Any that aren't listed can't be scaled."""

    inputs: tuple[Degree, ...] = ()
    results: tuple[Degree, ...] = ()
    is_transparent: bool = False
    """Whether it only moves, selects or adds values, so that its tensors may as well share one exponent."""
    epsilon: float | None = None
    """A normalization's epsilon attribute, which scales as the first input's square does."""

    def of_input(self, position: int) -> Degree:
        return self.inputs[position] if position < len(self.inputs) else _NONE

    def of_result(self, position: int) -> Degree:
        return self.results[position] if position < len(self.results) else _NONE


OPAQUE = Homogeneity()
"""For an operator such as Softmax, which needs its inputs' true values."""

MOVING = frozenset(
    {"Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"}
)
"""These copy values without looking at them."""
_TRANSPARENT = MOVING | (
    {"Abs", "Add", "Cast", "Clip", "LeakyRelu", "Max", "Mean", "Min", "Neg", "Pad", "Relu", "ScatterND", "Sub", "Sum"}
    | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin"}
)
# An attribute that holds a value in the tensor's own units, or that makes a product, rules out scaling.
_NEUTRAL_ATTRIBUTES: Mapping[str, Mapping[str, tuple[object, ...]]] = {
    "Clip": {"min": (0,), "max": ()},
    "Pad": {"value": (0,)},
    "Resize": {"extrapolation_value": (0,)},
    "ScatterND": {"reduction": ("none", "add", "max", "min")},
    "BatchNormalization": {"training_mode": (0,)},
}
_MAX_POWER = 4
"""The largest numerator and denominator of a Pow's exponent. Beyond it, one step of scale would span the whole type."""

# An epsilon here is the operator's default.
_BY_OPERATORS = {
    "Mul MatMul com.microsoft:FusedMatMul Conv ConvTranspose Gemm": Homogeneity((_A, _B, _PRODUCT), (_PRODUCT,)),
    "com.microsoft:MatMulNBits": Homogeneity((_A, _NONE, _NONE, _NONE, _NONE, _A), (_A,)),
    "Div": Homogeneity((_A, _B), (Degree(1, -1),)),
    "Reciprocal": Homogeneity((_A,), (_INVERSE,)),
    "Sqrt": Homogeneity((_SQUARE,), (_A,)),
    "ReduceSumSquare": Homogeneity((_A,), (_SQUARE,)),
    "CumSum PRelu ReduceL1 ReduceL2 ReduceSum Resize": Homogeneity((_A,), (_A,)),
    "CastLike": Homogeneity((_A, _B), (_A,)),
    "ArgMax ArgMin LpNormalization Shape Size": Homogeneity((_A,)),
    "LayerNormalization": Homogeneity((_A, _B, _B), (_B, _A, _INVERSE), epsilon=1e-5),
    "RMSNormalization SimplifiedLayerNormalization": Homogeneity((_A, _B), (_B, _INVERSE), epsilon=1e-5),
    "GroupNormalization InstanceNormalization": Homogeneity((_A, _B, _B), (_B,), epsilon=1e-5),
    "BatchNormalization": Homogeneity((_A, _B, _B, _A, _SQUARE), (_B,), epsilon=1e-5),
    "com.microsoft:SkipLayerNormalization": Homogeneity((_A, _A, _B, _B, _A), (_B, _A, _INVERSE, _A), epsilon=1e-12),
    "com.microsoft:SkipSimplifiedLayerNormalization": Homogeneity(
        (_A, _A, _B, _A), (_B, _A, _INVERSE, _A), epsilon=1e-12
    ),
}
_BY_OPERATOR = {op: each for ops, each in _BY_OPERATORS.items() for op in ops.split()}


def is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and CODES.get(tensor.dtype or "") in FLOATS


def homogeneity_of(node: Node) -> Homogeneity:
    neutral = _NEUTRAL_ATTRIBUTES.get(node.op, {})
    if any(name in node.attributes and node.attributes[name] not in values for name, values in neutral.items()):
        return OPAQUE
    if node.members or not any(map(is_float, node.operands)):
        return OPAQUE
    if node.op in _TRANSPARENT:
        inputs = tuple(_A if is_float(each) else _NONE for each in node.operands)
        return Homogeneity(inputs, (_A,) * (len(node.results) if node.op == "Split" else 1), is_transparent=True)
    if node.op == "Einsum" and len(node.operands) == 2:
        return _BY_OPERATOR["MatMul"]
    if node.op == "Pow":
        return _of_power(node.operands[1])
    own, epsilon = _BY_OPERATOR.get(node.op, OPAQUE), node.attributes.get("epsilon")
    return replace(own, epsilon=epsilon) if own.epsilon and isinstance(epsilon, float) else own


def _of_power(exponent: Tensor | None) -> Homogeneity:
    if exponent is None or exponent.value is None:
        return OPAQUE
    power = Fraction(exponent.value)
    if max(abs(power.numerator), power.denominator) > _MAX_POWER:
        return OPAQUE
    return Homogeneity((Degree(power.denominator),), (Degree(power.numerator),))
