"""Which weights an instance's variants share, and which each variant's session copies.

The planner counts memory by these rules, and the executor loads pieces by them.
"""

import re
from collections.abc import Iterable

from partita.modelgraph.graph import Graph, Node, Tensor
from partita.runtime.runtime_settings import Runtime

_LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND", "com.microsoft:GatherBlockQuantized"})
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Where", "Einsum", "LayerNormalization", "RMSNormalization"})
_PRODUCTS = frozenset({"MatMul", "Gemm"})
# These run many times slower unless their weights are prepacked, which onnxruntime turns off only for a whole session.
_NEED_PREPACKING = re.compile("Quantize|Dequantize|QLinear|Integer|Bits|QGemm|QAttention|QMoE|LSTM|GRU")
SMALLEST_SHARED_BYTES = 4096
"""A smaller weight, such as a constant 1, is written into each piece that reads it."""


def shares_weights(runtime: Runtime) -> bool:
    """Whether sessions read weights where they lie. Other providers upload or compile them, and `all` prepacks them."""
    return runtime.is_cpu and runtime.fuser != "all"


def needs_prepacking(ops: Iterable[str]) -> bool:
    """Whether a model with these operators has its weights prepacked, even if it has variants."""
    return any(map(_NEED_PREPACKING.search, set(ops) - _LOOKUPS))


def extra_copies(graph: Graph, runtime: Runtime) -> dict[str, int]:
    """How many copies beyond the first an instance holds of each weight of a joint graph that it can't share."""
    copies = {name: count - 1 for name, count in graph.variant_counts.items()}
    if not copies or not shares_weights(runtime):
        return copies
    nodes = (*graph.nodes, *graph.weight_nodes)
    is_prepacked = needs_prepacking(each.op for node in nodes for each in node.members or (node,))
    # Each session folds what is computed from weights alone. That is a copy, unless it only picks a part.
    copied = {name for node in graph.weight_nodes if node.op not in (*_LOOKUPS, "Slice") for name in node.weights}
    for node in graph.nodes:
        copied.update(name for name in node.weights if not _is_read_in_place(node, graph.tensors[name], is_prepacked))
    return {name: count for name, count in copies.items() if name in copied}


def _is_read_in_place(node: Node, weight: Tensor, is_prepacked: bool) -> bool:
    """Whether the CPU's kernel reads a stored weight as it is. It reorders a Conv's, and casts a float16 one."""
    if weight.bytes < SMALLEST_SHARED_BYTES:
        return False
    if node.op in _LOOKUPS:
        return True
    return weight.dtype == "float32" and (node.op in _ARITHMETIC or (node.op in _PRODUCTS and not is_prepacked))
