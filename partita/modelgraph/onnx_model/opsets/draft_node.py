"""An editable copy of a node, on its way from one opset to another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, Array, Shape, TensorInfo


class ObstacleError(Exception):
    """The node has no form in the other opset. The message says why, as a clause."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ObstacleError(otherwise)


class DraftNode:
    """A copy of a node whose attributes and inputs an adapter edits.

    `get`, `pop` and `set` work on attributes, and `has`, `take` and `put` on inputs.
    """

    def __init__(self, node: NodeProto, infos: Mapping[str, TensorInfo], names: ir.Names) -> None:
        self.node = NodeProto()
        self.node.CopyFrom(node)
        self.infos = {name: infos[name] for name in (*node.input, *node.output) if name}
        self.constants: dict[str, TensorProto] = {}
        self._names = names
        self.trim()

    def trim(self) -> None:
        """Drop the omitted inputs and outputs at the end of their lists."""
        for names in (self.node.input, self.node.output):
            while names and not names[-1]:
                del names[-1]

    def get(self, name: str, default: Any = None) -> Any:
        value = next((helper.get_attribute_value(a) for a in self.node.attribute if a.name == name), default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def pop(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        for position in reversed(range(len(self.node.attribute))):
            if self.node.attribute[position].name == name:
                del self.node.attribute[position]
        return value

    def set(self, name: str, value: Any) -> None:
        self.pop(name)
        self.node.attribute.append(helper.make_attribute(name, value))

    def has(self, position: int) -> bool:
        return position < len(self.node.input) and bool(self.node.input[position])

    def info(self, position: int) -> TensorInfo:
        return self.infos[self.node.input[position]] if self.has(position) else UNKNOWN

    def shape(self, position: int = 0) -> Shape:
        shape = self.info(position).shape
        if shape is None:
            raise ObstacleError(f"the rank of input {position} is unknown")
        return shape

    def take(self, position: int) -> list[Any]:
        """Remove a constant input, and return its values. The list is empty if the input was left out."""
        if not self.has(position):
            return []
        numbers = self.info(position).numbers
        if numbers is None:
            raise ObstacleError(f"input {position} would have to be constant")
        self.node.input[position] = ""
        self.trim()
        return numbers.ravel().tolist()

    def put(self, position: int, value: Any, dtype: int = TensorProto.INT64) -> None:
        """Set an input to a new constant."""
        self.node.input.extend([""] * (position + 1 - len(self.node.input)))
        self.node.input[position] = self.constant(np.array(value).astype(helper.tensor_dtype_to_np_dtype(dtype)))

    def constant(self, value: Array) -> str:
        """Add a constant, and return its name."""
        name = self._names.fresh(f"{next(filter(None, self.node.output), '')}_setting")
        self.constants[name] = numpy_helper.from_array(value, name)
        self.infos[name] = TensorInfo(self.constants[name].data_type, value.shape, value, constant=True)
        return name
