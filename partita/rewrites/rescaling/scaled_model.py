"""Writes a model's nodes for the chosen exponents."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.rewrites.rescaling.exponents import NodeExponents


def factor(exponent: int, dtype: int) -> TensorProto:
    """The scalar 2^exponent, named for its type and value."""
    value = np.array(2.0**exponent, helper.tensor_dtype_to_np_dtype(dtype))
    return numpy_helper.from_array(value, f"scale_{value.dtype}_{exponent}")


def with_epsilon(node: NodeProto, epsilon: float | None) -> NodeProto:
    """A copy of the node, with that epsilon unless it is None."""
    copy = NodeProto()
    copy.CopyFrom(node)
    if epsilon is not None:
        del copy.attribute[:]
        copy.attribute.extend(each for each in node.attribute if each.name != "epsilon")
        copy.attribute.append(helper.make_attribute("epsilon", epsilon))
    return copy


class ScaledModel:
    """A pass that has each node read and write its tensors at their exponents.

    A scaled tensor gets a name of its own, so a name of the user's always means the true value. Weights are scaled by
    Mul nodes too, which makes them computed weights, so none is read here.

    Requires: the exponents fit each node's `Homogeneity`. `epsilons` has the normalizations' new ones.
    Ensures: the outputs are the same, and the nodes keep their names. A Mul stands for the first node that needs it.
    """

    def __init__(
        self, model: TypedModel, exponents: Mapping[str, NodeExponents], epsilons: Mapping[str, float]
    ) -> None:
        self._source, main = model, model.graph
        self._tensor_names = ir.Names(ir.tensor_names(main))
        self._node_names = ir.Names([*model.nodes_by_name, *model.removed])
        self._constants, self._nodes = dict(main.constants), list[ir.Node]()
        self._factors: dict[tuple[int, int], str] = {}
        self._written: dict[str, int] = {}
        self._copies: dict[tuple[str, int], str] = {}
        self.changed_nodes: list[str] = []
        """The nodes that got a Mul, a scaled weight or another epsilon. Any others only pass scaled values on."""
        outputs = frozenset(main.outputs)
        for node in main.nodes:
            self._add(node, exponents.get(node.name), epsilons.get(node.name), outputs)
        self.tensors = frozenset(name for name, exponent in self._copies if exponent)
        """The tensors that are written or read at another scale."""
        renames = [(name, new) for (name, _), new in self._copies.items()]
        declared = main.declared | {new: main.declared[old] for old, new in renames if old in main.declared}
        stated = {new: model.stated_infos[old] for old, new in renames if old in model.stated_infos}
        graph = replace(main, nodes=self._nodes, constants=self._constants, declared=declared)
        self.model = replace(model, graph=graph, stated_infos={**model.stated_infos, **stated})

    def _add(self, node: ir.Node, own: NodeExponents | None, epsilon: float | None, outputs: frozenset[str]) -> None:
        if own is None:
            count = len(self._nodes)
            for name in node.reads:
                self._at(name, 0, node)
            is_changed = len(self._nodes) > count
            self._nodes.append(replace(node, origins=node.user_names) if is_changed else node)
        else:
            proto = with_epsilon(node.proto, epsilon)
            reads = list(zip(node.inputs, own.inputs, strict=True))
            is_changed = epsilon is not None or any(self._written.get(name, 0) != each for name, each in reads)
            proto.input[:] = [self._at(name, exponent, node) for name, exponent in reads]
            written = dict(zip(node.outputs, own.results, strict=True))
            self._written |= written
            proto.output[:] = [self._named(name, written[name]) for name in node.outputs]
            self._nodes.append(ir.read_node(proto, node.name, node.user_names))
            for name in (name for name in node.outputs if name in outputs and written[name]):
                self._at(name, 0, node)
                is_changed = True
        if is_changed:
            self.changed_nodes.append(node.name)

    def _at(self, name: str, exponent: int, reader: ir.Node) -> str:
        """The name of the tensor at that exponent, after adding its Mul if need be."""
        written = self._written.get(name, 0)
        if exponent == written or (name, exponent) in self._copies:
            return self._named(name, exponent)
        key = (exponent - written, self._source.shapes.infos[name].dtype)
        if key not in self._factors:
            weight = factor(*key)
            self._factors[key] = self._tensor_names.fresh(weight.name)
            self._constants[self._factors[key]] = weight
        mul = helper.make_node("Mul", [self._named(name, written), self._factors[key]], [self._named(name, exponent)])
        # The position tells a node's Muls apart in the same way in every variant.
        position = (*reader.reads, *reader.outputs).index(name)
        node_name = self._node_names.fresh(f"{reader.name}/rescale_{position}")
        self._nodes.append(ir.read_node(mul, node_name, reader.user_names))
        return str(mul.output[0])

    def _named(self, name: str, exponent: int) -> str:
        if (name, exponent) not in self._copies:
            self._copies[name, exponent] = self._tensor_names.fresh(f"{name}/rescaled_{exponent}") if exponent else name
        return self._copies[name, exponent]
