"""Folds a Pad before a Conv, and a BatchNormalization after it, into the Conv, with ONNX Script's rewriter."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import GraphProto, numpy_helper

from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.onnx_model.replacements import Replacement
from partita.rewrites.excerpt import Excerpt
from partita.rewrites.rule_types import NotCoveredError

FOLD_NAMES = {"Pad": "fold-pad", "BatchNormalization": "fold-batch-normalization"}
_TAKE_A_NORMALIZATION = ("Conv", "ConvTranspose", "Gemm")


def foldable_chains(graph: Graph, refused: Mapping[str, Node]) -> Iterator[list[list[Node]]]:
    """For each Conv beside a refused Pad or BatchNormalization, the chains to try, longest first."""
    if not any(node.op in FOLD_NAMES for node in refused.values()):
        return
    writers = {name: node for node in graph.nodes for name in node.outputs}
    readers: dict[str, list[Node | None]] = {name: [None] for name in graph.outputs}
    for node in graph.nodes:
        for name in node.inputs:
            readers.setdefault(name, []).append(node)

    def feeds_only(first: Node, second: Node) -> bool:
        data = second.operands[0] if second.operands else None
        is_first_input = data is not None and first.outputs == (data.name,) and data not in second.operands[1:]
        return is_first_input and len(readers[first.outputs[0]]) == 1

    def lacking(node: Node | None, op: str) -> list[Node]:
        return [node] if node and node.op == op and node.name in refused else []

    for node in graph.nodes:
        if node.op in _TAKE_A_NORMALIZATION and not node.members and node.inputs and node.outputs:
            pads = lacking(writers.get(node.inputs[0]), "Pad") if node.op == "Conv" else []
            before = [pad for pad in pads if feeds_only(pad, node)]
            norms = lacking(readers.get(node.outputs[0], [None])[0], "BatchNormalization")
            after = [norm for norm in norms if feeds_only(node, norm)]
            if before and after:
                yield [[*before, node, *after], [node, *after], [*before, node]]
            elif before or after:
                yield [[*before, node, *after]]


def fold(excerpt: Excerpt) -> Replacement:
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    if any(node.attributes.get("training_mode") for node in excerpt.originals):
        raise NotCoveredError("it is in training mode")
    has_norm = excerpt.originals[-1].op == "BatchNormalization"
    values = {name: excerpt.value_of(name) for name in excerpt.inputs if has_norm}
    proto = excerpt.model(excerpt.nodes, [], {name: value for name, value in values.items() if value is not None})
    for name in excerpt.real_names.keys() - set(excerpt.inputs) - set(excerpt.outputs):
        proto.graph.value_info.add(name=name, type=excerpt.source.type_of(excerpt.real_names[name]))
    for output in proto.graph.output:
        output.type.CopyFrom(excerpt.source.type_of(excerpt.real_names[output.name]))
    _move_pads_to_inputs(proto.graph)
    model = onnx_ir.from_proto(proto)
    try:
        # A fold can open the way for the other.
        for _ in excerpt.nodes[1:]:
            _rules().apply_to_model(model)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise NotCoveredError("ONNX Script can't fold this form") from error
    RemoveUnusedNodesPass()(model)
    graph = onnx_ir.to_proto(model).graph
    if len(graph.node) != 1:
        raise NotCoveredError("only constant statistics, and constant zero padding of the spatial axes, can be folded")
    # The folded weights keep the old ones' names.
    changed = {each.name: each for each in graph.initializer if has_norm and each.name in graph.node[0].input}
    graph.node[0].input[:] = [f"folded_{name}" if name in changed else name for name in graph.node[0].input]
    weights = [numpy_helper.from_array(numpy_helper.to_array(each), f"folded_{name}") for name, each in changed.items()]
    return Replacement([node.name for node in excerpt.nodes], list(graph.node), weights)


def _move_pads_to_inputs(graph: GraphProto) -> None:
    """ONNX Script knows only the Pad of opset 11 and later."""
    pad = graph.node[0]
    old = {attribute.name: attribute for attribute in pad.attribute}
    if pad.op_type == "Pad" and "pads" in old:
        fill = old["value"].f if "value" in old else 0.0
        for name, value in (("pads", np.array(old["pads"].ints, np.int64)), ("fill", np.array(fill, np.float32))):
            graph.initializer.append(numpy_helper.from_array(value, name))
            pad.input.append(name)


def fold_names(chain: Sequence[Node]) -> tuple[str, ...]:
    return tuple(FOLD_NAMES[node.op] for node in chain if node.op in FOLD_NAMES)


@cache
def _rules() -> Any:
    # It takes a second to import, which models without such chains are spared.
    from onnxscript.rewriter import RewriteRuleSet
    from onnxscript.rewriter.rules import common

    return RewriteRuleSet(
        [
            common.normalize_pad_format_conv_rule,
            common.fuse_pad_into_conv_rule,
            common.fuse_batchnorm_into_conv_rule,
            common.fuse_batchnorm_into_conv_transpose_rule,
            common.fuse_batchnorm_into_gemm_rule,
        ]
    )
