"""Collects changes to a model's main graph, with new nodes that any later node may share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.passes.remove_unused import remove_unused
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.tensor_info import Array
from partita.modelgraph.onnx_model.typed_model import TypedModel

Operand: TypeAlias = str | Array | int | list[int]
"""A tensor's name, or a constant. Plain numbers are int64."""


class Editor:
    """Unlike a rewrite's, the new nodes have no `origins`: they are the model's own from then on."""

    def __init__(self, model: TypedModel) -> None:
        self._model = model
        main = model.graph
        self._groups = {node.name: [node] for node in main.nodes}
        """Each old node, after the new ones that were made for it."""
        self._constants = dict(main.constants)
        self._node_names = ir.Names([*self._groups, *model.removed])
        self._tensor_names = ir.Names(ir.tensor_names(main))
        self._results: dict[bytes, Sequence[str]] = {}
        self._values: dict[Hashable, str] = {}
        self._removed: dict[str, str] = {}
        self._renames: dict[str, str] = {}
        self._current = ""

    def at(self, node: ir.Node) -> None:
        """Name the nodes that follow after this one, and put them before it."""
        self._current = node.name

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node, unless an equal one was added before, and return its result."""
        inputs = [self._name_of(each) for each in operands]
        return self.add(helper.make_node(op_type, inputs, [], **attributes))[0]

    def add(self, proto: NodeProto, count: int = 1) -> Sequence[str]:
        """Add a node that has no name or results yet, unless an equal one was added before, and return its results."""
        key = proto.SerializeToString()
        if key not in self._results:
            name = self._node_names.fresh(f"{self._current}/{proto.op_type}")
            self._results[key] = [self._tensor_names.fresh(f"{name}_output") for _ in range(count)]
            proto.output.extend(self._results[key])
            self._groups[self._current].insert(-1, ir.read_node(proto, name))
        return self._results[key]

    def redirect(self, node: ir.Node, inputs: Mapping[str, str]) -> None:
        """Make an old node read other tensors."""
        group = self._groups[node.name]
        group[-1] = ir.read_node(renamed(group[-1].proto, inputs), node.name, node.origins)

    def replace(self, node: ir.Node, results: Mapping[str, str]) -> None:
        """Remove an old node. `results` has the new tensor that takes the name of each of its outputs."""
        self._groups[node.name].pop()
        self._removed[node.name] = "rewritten"
        self._renames |= {new: old for old, new in results.items() if old}

    def give_out(self, output: str, tensor: str) -> None:
        """Make the tensor the model's output of this name. The tensor that had the name gets another."""
        main = self._model.graph
        if any(tensor in named for named in (main.inputs, main.outputs, self._constants, self._renames)):
            # The note keeps two outputs of one tensor from sharing a copy.
            tensor = self.add(helper.make_node("Identity", [tensor], [], doc_string=output))[0]
        self._renames |= {output: self._tensor_names.fresh(f"{output}_with_past"), tensor: output}

    def result(self) -> TypedModel:
        """Return the changed model, without the nodes that nothing needs any more."""
        main, renames = self._model.graph, self._renames
        nodes = [
            node
            if renames.keys().isdisjoint((*node.reads, *node.outputs))
            else ir.read_node(renamed(node.proto, renames), node.name, node.origins)
            for group in self._groups.values()
            for node in group
        ]
        nodes = ir.sort_nodes(nodes, {*main.inputs, *self._constants}, main.outputs)
        declared = {name: each for name, each in main.declared.items() if name not in renames}
        model = replace(self._model, graph=replace(main, declared=declared))
        return remove_unused(model.with_nodes(nodes, self._constants, self._removed))

    def _name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        value = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._values:
            name = self._values[key] = self._tensor_names.fresh(f"{self._current}/constant")
            self._constants[name] = numpy_helper.from_array(value, name)
        return self._values[key]


def scalar(value: float, dtype: int) -> Array:
    return np.array(value, helper.tensor_dtype_to_np_dtype(dtype))


def additive_mask(editor: Editor, is_visible: str, dtype: int) -> str:
    """Return what to add to attention scores: 0 for a visible key, and a very low number for another."""
    lowest = np.finfo(np.float16 if dtype == TensorProto.FLOAT16 else np.float32).min
    return editor.op("Where", is_visible, scalar(0, dtype), scalar(float(lowest), dtype))
