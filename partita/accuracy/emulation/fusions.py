"""Finds the nodes that a device's compiler fuses into one kernel, which then treats numbers otherwise."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import BITS
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo

# A layer norm as exporters write it before opset 17, from the square of the centred input to the division of it.
# QNN fuses neither an RMS norm, nor a layer norm that squares by Mul.
_VARIANCE = ("Pow", "ReduceMean", "Add", "Sqrt", "Div")
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_ACTIVATIONS = ("Gelu", "com.microsoft:Gelu", "Sigmoid", "Tanh")


class Fusion(NamedTuple):
    """Nodes that are fused if one device has them all."""

    nodes: tuple[ir.Node, ...]
    wide: frozenset[str] = frozenset()
    """The tensors that aren't narrowed: those between the nodes, and the constants that the kernel takes."""
    has_table: bool = False
    """Whether the last node is an activation, which the matrix unit reads from a coarse table."""


def find_fusions(graph: ir.Graph, infos: Mapping[str, TensorInfo]) -> Iterator[Fusion]:
    """Yield the layer norms, and the products with a batch norm or an activation. It takes linear time.

    A conversion at the device's border is a kernel by itself, which reads or writes float32. Only one to 8 bits goes
    through float16.
    """
    matcher = _Matcher(graph, infos)
    for node in graph.nodes:
        if node.op == "ReduceMean":
            yield from matcher.layer_norm(node)
        elif node.op in _PRODUCTS:
            yield from matcher.after_product(node)
        elif node.op in DEQUANTIZE:
            yield Fusion((node,), frozenset(node.outputs))
        elif node.op in QUANTIZE and BITS.get(infos[node.outputs[0]].dtype) == 16:
            yield Fusion((node,), frozenset(node.inputs))


class _Matcher:
    def __init__(self, graph: ir.Graph, infos: Mapping[str, TensorInfo]) -> None:
        self._infos = infos
        self._outputs = frozenset(graph.outputs)
        self._readers: dict[str, list[ir.Node]] = {}
        for node in graph.nodes:
            for name in node.reads:
                self._readers.setdefault(name, []).append(node)

    def layer_norm(self, mean: ir.Node) -> Iterator[Fusion]:
        centred = self._only_reader(mean, "Sub")
        if not centred or centred.inputs != (*mean.inputs[:1], *mean.outputs) or len(self._after(centred)) != 2:
            return
        square, division = self._after(centred)
        chain = [square]
        for op in _VARIANCE[1:]:
            chain += filter(None, [self._only_reader(chain[-1], op)])
        if tuple(node.op for node in chain) == _VARIANCE and chain[-1] is division:
            yield self._wide_inside(mean, centred, *chain)

    def after_product(self, product: ir.Node) -> Iterator[Fusion]:
        chain = [product]
        if (linear := self._only_reader(product, "Add", "BatchNormalization")) and self._has_one_variable(linear):
            chain.append(linear)
            if (product.op, linear.op) == ("Conv", "BatchNormalization") and self._has_one_variable(product):
                yield self._wide_inside(product, linear)
        if activation := self._only_reader(chain[-1], *_ACTIVATIONS):
            yield Fusion((*chain, activation), has_table=True)
        elif len(readers := self._after(chain[-1])) == 2:
            # A SiLU and a Gelu in parts read their input twice. The Gelu scales it for its Erf.
            for reader in filter(self._has_one_variable, readers):
                if reader.op == "Sigmoid":
                    yield Fusion((*chain, reader), has_table=True)
                elif reader.op in ("Div", "Mul") and (erf := self._only_reader(reader, "Erf")):
                    yield Fusion((*chain, reader, erf), has_table=True)

    def _wide_inside(self, *nodes: ir.Node) -> Fusion:
        between = [node.outputs[0] for node in nodes[:-1]]
        constants = [name for node in nodes[1:] for name in node.reads if self._infos[name].constant]
        return Fusion(nodes, frozenset(between + constants))

    def _after(self, node: ir.Node) -> list[ir.Node]:
        """The readers of a node's result, or none if that leaves the graph."""
        return self._readers.get(node.outputs[0], []) if node.outputs and node.outputs[0] not in self._outputs else []

    def _only_reader(self, node: ir.Node, *ops: str) -> ir.Node | None:
        readers = self._after(node)
        return readers[0] if len(readers) == 1 and readers[0].op in ops else None

    def _has_one_variable(self, node: ir.Node) -> bool:
        return sum(not self._infos[name].constant for name in node.reads) == 1
