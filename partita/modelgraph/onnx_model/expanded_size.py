"""Counts the nodes that a model stands for once its function calls are expanded, without expanding them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, NodeProto

from partita.basics.errors import InputError, quoted

MAX_DEPTH = 100
"""The most levels of function calls and bodies."""

_Count: TypeAlias = Counter[str]
"""How many nodes there are, under the empty name, and how many copies of each attribute of the function around."""


def too_deep_error(op: str) -> InputError:
    message = f"Operator {quoted(op)} calls itself, or nests over {MAX_DEPTH} levels deep. Flatten it."
    return InputError("too-deep", message, "model")


def expanded_node_count(nodes: Iterable[NodeProto], function_of: Callable[[NodeProto], FunctionProto | None]) -> int:
    """Count the nodes with those of their bodies, and of each call's function, at any depth.

    A function may be given a graph as an attribute, and use it many times. So its count is linear in the counts of its
    attributes. Each function is counted once, so the time is linear in the file's nodes.
    """
    return _Counter(function_of).of_nodes(nodes, 0)[""]


class _Counter:
    def __init__(self, function_of: Callable[[NodeProto], FunctionProto | None]) -> None:
        self._function_of = function_of
        self._counts: dict[tuple[str, str, str], _Count] = {}

    def of_nodes(self, nodes: Iterable[NodeProto], depth: int) -> _Count:
        total: _Count = Counter()
        for node in nodes:
            if depth > MAX_DEPTH:
                raise too_deep_error(node.op_type)
            total[""] += 1
            if function := self._function_of(node):
                total.update(self._of_call(node, function, depth + 1))
            else:
                for attribute in node.attribute:
                    total.update(self._of_attribute(attribute, depth + 1))
        return total

    def _of_call(self, call: NodeProto, function: FunctionProto, depth: int) -> _Count:
        key = (function.domain, function.name, function.overload)
        if key not in self._counts:
            body = self.of_nodes(function.node, depth)
            # A default may be a graph too. It counts even for a call that replaces it.
            for default in function.attribute_proto:
                body[""] += body[default.name] * self._of_attribute(default, depth)[""]
            self._counts[key] = body
        own = self._counts[key]
        total = Counter({"": own[""]})
        for attribute in call.attribute:
            copies = max(1, own[attribute.name])
            total.update({name: copies * count for name, count in self._of_attribute(attribute, depth).items()})
        return total

    def _of_attribute(self, attribute: AttributeProto, depth: int) -> _Count:
        if attribute.ref_attr_name:
            return Counter([attribute.ref_attr_name])
        return self.of_nodes((node for graph in (attribute.g, *attribute.graphs) for node in graph.node), depth)
