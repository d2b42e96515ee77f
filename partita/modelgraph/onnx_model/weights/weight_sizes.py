"""Measures the computed weights whose size depends on values, since a memory limit can't rest on a guess."""

import math
from contextlib import suppress

from partita.basics.errors import InputError
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.lone_node import MAX_TRIED_ELEMENTS
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.weights.weight_values import WeightValues


def measured_weights(model: ir.Model, scope: Scope) -> dict[str, TensorInfo]:
    """Compute the first weight of unknown size on each path, and return the shapes found.

    Inference can go on from those. A weight that is computed from a large tensor is left unknown, since that would be
    slow.
    """
    infos = scope.infos
    values = WeightValues(model, scope)
    found: dict[str, TensorInfo] = {}
    blocked: set[str] = set()
    for node in values.nodes:
        is_large = any(math.prod(infos[name].static_shape or ()) > MAX_TRIED_ELEMENTS for name in node.reads)
        if is_large or not blocked.isdisjoint(node.reads):
            blocked.update(node.outputs)
            continue
        for name in filter(None, node.outputs):
            if infos[name].static_shape is None and not infos[name].container:
                blocked.add(name)
                with suppress(InputError):  # It is reported if a piece must store the weight.
                    found[name] = TensorInfo(infos[name].dtype, values.array(name).shape)
    return found
