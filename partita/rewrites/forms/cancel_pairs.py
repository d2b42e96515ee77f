"""Removes the Reshapes and Casts that neighbouring rewrites make needless."""

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np
from onnx import helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.passes.remove_unused import remove_unused
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.tensor_info import constant_info
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.rewrites.expansion import named_for_content
from partita.rewrites.forms.form import CONVERSIONS, MOVING, RESHAPES, WIDER_TYPES


def cancel_pairs(model: TypedModel, fixed: Collection[str] = ()) -> TypedModel:
    """Cancel or merge two conversions in a row, and share equal ones, in one walk.

    A rewrite must have made one of the two, and the user's nodes in `fixed` stay as they are. Two Reshapes become one,
    or none. Two Casts cancel if they end in the type that they start from, and the type between holds every value.

    Requires: the shapes are up to date.
    Ensures: every tensor that is still read keeps its value. The shapes are up to date, and nothing is unused.
    """
    if not any(node.origins and node.op in CONVERSIONS for node in model.graph.nodes):
        return model
    walk = _Walk(model, fixed)
    nodes = [kept for node in model.graph.nodes if (kept := walk.visit(node))]
    main = remove_unused(model.with_nodes(nodes, walk.constants, {})).graph
    left = {node.name for node in main.nodes}
    gone = (name for node in model.graph.nodes if node.name not in left for name in node.user_names)
    result = model.with_nodes(main.nodes, main.constants, dict.fromkeys(gone, "folded"))
    weight_nodes = model.shapes.weight_nodes.intersection(result.graph.nodes)
    return result.with_shapes(replace(model.shapes, graph=result.graph, infos=walk.infos, weight_nodes=weight_nodes))


class _Walk:
    def __init__(self, model: TypedModel, fixed: Collection[str]) -> None:
        self._model, self._fixed, main = model, fixed, model.graph
        self.infos, self.constants = dict(model.shapes.infos), dict(main.constants)
        self._readers = Counter([*main.outputs, *(name for node in main.nodes for name in node.reads)])
        # The shapes inside a body are stored under its node, so such a node must stay the same object.
        kept = [node for node in main.nodes if node in model.shapes.inner or self._is_fixed(node)]
        self._kept_names = {*main.outputs, *(name for node in kept for name in node.reads)}
        self._dequantized = {name for node in main.nodes if node.op in DEQUANTIZE for name in node.outputs}
        self._aliases: dict[str, str] = {}
        self._conversions: dict[str, ir.Node] = {}
        """By their results."""
        self._made: dict[Hashable, str] = {}
        """The result of each new conversion, by its input, type, shape and attributes."""
        self._widened_from: dict[str, int] = {}
        """For a tensor that holds only values of a narrower type, that type."""

    def visit(self, node: ir.Node) -> ir.Node | None:
        """Return the node as it becomes, or None if it goes."""
        if node in self._model.shapes.weight_nodes:
            return node
        if not self._aliases.keys().isdisjoint(node.reads):
            node = ir.read_node(renamed(node.proto, self._aliases), node.name, node.origins)
        if node.name in self._model.failures:
            return node
        self._follow_values(node)
        if node.op not in CONVERSIONS or self._is_fixed(node):
            return node
        result, before = node.outputs[0], self._conversions.get(node.inputs[0])
        if before and (node.origins or before.origins):
            if result not in self._kept_names and self._undoes(node, before):
                self._drop(node, before.inputs[0])
                return None
            node = self._merged(before, node)
        info = self.infos[result]
        # A Reshape that feeds two QuantizeLinear nodes would be no quantized unit.
        may_be_shared = node.origins and result not in self._kept_names and node.inputs[0] not in self._dequantized
        if may_be_shared and info.static_shape is not None:
            settings = tuple(each.SerializeToString() for each in node.proto.attribute)
            equal = self._made.setdefault((node.inputs[0], info.dtype, info.shape, settings), result)
            if equal != result:
                self._drop(node, equal)
                return None
        self._conversions[result] = node
        return node

    def _is_fixed(self, node: ir.Node) -> bool:
        return node.name in self._fixed and not node.origins

    def _drop(self, node: ir.Node, source: str) -> None:
        self._aliases[node.outputs[0]] = source
        self._readers[source] += self._readers[node.outputs[0]]
        self._readers[node.inputs[0]] -= 1

    def _follow_values(self, node: ir.Node) -> None:
        if node.op == "Cast":
            source, result = (self.infos[name].dtype for name in (node.inputs[0], node.outputs[0]))
            if _holds(result, source):
                self._widened_from[node.outputs[0]] = source
        elif node.op in MOVING and self._widened_from:
            types = {self._widened_from.get(name) for name in (node.inputs if node.op == "Concat" else node.inputs[:1])}
            if len(types) == 1 and (narrow := types.pop()):
                self._widened_from |= dict.fromkeys(node.outputs, narrow)

    def _undoes(self, node: ir.Node, before: ir.Node) -> bool:
        start, between, end = (self.infos[name] for name in (before.inputs[0], node.inputs[0], node.outputs[0]))
        if node.op == before.op == "Cast":
            is_exact = _holds(between.dtype, start.dtype) or self._widened_from.get(before.inputs[0]) == between.dtype
            return is_exact and start.dtype == end.dtype
        if not RESHAPES.issuperset((node.op, before.op)) or start.shape is None or end.shape is None:
            return False
        # Sizes of one name may differ. But the number of elements is the same, which settles a single open size.
        sizes = [size if isinstance(size, int) else None for size in start.shape]
        is_same = sizes == [size if isinstance(size, int) else None for size in end.shape]
        return is_same and (None not in sizes or (sizes.count(None) == 1 and 0 not in sizes))

    def _merged(self, before: ir.Node, node: ir.Node) -> ir.Node:
        """Return one Reshape that does the work of both nodes, or else `node`."""
        start, between = (self.infos[name].shape for name in (before.inputs[0], node.inputs[0]))
        shape = self.infos[node.outputs[0]].static_shape
        if not RESHAPES.issuperset((node.op, before.op)) or start is None or between is None or not shape or 0 in shape:
            return node
        # A device that has neither node's operator gains nothing from a Reshape, nor does one that refuses the rank.
        is_shared = self._readers[node.inputs[0]] > 1
        if "Reshape" not in (node.op, before.op) or (is_shared and len(start) > len(between)):
            return node
        weight = named_for_content(np.array(shape, np.int64))
        self.constants[weight.name], self.infos[weight.name] = weight, constant_info(weight, self._model.store)
        self._readers[before.inputs[0]] += is_shared
        proto = helper.make_node("Reshape", [before.inputs[0], weight.name], node.outputs)
        return ir.read_node(proto, node.name, node.origins)


def _holds(wide: int, narrow: int) -> bool:
    return NAMES.get(wide) in WIDER_TYPES.get(NAMES.get(narrow), ())
