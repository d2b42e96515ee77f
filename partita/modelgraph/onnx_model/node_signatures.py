"""Computes a node's signature: a hash of all that a provider may judge the node by.

It leaves out what a new export or more training would change, such as names and weights. Devices files store
signatures, so a change here makes their users probe again.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from onnx import AttributeProto, NodeProto

from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo

_MAX_SETTING_ELEMENTS = 64
"""A larger constant counts as a weight, whose values providers are taken not to look at."""
_MAX_LABEL_LENGTH = 40


def signature_of(node: Node, proto: NodeProto, model: ir.Model, infos: Mapping[str, TensorInfo]) -> str:
    """Return the node's signature, such as "Conv-3f2a9c01d4e5b678"."""
    form = [
        _form(node),
        model.opsets.get(node.op.rpartition(":")[0]),
        [_setting_value(node, position, model, infos) for position in range(len(node.operands))],
        [(each.name, each.t.data_type, list(each.t.dims)) for each in proto.attribute if _is_tensor(each)],
        sorted(member.op for member in node.members),
        [_form(inner) for inner in node.body],
        list(operators_in([proto], model)),
    ]
    label = "".join(filter(str.isalnum, node.op.rpartition(":")[2]))[:_MAX_LABEL_LENGTH]
    return f"{label}-{short_hash(form)}"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def operators_in(nodes: list[NodeProto], model: ir.Model) -> Iterator[str]:
    """Yield the nodes' operators, and those in their bodies and in the functions that they call."""
    groups: list[Iterable[NodeProto]] = [nodes, *(function.node for function in model.called_functions(nodes))]
    return (ir.qualified(node.domain, node.op_type) for group in groups for node in nested_nodes(group))


def _form(node: Node) -> object:
    # Calibrating again changes every scale, but not which tensors share one.
    scales = [tensor and (tensor.scale, tensor.zero_point) for tensor in (*node.operands, *node.results)]
    first = {scale: position for position, scale in reversed(list(enumerate(scales)))}
    return [
        node.op,
        dict(node.attributes),
        [tensor and _type(tensor) for tensor in node.operands],
        [tensor and _type(tensor) for tensor in node.results],
        [first[scale] for scale in scales],
    ]


def _type(tensor: Tensor) -> object:
    """Describe a tensor. The names of open sizes are left out, since exporters make them up."""
    shape = tensor.shape and [size if isinstance(size, int) else None for size in tensor.shape]
    quantization = None if tensor.scale is None else (tensor.quantized_axis, bool(np.any(tensor.zero_point or 0)))
    return [tensor.kind, tensor.dtype, shape, tensor.constant, quantization]


def _setting_value(node: Node, position: int, model: ir.Model, infos: Mapping[str, TensorInfo]) -> str | None:
    """Return the text of a constant input that is a setting or a single number. None for any other input."""
    tensor = node.operands[position]
    if not (tensor and tensor.constant and tensor.is_static) or tensor.scale or node.op in QUANTIZE + DEQUANTIZE:
        return None
    # A bias stays a weight where it isn't counted as data.
    is_weight = position in node.data_operands or (bool(node.members) and position == 2 and "Conv" in node.op)
    if math.prod(tensor.assumed_shape or ()) > (1 if is_weight else _MAX_SETTING_ELEMENTS):
        return None
    known = infos[tensor.name].numbers
    value = model.constant_value(tensor.name) if known is None else known
    return None if value is None else repr(value.tolist())


def _is_tensor(attribute: AttributeProto) -> bool:
    return bool(attribute.type == AttributeProto.TENSOR)
