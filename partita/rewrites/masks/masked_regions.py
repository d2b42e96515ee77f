"""Rewrites `y[mask] = f(x[mask])` as `y = Where(mask, f(x), y)`, if f works on each row by itself.

Exporters write the first with NonZero, GatherND and ScatterND. Every tensor between them then has a size that the data
decides, so an NPU takes none of f.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import networkx as nx
import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.basics.errors import InputError
from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.model import MAX_NODES, ReadOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.loaded_model import load_model
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.rewrites.excerpt import Excerpt
from partita.rewrites.masks.row_proof import ROWS, prove_row_wise
from partita.rewrites.rule_types import NotCoveredError

UNMASK = "mask-by-where"


def masked_regions(graph: Graph, refused: Mapping[str, Node]) -> Iterator[list[Node]]:
    """Yield each group of nodes from NonZeros to the ScatterNDs that put their rows back.

    One walk follows the tensors whose size depends on a NonZero, and joins the nodes that they connect by union-find,
    in about O(N + E). A group counts if no such tensor is an output of the model, and the device refuses one of its
    NonZeros.
    """
    if not any(node.op == "NonZero" for node in refused.values()):
        return
    writers = {name: node for node in graph.nodes for name in node.outputs}
    inner: dict[str, str] = {}
    joined: Any = nx.utils.UnionFind()
    for node in graph.nodes:
        sources = [inner[name] for name in node.inputs if name in inner]
        if sources or node.op == "NonZero":
            joined.union(node.name, *sources)
            data = node.operands[0] if node.op == "ScatterND" else None
            if data is None or data.name in inner:
                inner |= dict.fromkeys(node.outputs, node.name)
    # PyTorch expands the mask to the shape that it has.
    readers = _readers(graph)
    for node in graph.nodes:
        before = writers.get(node.inputs[0]) if node.op == "NonZero" and node.inputs else None
        if before and _is_idle_expand(before) and readers[node.inputs[0]] == 1:
            joined.union(node.name, before.name)
    regions: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.name in joined.parents:
            regions.setdefault(joined[node.name], []).append(node)
    for nodes in regions.values():
        is_closed = not any(name in inner and name in graph.outputs for node in nodes for name in node.outputs)
        is_plain = not any(node.body or node.members for node in nodes)
        if is_closed and is_plain and any(node.op == "NonZero" and node.name in refused for node in nodes):
            yield nodes


def _readers(graph: Graph) -> Mapping[str, int]:
    return Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])


def _is_idle_expand(node: Node) -> bool:
    data, result = (node.operands[0], node.results[0]) if node.op == "Expand" else (None, None)
    return bool(data and result and data.is_static and data.shape == result.shape)


def unmasked(excerpt: Excerpt) -> Replacement:
    """Replace the nodes of one of `masked_regions`, or raise NotCoveredError."""
    try:
        region = _Region(excerpt)
        region.prove()
        return region.on_all_rows()
    except (InputError, LookupError, ValueError) as error:
        raise NotCoveredError("a node between NonZero and ScatterND is malformed") from error


class _Region:
    """The nodes of a masked region, sorted into the gathers, the scatters and the nodes of f between them."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        self._gathers, self._scatters, self._between = list[NodeProto](), list[NodeProto](), list[NodeProto]()
        self._indices: list[str] = []
        """The tensors that have a row of coordinates for each true element of the mask."""
        self._nodes, self._weights = list[NodeProto](), list[TensorProto]()
        masks, same, coordinates = set[str](), dict[str, str](), set[str]()
        for node, proto in zip(excerpt.originals, excerpt.nodes, strict=True):
            if _is_idle_expand(node) and proto.input[0] in excerpt.inputs:
                same[proto.output[0]] = proto.input[0]
            elif node.op == "NonZero":
                masks.add(same.get(proto.input[0], proto.input[0]))
                coordinates.add(proto.output[0])
            elif node.op == "Transpose" and proto.input[0] in coordinates and node.attributes.get("perm") != (0, 1):
                self._indices.append(proto.output[0])
            elif node.op in ("GatherND", "ScatterND") and proto.input[1] in self._indices:
                _require(not node.attributes.get("batch_dims") and node.attributes.get("reduction", "none") == "none")
                (self._gathers if node.op == "GatherND" else self._scatters).append(proto)
            else:
                _require(coordinates.isdisjoint(proto.input) and same.keys().isdisjoint(proto.input))
                self._between.append(proto)
        _require(len(masks) == 1 and {proto.output[0] for proto in self._scatters} == set(excerpt.outputs))
        (self._mask,) = masks
        self._mask_shape = self._shape(self._mask)
        _require(excerpt.tensors[self._mask].dtype == "bool" and self._mask_shape and all(self._mask_shape))

    def prove(self) -> None:
        """Infer f with the number of rows as a named size, and check that it keeps the rows apart."""
        excerpt, updates = self._excerpt, [proto.input[2] for proto in self._scatters]
        proto = excerpt.model(self._between, [])
        given = {each.output[0]: self._row_shape(each.input[0]) for each in self._gathers}
        # Inference doesn't take two inputs' sizes as equal for having one name, so all get theirs from this one.
        proto.graph.input.append(helper.make_tensor_value_info(ROWS, TensorProto.INT64, [ROWS]))
        for name, sizes in (given | dict.fromkeys(self._indices, (len(self._mask_shape),))).items():
            dtype = CODES[excerpt.tensors[name].dtype or ""]
            proto.graph.input.append(helper.make_tensor_value_info(f"{name} row", dtype, [1, *sizes]))
            proto.graph.node.append(helper.make_node("Gather", [f"{name} row", ROWS], [name]))
        del proto.graph.output[:]
        proto.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(updates))
        model = load_model(TypedModel.of(ir.read_model(proto, excerpt.source.ir.store, MAX_NODES), ReadOptions()))
        prove_row_wise(model, given, self._indices, updates)
        self._tensors = model.graph.tensors
        for each in self._scatters:
            _require(self._tensors[each.input[2]].shape == (ROWS, *self._row_shape(each.input[0])))

    def on_all_rows(self) -> Replacement:
        """Build the nodes that compute f on every row, and pick the results with Where."""
        count, rank = math.prod(self._mask_shape), len(self._mask_shape)
        # Only their shape is read.
        self._weights += [numpy_helper.from_array(np.zeros((count, rank), np.int64), name) for name in self._indices]
        for proto in self._gathers:
            self._reshaped(proto.input[0], [count, *self._row_shape(proto.input[0])], proto.output[0])
        for proto in deepcopy(self._between):
            indices = self._tensors.get(proto.input[1]) if proto.op_type in ("Gather", "GatherElements") else None
            if indices and indices.shape and indices.shape[0] == ROWS:
                # The rows that the mask left out may compute an index that is out of range.
                mask = self._reshaped(self._mask, [count] + [1] * (len(indices.shape) - 1))
                proto.input[1] = self._op("Where", [mask, indices.name, self._constant(np.zeros((), indices.dtype))])
            self._nodes.append(proto)
        for proto in self._scatters:
            data, _, updates = proto.input
            mask = self._reshaped(self._mask, [*self._mask_shape, *[1] * len(self._row_shape(data))])
            self._op("Where", [mask, self._reshaped(updates, self._shape(data)), data], proto.output[0])
        return Replacement([proto.name for proto in self._excerpt.nodes], self._nodes, self._weights)

    def _shape(self, name: str) -> tuple[int, ...]:
        tensor = self._excerpt.tensors[name]
        if name not in self._excerpt.inputs or not tensor.is_static:
            raise NotCoveredError("the mask, and what it indexes, need fixed shapes")
        return tensor.assumed_shape or ()

    def _row_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of what one element of the mask selects from the tensor."""
        shape, rank = self._shape(name), len(self._mask_shape)
        _require(shape[:rank] == self._mask_shape and all(shape))
        return shape[rank:]

    def _reshaped(self, name: str, shape: Sequence[int], result: str | None = None) -> str:
        if result is None and name == self._mask and tuple(shape) == self._mask_shape:
            return name
        return self._op("Reshape", [name, self._constant(np.array(shape, np.int64))], result)

    def _op(self, op: str, inputs: list[str], result: str | None = None) -> str:
        self._nodes.append(helper.make_node(op, inputs, [result or f"{op}_{len(self._nodes)}"]))
        return str(self._nodes[-1].output[0])

    def _constant(self, value: Any) -> str:
        self._weights.append(numpy_helper.from_array(value, f"weight_{len(self._weights)}"))
        return str(self._weights[-1].name)


def _require(condition: object) -> None:
    if not condition:
        raise NotCoveredError("only what gathers rows by one boolean mask, and scatters them back by it, can use Where")
