"""Copies a few nodes out of a model under neutral names, so that equal nodes are rewritten and checked once."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.tensor_info import MAX_VALUE_SIZE

Array: TypeAlias = NDArray[Any]
Values: TypeAlias = Callable[[str], Array | None]

_SMALL_WEIGHT = 64
"""A weight of up to this many elements is part of an excerpt's key. More would make fewer excerpts equal."""


class Excerpt:
    """Nodes of a model, with their tensors renamed to "in0", "in1"... and "out0", "out1"..."""

    def __init__(self, source: OnnxModel, nodes: Sequence[Node], needed: Collection[str], values: Values) -> None:
        """`needed` has the tensors that other nodes read. `values` looks up the value of a tensor of `source`."""
        self.source = source
        self.originals = tuple(nodes)
        self._values = values
        protos = [source.node_proto(node.name) for node in nodes]
        made = [name for proto in protos for name in proto.output if name]
        read = dict.fromkeys(name for proto in protos for name in proto.input if name and name not in made)
        neutral = {name: f"in{n}" for n, name in enumerate(read)} | {name: f"out{n}" for n, name in enumerate(made)}
        self.real_names = {new: old for old, new in neutral.items()}
        self.tensors = {new: replace(source.graph.tensors[old], name=new) for old, new in neutral.items()}
        self.inputs = tuple(neutral[name] for name in read)
        between = {name for proto in protos for name in proto.input}
        self.outputs = tuple(neutral[name] for name in made if name in needed and name not in between)
        self.nodes = [renamed(proto, neutral) for proto in protos]
        for position, proto in enumerate(self.nodes):
            proto.name = f"node{position}"
            proto.ClearField("doc_string")
            proto.ClearField("metadata_props")
        found = {name: values(self.real_names[name]) for name in self.inputs if is_small(self.tensors[name])}
        self.small_values = {name: value for name, value in found.items() if value is not None}
        self.has_read_weights = False
        """Whether a rule has read a large weight, so that its result holds only for these nodes."""

    @property
    def key(self) -> Hashable:
        """A key that is equal for excerpts that differ only in their large weights."""
        return (
            tuple(node.SerializeToString() for node in self.nodes),
            tuple((t.dtype, t.shape, t.constant, t.kind) for t in self.tensors.values()),
            tuple((name, str(v) if v.dtype == object else v.tobytes()) for name, v in self.small_values.items()),
            self.outputs,
        )

    def value_of(self, name: str) -> Array | None:
        if name in self.small_values or not self.tensors[name].constant:
            return self.small_values.get(name)
        self.has_read_weights = True
        return self._values(self.real_names[name])

    def model(
        self, nodes: Sequence[NodeProto], weights: Sequence[TensorProto], large: Mapping[str, Array] | None = None
    ) -> ModelProto:
        """Build a model of `nodes`, with the excerpt's inputs and outputs.

        Large weights that aren't in `large` are declared without values.
        """
        source, values = self.source, {**self.small_values, **(large or {})}
        graph = helper.make_graph(nodes, "excerpt", [], [ValueInfoProto(name=name) for name in self.outputs], weights)
        for name in self.inputs:
            tensor, proto = self.tensors[name], source.type_of(self.real_names[name])
            if tensor.constant and name in values:
                graph.initializer.append(numpy_helper.from_array(values[name], name))
            elif tensor.constant and not is_small(tensor):
                graph.initializer.add(name=name, data_type=proto.tensor_type.elem_type, dims=tensor.assumed_shape)
            else:
                graph.input.add(name=name, type=proto)
        calls = any(
            (node.op, proto.overload) in source.ir.functions
            for node, proto in zip(self.originals, self.nodes, strict=True)
        )
        return ModelProto(
            ir_version=max(source.ir.proto.ir_version, 4),
            graph=graph,
            opset_import=[helper.make_opsetid(*opset) for opset in source.ir.opsets.items()],
            functions=source.ir.functions.values() if calls else (),
        )


def is_small(tensor: Tensor) -> bool:
    """Whether the tensor is small enough for shape inference to follow its value."""
    limit = MAX_VALUE_SIZE if tensor.dtype in ("int32", "int64") else _SMALL_WEIGHT
    return tensor.is_static and math.prod(tensor.assumed_shape or ()) <= limit
