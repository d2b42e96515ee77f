"""What a rule sees of a node, and how it makes new ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.graph import Dimension, Tensor
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from partita.rewrites.excerpt import Array, Excerpt
from partita.rewrites.function_bodies import body_of
from partita.rewrites.rule_types import NotCoveredError, Value


class Site:
    """One node to rewrite.

    Plug-ins may rely on `inputs`, `attributes`, `opset`, `value`, `require`, `op` and `ops`.
    """

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        self._proto = excerpt.nodes[0]
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []
        self._weight_names: dict[int, tuple[Array, str]] = {}
        self.inputs = tuple(excerpt.tensors.get(name) for name in self._proto.input)
        """The node's inputs, each with `dtype`, `shape` and `constant`. None where one is left out."""
        self.attributes: dict[str, Any] = dict(excerpt.originals[0].attributes)
        """The node's attributes, with the schema's defaults filled in."""
        self.opset = excerpt.source.ir.opsets.get("", 0)
        self.results = tuple(excerpt.tensors[name] if name in excerpt.outputs else None for name in self._proto.output)
        """The node's outputs, with None for those that nothing reads."""

    @property
    def x(self) -> Tensor:
        """The node's first input."""
        return self.input(0)

    def input(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise NotCoveredError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def value(self, tensor: Tensor | None) -> Array | None:
        """Return an input's value, or None if it isn't known."""
        return None if tensor is None else self._excerpt.value_of(tensor.name)

    def setting(self, name: str, position: int) -> Any:
        """Return what is an attribute in some opsets and an input in others, as a list or a number, or None."""
        tensor = self.optional(position)
        if tensor is None:
            return self.attributes.get(name)
        if (value := self.value(tensor)) is None:
            raise NotCoveredError(f"its {name} input is not constant")
        return value.tolist()

    def shape(self, tensor: Tensor | None) -> tuple[Dimension, ...]:
        if tensor is None or tensor.shape is None:
            raise NotCoveredError("the rank of a tensor is unknown")
        return tensor.shape

    def require(self, condition: object, otherwise: str) -> None:
        """Leave the node as it is, with that reason, unless the condition holds."""
        if not condition:
            raise NotCoveredError(otherwise)

    def op(self, op: str, *operands: Value | None, **settings: Any) -> Tensor:
        """Add a node, and return its output. A setting becomes an attribute or a constant input, as the opset needs."""
        return self.ops(op, 1, *operands, **settings)[0]

    def ops(self, op: str, count: int, *operands: Value | None, **settings: Any) -> list[Tensor]:
        """Add a node with `count` outputs, and return them."""
        domain, _, op_type = op.rpartition(":")
        schema = schema_of(op, self._excerpt.source.ir.opsets)
        self.require(
            schema or (domain and domain in self._excerpt.source.ir.opsets), f"the model's opsets have no {op}"
        )
        inputs = [self._name(operand) for operand in operands]
        attributes = {name: value for name, value in settings.items() if value is not None}
        for position, formal in enumerate(schema.inputs if schema else ()):
            if formal.name in attributes:
                value = attributes.pop(formal.name)
                inputs += [""] * (position + 1 - len(inputs))
                inputs[position] = self._name(np.array(value, np.int64) if isinstance(value, list | tuple) else value)
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = [f"{op_type}_{len(self._nodes)}{f'_{index}' if count > 1 else ''}" for index in range(count)]
        self._nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain or None, **attributes))
        return [Tensor(name) for name in outputs]

    def filled(self, shape: Sequence[Any], value: float) -> Array:
        """Return a weight of the first input's type, in which every element is `value`."""
        return np.broadcast_to(self._array(np.array(value).item()), shape)

    def cast(self, value: Value, source: str | None, target: str | None) -> Value:
        if source == target:
            return value
        self.require(target, "the type of a tensor is unknown")
        return self.op("Cast", value, to=CODES[target or ""])

    def inlined(self) -> list[Tensor | None]:
        """Add the node's function body, the model's own or that of ONNX's schema, and return its results."""
        nodes, weights, outputs = body_of(self._excerpt)
        self._nodes += nodes
        self._weights += weights
        return [Tensor(name) for name in outputs]

    def replacement(self, built: Value | Sequence[Value | None]) -> Replacement:
        """Finish the rewrite, given what the rule returned."""
        results = list(built) if isinstance(built, list | tuple) else [built]
        for position, tensor in enumerate(self.results):
            if tensor is not None:
                result = results[position] if position < len(results) else None
                self.require(result is not None, f"its output {position} is read")
                self._nodes.append(helper.make_node("Identity", [self._name(result)], [tensor.name]))
        return Replacement([self._proto.name], self._nodes, self._weights)

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, Tensor):
            return value.name if value else ""
        if id(value) not in self._weight_names:
            name = f"weight_{len(self._weights)}"
            self._weights.append(numpy_helper.from_array(self._array(value), name))
            # The value is kept, so that no other takes its id.
            self._weight_names[id(value)] = value, name
        return self._weight_names[id(value)][1]

    def _array(self, value: Any) -> Array:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        self.require(self.x.dtype, "the type of its input is unknown")
        dtype = helper.tensor_dtype_to_np_dtype(CODES[self.x.dtype or ""])
        with np.errstate(all="ignore"):
            array = np.array(value).astype(dtype)
        self.require(dtype.kind not in "iub" or (array == value).all(), f"{self.x.dtype} can't hold {value}")
        return array
