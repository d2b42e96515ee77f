"""Counts a node's arithmetic and memory traffic under the assumed shapes. A multiply-add is two FLOPs."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from partita.modelgraph.graph import Tensor
from partita.modelgraph.onnx_model.shapes.size_estimates import new_tokens

Tensors = Sequence[Tensor | None]

_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "ExpandDims"})
_SHAPE_READERS = frozenset({"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"})
_PARTIAL_READERS = frozenset(
    {"Gather", "GatherElements", "GatherND", "Slice"} | {"GatherBlockQuantized", "GatherPacked", "TorchEmbedding"}
)
_RECURRENT = ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM", "AttnLSTM")
_MATRIX = re.compile(r"(.+_)?(weights?|b|w)")
_COPIES = (
    _VIEWS
    | _PARTIAL_READERS
    | {"Shape", "Size", "Transpose", "Concat", "Split", "Pad", "Tile", "Expand", "ConstantOfShape"}
    | {"DepthToSpace", "SpaceToDepth", "ReorderInput", "ReorderOutput"}
)
# Operations for each element, where that is not one. A transcendental function counts as one.
_PER_ELEMENT = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Gelu", "FastGelu", "BiasGelu", "Mish", "HardSwish"), 5),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization", "SkipLayerNormalization"), 8),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"), 4),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "RotaryEmbedding", "QuantizeLinear", "DynamicQuantizeLinear"), 3),
    **dict.fromkeys(("BatchNormalization", "DequantizeLinear"), 2),
}


class _Operation(NamedTuple):
    """A node, as the functions that count FLOPs see it."""

    names: Sequence[str]
    """The operands' names in the schema, in lower case."""
    operands: Tensors
    results: Tensors
    attributes: Mapping[str, Any]

    def shape(self, position: int) -> tuple[int, ...]:
        return _shape(self.operands[position] if position < len(self.operands) else None)

    def named(self, *names: str) -> Tensor | None:
        """Return the first operand that has one of these names."""
        return next(
            (each for name, each in zip(self.names, self.operands, strict=False) if each and name in names), None
        )

    @property
    def rows(self) -> int:
        return math.prod(self.shape(0)[:-1])

    @property
    def output_elements(self) -> int:
        return _elements(self.results[0])


def _shape(tensor: Tensor | None) -> tuple[int, ...]:
    return (tensor and tensor.assumed_shape) or ()


def _elements(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    return tensor.bytes // 4 if tensor.assumed_shape is None else math.prod(tensor.assumed_shape)


def _conv(operation: _Operation) -> float:
    """Count a multiply-add for each output and kernel element. In any layout, a kernel's first axis is the outputs'."""
    kernel = _shape(operation.named("w", "weight"))
    return operation.output_elements * (2 * math.prod(kernel) // kernel[0] + bool(operation.named("b", "bias")))


def _conv_transpose(operation: _Operation) -> float:
    return 2 * math.prod(operation.shape(0)) * math.prod(operation.shape(1)[1:]) + operation.output_elements * bool(
        operation.named("b")
    )


def _matmul(operation: _Operation) -> float:
    shape = operation.shape(0)
    if not shape:
        return 2 * operation.output_elements * operation.shape(1)[-2:][0]
    rows_axis = 0 if operation.attributes.get("transBatchA") else -2
    return (
        2
        * operation.output_elements
        * shape[rows_axis if operation.attributes.get("transA") and len(shape) > 1 else -1]
    )


def _gemm(operation: _Operation) -> float:
    return _matmul(operation) + operation.output_elements * bool(operation.named("c", "bias"))


def _einsum(operation: _Operation) -> float:
    """Count one multiply-add for each combination of the indices."""
    sizes: dict[str, int] = {}
    for position, term in enumerate(operation.attributes["equation"].replace(" ", "").partition("->")[0].split(",")):
        shape = operation.shape(position)
        before, _, after = term.partition("...")
        broadcast = [str(axis) for axis in range(len(shape) - len(before) - len(after), 0, -1)]
        for label, size in zip([*before, *broadcast, *after], shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return min(len(operation.operands), 2) * math.prod(sizes.values())


def _recurrent(operation: _Operation) -> float:
    """Count a product with all of W and R, which hold both directions, for each step of each sequence."""
    return 2 * math.prod(operation.shape(0)[:2]) * (math.prod(operation.shape(1)) + math.prod(operation.shape(2)))


def _projections(operation: _Operation) -> float:
    """Count the product of each row with each matrix. A mixture of experts routes a row to only `k` of them."""
    pairs = zip(operation.names, operation.operands, strict=True)
    matrices = [
        each for name, each in pairs if _MATRIX.fullmatch(name) and "router" not in name and "scale" not in name
    ]
    total = 0.0
    for matrix in matrices:
        if matrix and len(shape := _shape(matrix)) > 1:
            bits = operation.attributes.get("expert_weight_bits") or operation.attributes.get("bits", 4)
            is_packed = matrix.dtype == "uint8" and not operation.named("weight_scale")
            share = operation.attributes.get("k", 1) / shape[0] if operation.named("router_probs") else 1
            total += math.prod(shape) * (8 / bits if is_packed else 1) * share
    return 2 * operation.rows * total


def _attention(operation: _Operation) -> float:
    """Count Q K^T and its product with V, and any projections before them. Packed sequences count as one."""
    key = _shape(operation.named("k", "key")) or operation.shape(0)
    past = _shape(operation.named("past", "past_key"))
    keys = (key[0] if len(key) == 2 else new_tokens(key)) + (past[-2] if past else 0)
    if present := _shape(
        operation.results[1] if operation.named("total_sequence_length") and operation.results[1:] else None
    ):
        keys = present[-2]
    return (
        _projections(operation)
        + 2 * keys * (_elements(operation.named("q")) or operation.output_elements)
        + 2 * keys * operation.output_elements
    )


def _classical(operation: _Operation) -> float:
    """Count a product with each coefficient or support vector, and a descent of each tree, for each row."""
    given = operation.attributes
    work: float = 2 * (len(given.get("coefficients", ())) + len(given.get("support_vectors", ())))
    if trees := len(given.get("tree_roots") or set(given.get("nodes_treeids", ()))):
        work += trees * math.log2(1 + len(given["nodes_featureids"]) / trees)
    return float(operation.rows * work or _elements(operation.operands[0]))


def _pool(operation: _Operation) -> float:
    return operation.output_elements * math.prod(operation.attributes["kernel_shape"])


def _fourier(operation: _Operation) -> float:
    """Count the usual 5 N log2(N) of a fast Fourier transform. A complex number is two elements of the output."""
    length = max(_shape(operation.results[0])[-2], 2)
    return 2.5 * operation.output_elements * math.log2(length)


# Each row has a pattern for the operator's name, a pattern for an input that its schema must have, and the counter.
# The first row that matches is used.
_FAMILIES: tuple[tuple[str, str, Callable[[_Operation], float]], ...] = (
    ("^ai.onnx.ml:", "x", _classical),
    ("RNN|GRU|LSTM", "r", _recurrent),
    ("ConvTranspose", "w", _conv_transpose),
    ("Conv", "w|weight", _conv),
    ("(?<!Linear)Attention$", "q|query|input", _attention),
    ("MoE|MatMul|Proj", "router_probs|.+_b|w", _projections),
    ("Gemm", "a|x", _gemm),
    ("MatMul|CDist", "a", _matmul),
    ("Pool", "x", _pool),
    ("^Einsum", "inputs", _einsum),
    ("^LRN", "x", lambda operation: operation.output_elements * (operation.attributes["size"] + 3)),
    ("^DFT|^STFT", "input|signal", _fourier),
)


@lru_cache(maxsize=4096)
def _counter(op: str, names: tuple[str, ...]) -> Callable[[_Operation], float] | None:
    for pattern, needed, counter in _FAMILIES:
        if re.search(pattern, op) and any(re.fullmatch(needed, name) for name in names):
            return counter
    return None


def _short(op: str) -> str:
    return op.removeprefix("com.microsoft:").removeprefix("com.microsoft.nchwc:")


def flops(op: str, names: tuple[str, ...], operands: Tensors, results: Tensors, attributes: Mapping[str, Any]) -> float:
    """Return a node's FLOPs. `names` are the operands' in the schema, in lower case; a custom operator has none."""
    short = _short(op)
    if short in _COPIES:
        return 0.0
    try:
        if counter := _counter(op, names):
            return max(0.0, float(counter(_Operation(names, operands, results, attributes))))
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError):
        pass  # A shape is unknown, or the node is malformed.
    per_element = _PER_ELEMENT.get(short.removeprefix("QLinear"), 1)
    return float(
        per_element
        * max(map(_elements, results if "Embed" in short and ":" in op else (*operands, *results)), default=0)
    )


def accessed_bytes(op: str, operands: Tensors, results: Tensors, attributes: Mapping[str, Any]) -> int:
    """Return the bytes that a node reads and writes. A view, such as a Reshape, touches none."""
    short = _short(op)
    if short in _VIEWS:
        return 0
    written = sum([tensor.bytes for tensor in results if tensor])
    if short in _SHAPE_READERS:
        return written
    read = sum({tensor.name: tensor.bytes for tensor in operands if tensor}.values())
    if short in _PARTIAL_READERS and operands and operands[0]:
        read -= max(0, operands[0].bytes - written)
    if "EmbedLayerNorm" in short:
        read -= sum(max(0, table.bytes - written) for table in operands if table)
    if "MoE" in short and len(routes := _shape(operands[1] if operands[1:] else None)) == 2 and routes[1]:
        # Only the experts that a row is routed to are read.
        idle = max(0.0, 1 - routes[0] * (k if isinstance(k := attributes.get("k"), int) else 1) / routes[1])
        read -= int(idle * sum(tensor.bytes for tensor in operands[2:] if tensor and tensor.constant))
    if short in _RECURRENT and len(operands) > 2 and operands[2] and len(shape := _shape(operands[0])) == 3:
        # The recurrent weights are read again at each step.
        read += operands[2].bytes * max(0, shape[1 if attributes.get("layout") else 0] - 1)
    return read + written
