"""Moves the nodes of an If's branch into the main graph."""

from collections import Counter

from onnx import TypeProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import renamed


class BranchInliner:
    """Inlines the branches of one model. Tensors keep their names, unless another graph has those too."""

    def __init__(self, model: ir.Model, declared: dict[str, TypeProto]) -> None:
        """The types that a branch declares are added to `declared`."""
        main = model.graph
        self._declared = declared
        self._node_names = ir.Names([*(node.name for node in main.nodes), *model.removed])
        self._tensor_names = ir.Names(ir.tensor_names(main))
        self._definitions = Counter(ir.tensor_names(main))

    def inline(self, node: ir.Node, branch: ir.Graph) -> tuple[list[ir.Node], dict[str, ir.Constant]]:
        """Return the nodes and constants that take the place of an If whose condition selects `branch`."""
        made = dict.fromkeys(name for inner in branch.nodes for name in inner.outputs if name)
        renames = {
            name: self._tensor_names.fresh(name) for name in (*branch.constants, *made) if self._definitions[name] != 1
        }
        copies = []
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            if outer and inner in made:
                renames[inner] = outer
                del made[inner]
            elif outer:
                copies.append((inner, outer))
        protos = [(renamed(inner.proto, renames), inner.name) for inner in branch.nodes]
        protos += [(helper.make_node("Identity", [renames.get(a, a)], [b]), f"{node.name}_output") for a, b in copies]
        for name, declared in branch.declared.items():
            if name not in branch.captures:
                self._declared.setdefault(renames.get(name, name), declared)
        nodes = [ir.read_node(proto, self._node_names.fresh(name), node.origins) for proto, name in protos]
        return nodes, {renames.get(name, name): constant for name, constant in branch.constants.items()}
