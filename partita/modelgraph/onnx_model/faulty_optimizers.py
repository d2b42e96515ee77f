"""Finds the optimizers of onnxruntime that would crash on a model, or change its results.

Neither shows as an error, so they must be left out beforehand. Each is left out only of the models that it could harm.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from onnx import GraphProto, ModelProto, NodeProto, helper, shape_inference

from partita.modelgraph.onnx_model.files.weight_store import is_stored
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.modelgraph.onnx_model.shapes.einsum import result_sizes
from partita.modelgraph.onnx_model.shapes.schema_inference import ONNX_ERRORS
from partita.modelgraph.onnx_model.shapes.tensor_info import MAX_VALUE_SIZE

_Size: TypeAlias = int | str | None
_Shape: TypeAlias = tuple[_Size, ...]

_MATMULS = ("MatMul", "FusedMatMul")
# onnxruntime may remove a node, or move a Transpose past it, but not if it is one of these.
_KEEP_TRANSPOSES_APART = (*_MATMULS, "Conv", "Gemm", "LSTM", "GRU", "RNN")
_READ_SIZES = ("Shape", "Size")
# Shapes are inferred only for a model that has one of these.
_DEPEND_ON_SIZES = (*_READ_SIZES, "DequantizeLinear", "Expand")
# These may select nothing from a tensor that has elements.
_SELECTING = ("Compress", "NonZero", "Slice", "TopK")


@dataclass(frozen=True)
class _Graph:
    """The main graph or a body."""

    proto: GraphProto
    declared: MutableMapping[str, _Shape]
    """The shapes that it and the graphs around it declare."""
    inferred: MutableMapping[str, _Shape]
    opset: int
    empty_inputs: Collection[str]

    def nodes(self, *ops: str) -> list[NodeProto]:
        return [node for node in self.proto.node if node.op_type in ops]

    def shape(self, name: str) -> _Shape | None:
        declared = self.declared.get(name)
        return declared if _is_fixed(declared) else self.inferred.get(name, declared)

    def last_size(self, name: str) -> _Size:
        """The size of the last axis, which is 1 for a scalar, and None if it is unknown."""
        shape = self.shape(name)
        return None if shape is None else (1, *shape)[-1]

    def row_size(self, name: str) -> _Size:
        """The last size other than 1, along which a broadcasting kernel loops. None if it is unknown."""
        shape = self.shape(name)
        return None if shape is None else next((size for size in reversed(shape) if size != 1), 1)


def faulty_optimizers(model: ModelProto, empty_inputs: Collection[str] = ()) -> list[str]:
    """The names of the optimizers to leave out of this model, found in O(nodes + edges).

    `empty_inputs` has the inputs that will be fed a tensor with no elements.
    """
    is_sized = any(node.op_type in _DEPEND_ON_SIZES for node in nested_nodes(model.graph.node))
    inferred = _inferred(model) if is_sized else model.graph
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    graphs = list(_graphs(model.graph, inferred, _Graph(GraphProto(), {}, {}, opset, empty_inputs)))
    try:
        return [name for name, is_broken_by in _FAULTS.items() if any(map(is_broken_by, graphs))]
    except IndexError:
        # A node lacks an operand, so nothing can be told. onnxruntime names that node when it loads the model.
        return list(_FAULTS)


def _inferred(model: ModelProto) -> GraphProto:
    """The graph with the shapes that ONNX infers from its inputs, as onnxruntime does. No large weight is copied."""
    source, bare = model.graph, ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    graph = bare.graph
    graph.node.extend(source.node)
    graph.input.extend(source.input)
    for weight in source.initializer:
        if math.prod(weight.dims) <= MAX_VALUE_SIZE and not is_stored(weight):
            graph.initializer.append(weight)
        else:
            graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    unknown_to_onnx = {name for node in source.node if node.domain for name in node.output}
    graph.value_info.extend(each for each in (*source.value_info, *source.output) if each.name in unknown_to_onnx)
    try:
        return shape_inference.infer_shapes(bare, data_prop=True).graph
    except ONNX_ERRORS:
        return source


def _graphs(graph: GraphProto, inferred: GraphProto, outer: _Graph) -> Iterator[_Graph]:
    declared = ChainMap(_shapes(graph), outer.declared)
    own = replace(outer, proto=graph, declared=declared, inferred=ChainMap(_shapes(inferred), outer.inferred))
    yield own
    for bodies in zip(_bodies(graph), _bodies(inferred), strict=True):
        yield from _graphs(*bodies, own)


def _bodies(graph: GraphProto) -> list[GraphProto]:
    return [each.g for node in graph.node for each in node.attribute if each.HasField("g")]


def _shapes(graph: GraphProto) -> dict[str, _Shape]:
    types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
    shapes: dict[str, _Shape] = {
        name: tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in each.shape.dim)
        for name, each in types.items()
        if each.HasField("shape")
    }
    return shapes | {weight.name: tuple(weight.dims) for weight in graph.initializer}


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _is_fixed(shape: _Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _folds_untrusted_shape(graph: _Graph) -> bool:
    """Whether a Shape or Size could be replaced by inferred sizes that are not the kernel's."""
    read = [node.input[0] for node in graph.nodes(*_READ_SIZES)]
    if not read:
        return False
    # onnxruntime computes weights first, and so infers more of them than can be seen here.
    weights = {weight.name for weight in graph.proto.initializer}
    for node in graph.proto.node:
        if node.input and weights.issuperset(filter(None, node.input)):
            weights.update(node.output)
    is_fixed = {name: _is_fixed(graph.inferred.get(name)) for name in read}
    if _has_misinferred_node(graph) or any(name in weights and not is_fixed[name] for name in read):
        return True
    return any(is_fixed.values()) and any(_is_distrusted(graph, each.name) for each in graph.proto.output)


def _is_distrusted(graph: _Graph, output: str) -> bool:
    """Whether a piece declares none of an output's inferred sizes, as after a node that inference gets wrong."""
    declared, inferred = graph.declared.get(output), graph.inferred.get(output, ())
    return not any(size is not None for size in declared or ()) and any(isinstance(size, int) for size in inferred)


def _has_misinferred_node(graph: _Graph) -> bool:
    """Whether a node has a form whose inferred shape is known to differ from its kernel's.

    Before opset 11, inference skips negative axes, and mixes the shapes of an If's branches. It also takes a Squeeze of
    an empty list for no change, pads a dilated pool otherwise, and gives an Attention with an open bias a width of 0.
    And it takes a Concat's sizes from an empty weight, which the kernel skips, and an Einsum's from its first operand.
    """
    axes = [axis for node in graph.nodes("Squeeze", "Unsqueeze") for each in node.attribute for axis in each.ints]
    lists = [graph.shape(name) for node in graph.nodes("Squeeze") for name in node.input[1:]]
    empty_weights = {weight.name for weight in graph.proto.initializer if 0 in weight.dims and len(weight.dims) > 1}
    biases = [name for node in graph.nodes("Attention", "QAttention") if node.domain for name in node.input[2:3]]
    return (
        (graph.opset < 11 and (min(axes, default=0) < 0 or bool(graph.nodes("If"))))
        or (0,) in lists
        or any(empty_weights.intersection(node.input) for node in graph.nodes("Concat"))
        or any(map(_is_dilated_with_auto_pad, graph.nodes("AveragePool", "LpPool", "MaxPool")))
        or any(_may_broadcast_first(graph, node) for node in graph.nodes("Einsum"))
        or not all(_is_fixed(graph.shape(name)) for name in biases if name)
    )


def _may_broadcast_first(graph: _Graph, einsum: NodeProto) -> bool:
    """Whether a letter of the result has the size 1 where it first appears, and may be larger in another operand."""
    equation = next((each.s.decode(errors="replace") for each in einsum.attribute if each.name == "equation"), "")
    try:
        letters = result_sizes(equation, (graph.shape(name) or () for name in einsum.input))
    except LookupError:
        return False
    pairs = (zip(first[::-1], other[::-1], strict=False) for first, *others in letters for other in others)
    return any(size == 1 != later for pair in pairs for size, later in pair)


def _is_dilated_with_auto_pad(pool: NodeProto) -> bool:
    attributes = _attributes(pool)
    return attributes.get("auto_pad") in (b"SAME_LOWER", b"SAME_UPPER") and max(attributes.get("dilations") or [1]) > 1


def _quantizes_twice(graph: _Graph) -> bool:
    """Whether two quantizations could be in a row. Merged into one, they get another scale."""
    return len(graph.nodes("QuantizeLinear")) > 1


def _breaks_quantization_moves(graph: _Graph) -> bool:
    """Whether moving a quantization along the graph could change a result.

    Before a MaxPool, it makes the indices point at other, equal values. And without a zero point, it becomes uint8.
    """
    if graph.nodes("QuantizeLinear") and any(any(node.output[1:]) for node in graph.nodes("MaxPool")):
        return True
    weights = {weight.name for weight in graph.proto.initializer}
    return any(not any(node.input[2:]) and node.input[0] not in weights for node in graph.nodes("DequantizeLinear"))


def _breaks_transpose_moves(graph: _Graph) -> bool:
    """Whether moving a Transpose could change a result. Past a Pad with `axes`, it would reorder the pads wrongly."""
    pads_axes = bool(graph.nodes("Transpose")) and any(any(node.input[3:]) for node in graph.nodes("Pad"))
    return pads_axes or _quantizes_an_output(graph)


def _quantizes_an_output(graph: _Graph) -> bool:
    """Whether a Transpose reads an output. A quantization after the Transpose is then applied to the output too."""
    outputs = {each.name for each in graph.proto.output}
    outputs |= {node.input[0] for node in graph.nodes("Cast", "Dropout", "Identity") if node.output[0] in outputs}
    return bool(graph.nodes("QuantizeLinear")) and any(node.input[0] in outputs for node in graph.nodes("Transpose"))


def _pools_to_nothing(graph: _Graph) -> bool:
    """Whether a pool's window is larger than its image, so that the kernel for blocked channels divides by zero."""
    return any(0 in (graph.shape(node.output[0]) or ()) for node in graph.nodes("AveragePool", "MaxPool"))


def _has_float_weights_among_integers(graph: _Graph) -> bool:
    """Whether an operator has quantized data and float weights, which onnxruntime would round to 8 bits."""
    dequantized = {node.output[0] for node in graph.nodes("DequantizeLinear")}
    products = graph.nodes("Conv", "ConvTranspose", "Gemm")
    return any(node.input[0] in dequantized and dequantized.isdisjoint(node.input[1:2]) for node in products)


def _may_drop_out(graph: _Graph) -> bool:
    """Whether a Dropout has a training mode. It would be removed even where that is true."""
    return any(any(node.input[2:]) for node in graph.nodes("Dropout"))


def _expands_to_nothing(graph: _Graph) -> bool:
    """Whether an Expand may turn a size of 1 into 0, which is taken for no change."""
    shapes = [graph.shape(node.output[0]) for node in graph.nodes("Expand")]
    return any(not _is_fixed(shape) or 0 in (shape or ()) for shape in shapes)


def _breaks_integer_kernels(graph: _Graph) -> bool:
    return _has_data_with_many_scales(graph) or _has_empty_quantized_rows(graph) or _averages_past_the_edge(graph)


def _averages_past_the_edge(graph: _Graph) -> bool:
    """Whether a quantized AveragePool's last window may pass its padding. The integer kernel counts that part too."""
    pools = map(_attributes, graph.nodes("AveragePool") if graph.nodes("DequantizeLinear") else ())
    return any(pool.get("ceil_mode") and pool.get("count_include_pad") for pool in pools)


def _has_data_with_many_scales(graph: _Graph) -> bool:
    """Whether a tensor that is no weight has a scale for each channel. Kernels are fused that take only one."""
    weights = {weight.name for weight in graph.proto.initializer}
    fed = {each.name for each in graph.proto.input} - weights
    nodes = [node for node in graph.nodes("QuantizeLinear") if node.input[0] not in weights]
    nodes += [node for node in graph.nodes("DequantizeLinear") if node.input[0] in fed]
    return any(graph.last_size(scale) != 1 for node in nodes for scale in node.input[1:2] if graph.shape(scale))


def _has_empty_quantized_rows(graph: _Graph) -> bool:
    """Whether a quantized operator may get an operand whose rows are empty.

    QLinearAdd and QLinearMul then crash, and the quantized products leave out their zero point or their bias.
    """
    dequantized = {node.output[0] for node in graph.nodes("DequantizeLinear")}
    if not dequantized:
        return False
    emptied, fed_empty = _possibly_empty(graph)
    for node in graph.nodes("Add", "Mul", "MatMul", "Gemm", "Conv", "GlobalAveragePool"):
        for name in node.input[:2] if dequantized.intersection(node.input) else ():
            may_be_empty = node.op_type != "Conv" and (name in emptied or name in fed_empty)
            is_open = node.op_type == "Gemm" or not isinstance(graph.row_size(name), int)
            if 0 in (graph.shape(name) or ()) or (may_be_empty and is_open):
                return True
    return False


def _possibly_empty(graph: _Graph) -> tuple[set[str], set[str]]:
    """The tensors whose rows a selection may have emptied, and those that an empty input may have."""
    given = {size for each in graph.proto.input for size in graph.shape(each.name) or () if isinstance(size, str)}
    emptied, fed_empty = set[str](), set(graph.empty_inputs)
    for node in graph.proto.node:
        # A cache that starts empty is joined to the new rows.
        reaches = all if node.op_type == "Concat" else any
        if node.op_type not in _READ_SIZES and reaches(name in fed_empty for name in node.input):
            fed_empty.update(filter(None, node.output))
        for name in filter(None, node.output):
            size = graph.row_size(name)
            # A Conv fails before it gives an empty image.
            if isinstance(size, int) or size in given or node.op_type == "Conv":
                continue
            selects = node.op_type in _SELECTING and size != graph.row_size(node.input[0])
            if selects or reaches(operand in emptied for operand in node.input):
                emptied.add(name)
    return emptied, fed_empty


def _breaks_transpose_fusion(graph: _Graph) -> bool:
    """Whether a MatMul has one of the two forms that the fusion with a Transpose gets wrong.

    With a vector on the right, the fused kernel gives wrong numbers. And where the Transpose moves the first axis, and
    the operands differ in rank, the fusion gives up half way if a Cast lies between, and the next optimizer crashes.
    onnxruntime adds such Casts to a float16 model by itself.
    """
    if not graph.nodes("Transpose"):
        return False
    ranks = {name: len(shape) for name, shape in graph.declared.items()}
    first_axis_moved: set[str] = set()
    for node in graph.proto.node:
        follows_one = not first_axis_moved.isdisjoint(node.input)
        if node.op_type in _MATMULS and len(node.input) == 2:
            left, right = (ranks.get(name) for name in node.input)
            if right == 1 or (follows_one and (left != right or left is None)):
                return True
        if _moves_first_axis(node, ranks) or (follows_one and not _ends_transpose(node, ranks)):
            first_axis_moved.update(node.output)
    return False


def _moves_first_axis(node: NodeProto, ranks: Mapping[str, int]) -> bool:
    """Whether it is a Transpose of over two axes that moves the first. Without `perm`, it reverses the axes."""
    if node.op_type != "Transpose":
        return False
    perm = next((each.ints for each in node.attribute if each.name == "perm"), None)
    return ranks.get(node.input[0], 3) > 2 if perm is None else len(perm) > 2 and perm[0] != 0


def _ends_transpose(node: NodeProto, ranks: Mapping[str, int]) -> bool:
    """Whether a Transpose before the node can't end up right before one of its readers."""
    if node.op_type == "Reshape":
        before, after = ranks.get(node.input[0]), ranks.get(node.output[0])
        return before is not None and after is not None and before != after
    return node.op_type in _KEEP_TRANSPOSES_APART


_FAULTS: dict[str, Callable[[_Graph], bool]] = {
    "ConstantFolding": _folds_untrusted_shape,
    "DoubleQDQPairsRemover": _quantizes_twice,
    "EliminateDropout": _may_drop_out,
    "ExpandElimination": _expands_to_nothing,
    "MatmulTransposeFusion": _breaks_transpose_fusion,
    "NchwcTransformer": _pools_to_nothing,
    "QDQPropagationTransformer": _breaks_quantization_moves,
    "QDQSelectorActionTransformer": _breaks_integer_kernels,
    "ReshapeFusion": _has_misinferred_node,
    "TransposeOptimizer": _breaks_transpose_moves,
    "TransposeOptimizer_CPUExecutionProvider": _breaks_transpose_moves,
    "WeightBiasQuantization": _has_float_weights_among_integers,
}
