"""How much arithmetic and memory traffic a node takes, under the assumed shapes. A multiply-add is two FLOPs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from partita.modelgraph.graph import Tensor

Tensors = Sequence[Tensor | None]

_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"})
_SHAPE_READERS = frozenset({"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"})
_PARTIAL_READERS = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "GatherBlockQuantized"})
_RECURRENT = ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM")
_COPIES = (
    _VIEWS
    | _PARTIAL_READERS
    | {"Shape", "Size", "Transpose", "Concat", "Split", "Pad", "Tile", "Expand", "ConstantOfShape"}
    | {"DepthToSpace", "SpaceToDepth"}
)
# Operations for each element, where that is not one. A transcendental function counts as one.
_PER_ELEMENT = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Gelu", "FastGelu", "BiasGelu", "Mish", "HardSwish"), 5),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization", "SkipLayerNormalization"), 8),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"), 4),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "RotaryEmbedding", "QuantizeLinear", "DynamicQuantizeLinear"), 3),
    **dict.fromkeys(("BatchNormalization", "DequantizeLinear"), 2),
}


class _Call(NamedTuple):
    operands: Tensors
    results: Tensors
    attributes: Mapping[str, Any]

    def shape(self, position: int) -> tuple[int, ...]:
        return _shape(self.operands[position] if position < len(self.operands) else None)

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    @property
    def made(self) -> int:
        return _elements(self.results[0])


def _shape(tensor: Tensor | None) -> tuple[int, ...]:
    return (tensor and tensor.assumed_shape) or ()


def _elements(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    return tensor.bytes // 4 if tensor.assumed_shape is None else math.prod(tensor.assumed_shape)


def _conv(weights: int, bias: int) -> Callable[[_Call], float]:
    return lambda call: call.made * (2 * math.prod(call.shape(weights)[1:]) + call.has(bias))


def _conv_transpose(call: _Call) -> float:
    return 2 * math.prod(call.shape(0)) * math.prod(call.shape(1)[1:]) + call.made * call.has(2)


def _matmul(call: _Call) -> float:
    shape = call.shape(0)
    if not shape:
        return 2 * call.made * call.shape(1)[-2:][0]
    return 2 * call.made * shape[-2 if call.attributes.get("transA") and len(shape) > 1 else -1]


def _gemm(call: _Call) -> float:
    return _matmul(call) + call.made * call.has(2)


def _einsum(call: _Call) -> float:
    """One multiply-add for each combination of the indices."""
    sizes: dict[str, int] = {}
    for position, term in enumerate(call.attributes["equation"].replace(" ", "").partition("->")[0].split(",")):
        shape = call.shape(position)
        before, _, after = term.partition("...")
        broadcast = [str(axis) for axis in range(len(shape) - len(before) - len(after), 0, -1)]
        for label, size in zip([*before, *broadcast, *after], shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return min(len(call.operands), 2) * math.prod(sizes.values())


def _recurrent(call: _Call) -> float:
    """Each step of each sequence multiplies by all of W and R, which hold both directions."""
    return 2 * math.prod(call.shape(0)[:2]) * (math.prod(call.shape(1)) + math.prod(call.shape(2)))


def _attention(call: _Call) -> float:
    """Q K^T and its product with V. Four-dimensional or not, axis -2 is the sequence."""
    keys = call.shape(1)[-2] + (call.shape(4)[-2] if call.has(4) else 0)
    return 2 * keys * (math.prod(call.shape(0)) + call.made)


def _projecting_attention(call: _Call) -> float:
    projection = 2 * math.prod(call.shape(0)) * call.shape(1)[-1]
    return projection + 4 * call.shape(0)[1] * call.made


def _cached_attention(past: int) -> Callable[[_Call], float]:
    def count(call: _Call) -> float:
        key = call.shape(1) or call.shape(0)
        return 4 * call.made * (key[2 if len(key) == 4 else 1] + (call.shape(past)[-2] if call.has(past) else 0))

    return count


def _pool(call: _Call) -> float:
    return call.made * math.prod(call.attributes["kernel_shape"])


def _fourier(call: _Call) -> float:
    length = max(_shape(call.results[0])[-2], 2)
    return 2.5 * call.made * math.log2(length)


_COUNTERS: dict[str, Callable[[_Call], float]] = {
    **dict.fromkeys(("Conv", "FusedConv"), _conv(1, 2)),
    "ConvInteger": _conv(1, 4),
    "DeformConv": _conv(1, 3),
    "QLinearConv": _conv(3, 8),
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul", "FusedMatMul", "MatMulNBits", "QGemm"), _matmul),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulBnb4", "MatMulInteger16"), _matmul),
    **dict.fromkeys(("Gemm", "FusedGemm"), _gemm),
    "Einsum": _einsum,
    **dict.fromkeys(_RECURRENT, _recurrent),
    "Attention": _attention,
    **dict.fromkeys(("com.microsoft:Attention", "QAttention"), _projecting_attention),
    "MultiHeadAttention": _cached_attention(6),
    "GroupQueryAttention": _cached_attention(3),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool", "QLinearAveragePool"), _pool),
    "LRN": lambda call: call.made * (call.attributes["size"] + 3),
    **dict.fromkeys(("DFT", "STFT"), _fourier),
}


def flops(op: str, operands: Tensors, results: Tensors, attributes: Mapping[str, Any]) -> float:
    short = op.removeprefix("com.microsoft:")
    if short in _COPIES:
        return 0.0
    try:
        if counter := _COUNTERS.get(op) or _COUNTERS.get(short):
            return max(0.0, float(counter(_Call(operands, results, attributes))))
    except (LookupError, ValueError, TypeError, AttributeError):
        pass  # A shape is unknown, or the node is malformed.
    return float(_PER_ELEMENT.get(short, 1) * max(map(_elements, (*operands, *results)), default=0))


def accessed_bytes(op: str, operands: Tensors, results: Tensors, attributes: Mapping[str, Any]) -> int:
    short = op.removeprefix("com.microsoft:")
    if short in _VIEWS:
        return 0
    written = sum([tensor.bytes for tensor in results if tensor])
    if short in _SHAPE_READERS:
        return written
    read = sum({tensor.name: tensor.bytes for tensor in operands if tensor}.values())
    if short in _PARTIAL_READERS and operands and operands[0]:
        read -= max(0, operands[0].bytes - written)
    if short in _RECURRENT and len(operands) > 2 and operands[2] and len(shape := _shape(operands[0])) == 3:
        # The recurrent weights are read again at each step.
        read += operands[2].bytes * max(0, shape[1 if attributes.get("layout") else 0] - 1)
    return read + written
