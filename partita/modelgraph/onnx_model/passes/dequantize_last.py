"""Rearranges a quantized weight before it is dequantized, where the model does so after.

The values are the same. The DequantizeLinear is then next to its reader, so the two can be a quantized unit, and the
weight stays quantized on a device that lacks the Transpose.
"""

import math
from collections import Counter
from dataclasses import replace

from onnx import NodeProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.runtime_inference import has_kernel
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.typed_model import TypedModel

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Slice", "Split", "Gather", "Tile", "Expand")
REARRANGING = ("Transpose", *_RESHAPES, *_SELECTIONS)
"""The operators whose results hold only values of their first input."""
_ONE_SCALE = -1
"""Stands for the axis where the whole tensor has one scale."""


def dequantize_last(model: TypedModel) -> TypedModel:
    """Move the DequantizeLinear of each weight past the nodes that rearrange the weight.

    It stays where the scales would not lie along one axis afterwards, or where onnxruntime can't rearrange the
    integers.

    Requires: `simplify` has removed the copies that exporters put between such nodes.
    Ensures: every tensor that the model had keeps its name and value, if it is still read. The shapes are up to date.
    """
    if not any(node.op in DEQUANTIZE for node in model.shapes.weight_nodes):
        return model
    main, infos, weight_nodes = model.graph, dict(model.shapes.infos), set(model.shapes.weight_nodes)
    scope = replace(model.shapes, infos=infos, weight_nodes=weight_nodes)
    tensors = ir.Names(ir.tensor_names(main))
    node_names = ir.Names([*(node.name for node in main.nodes), *model.removed])
    readers = Counter([*main.outputs, *(name for node in main.nodes for name in node.reads)])
    dequantizers: dict[str, ir.Node] = {}
    nodes: dict[ir.Node, None] = {}
    for node in main.nodes:
        source = dequantizers.get(node.inputs[0]) if node in weight_nodes and node.inputs else None
        axis = _axis_after(source, node, scope) if source else None
        new = [node]
        if source and axis is not None:
            integers = {name: tensors.fresh(f"{name}_quantized") for name in node.outputs if name}
            moved = renamed(node.proto, {**integers, node.inputs[0]: source.inputs[0]})
            if has_kernel(moved, infos, scope.opsets[""]):
                new = [ir.read_node(moved, node.name, node.origins)]
                readers[node.inputs[0]] -= 1
                for name, quantized in integers.items():
                    infos[quantized] = TensorInfo(infos[source.inputs[0]].dtype, infos[name].shape, constant=True)
                    proto = _dequantize_node(source.proto, quantized, name, axis)
                    if not readers[node.inputs[0]] and source in nodes:
                        del nodes[source]
                        new.append(ir.read_node(proto, source.name, source.origins))
                    else:
                        new.append(ir.read_node(proto, node_names.fresh(source.name), source.user_names))
                weight_nodes.update(new)
        nodes |= dict.fromkeys(new)
        dequantizers |= {each.outputs[0]: each for each in new if each.op in DEQUANTIZE and each in weight_nodes}
    weight_nodes.intersection_update(nodes)
    scope.graph = replace(main, nodes=list(nodes))
    return model.with_shapes(scope)


def _axis_after(source: ir.Node, node: ir.Node, scope: Scope) -> int | None:
    """Return the axis of `node`'s result that the scales would lie along. None if the two can't change places."""
    if node.op not in REARRANGING or source.attribute("block_size"):
        return None
    before, scales = (scope.infos[name].static_shape for name in source.inputs[:2])
    if scales in ((), (1,)):
        return _ONE_SCALE
    after = scope.infos[node.outputs[0]].static_shape if node.outputs[0] else None
    if not before or not after or node.op in _SELECTIONS:
        return None
    axis = source.attribute("axis", 1) % len(before)
    if node.op == "Transpose":
        order = node.attribute("perm", list(reversed(range(len(before)))))
        return order.index(axis) if axis in order else None
    place = (math.prod(before[:axis]), before[axis])
    return next((new for new, size in enumerate(after) if (math.prod(after[:new]), size) == place), None)


def _dequantize_node(source: NodeProto, quantized: str, result: str, axis: int) -> NodeProto:
    node = helper.make_node(source.op_type, [quantized, *source.input[1:]], [result], domain=source.domain or None)
    node.attribute.extend(attribute for attribute in source.attribute if attribute.name != "axis")
    if axis != _ONE_SCALE:
        node.attribute.append(helper.make_attribute("axis", axis))
    return node
