"""Keeps a piece from declaring shapes that would stop it from loading.

onnxruntime runs some nodes that ONNX's inference refuses, such as a branch that doesn't fit a fixed shape, as long as
that inference doesn't know their operands. So the tensors that lead to such a node are declared with no more detail
than ONNX finds in the whole model. Where ONNX and onnxruntime disagree on a result's size, the tensors that follow from
that result have only their rank declared.

onnxruntime also takes two sizes of one name to be equal, and gives their tensors one buffer. So a piece uses a name for
one size only, but for the model's inputs, which stay as the model declares them.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import cached_property

from onnx import ModelProto, shape_inference

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.schema_inference import ONNX_ERRORS
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, common, from_type


class Declarations:
    def __init__(self, source: ModelProto, inferred: Scope) -> None:
        self._source = source
        self._inferred = inferred
        self._inputs = frozenset(inferred.graph.inputs)

    def for_piece(self, nodes: Sequence[ir.Node]) -> Mapping[str, TensorInfo]:
        """Return the types that a piece with these nodes may declare, by tensor name."""
        infos, nonconforming = self._inferred.infos, self._inferred.nonconforming
        hidden: set[str] = set()
        for node in reversed(nodes if nonconforming else ()):
            if node.name in nonconforming or not hidden.isdisjoint(node.outputs):
                hidden.update(node.reads)
        weakened = {name: common(infos[name], self._known_to_onnx.get(name, UNKNOWN)) for name in hidden}
        after_conflict: set[str] = set()
        for node in nodes if self._inferred.conflicting else ():
            if node.name in self._inferred.conflicting or not after_conflict.isdisjoint(node.reads):
                after_conflict.update(filter(None, node.outputs))
        for name in after_conflict:
            info = weakened.get(name, infos[name])
            weakened[name] = info._replace(shape=info.shape and (None,) * len(info.shape))
        weakened |= self._without_shared_names(nodes, ChainMap(weakened, infos) if weakened else infos)
        return ChainMap(weakened, infos) if weakened else infos

    def _without_shared_names(self, nodes: Sequence[ir.Node], infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """Return the tensors to change so that each dimension name stands for one size."""
        names = dict.fromkeys(name for node in nodes for name in (*node.reads, *node.outputs) if name)
        owners: dict[str, Size] = {}

        def owned(size: Size) -> Size:
            return size if not isinstance(size, Symbolic) or owners.setdefault(str(size), size) == size else None

        made = {name for node in nodes for name in node.outputs}
        changed = {}
        for name in sorted(names, key=lambda name: (name not in self._inputs, name in made)):
            info = infos[name]
            if info.shape and (shape := tuple(map(owned, info.shape))) != info.shape and name not in self._inputs:
                changed[name] = info._replace(shape=shape)
        return changed

    @cached_property
    def _known_to_onnx(self) -> dict[str, TensorInfo]:
        """The types that ONNX's own inference finds in the whole model."""
        try:
            graph = shape_inference.infer_shapes(self._source).graph
        except ONNX_ERRORS:
            graph = self._source.graph
        return {value.name: from_type(value.type) for value in (*graph.value_info, *graph.output, *graph.input)}
