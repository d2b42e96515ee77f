"""Folds a Pad before a Conv, and a BatchNormalization after it, into the Conv."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from partita.rewrites.excerpt import Array, Excerpt
from partita.rewrites.rule_types import NotCoveredError
from partita.rewrites.site import Site

FOLD_NAMES = {"Pad": "fold-pad", "BatchNormalization": "fold-batch-normalization"}
_ABSORB_A_NORMALIZATION = ("Conv", "ConvTranspose", "Gemm")
_NOT_FOLDABLE = "only constant statistics, and constant zero padding of the spatial axes, can be folded"


def foldable_chains(graph: Graph, refused: Mapping[str, Node]) -> Iterator[list[list[Node]]]:
    """For each Conv beside a refused Pad or BatchNormalization, yield the chains to try, longest first."""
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

    def if_refused(node: Node | None, op: str) -> list[Node]:
        return [node] if node and node.op == op and node.name in refused else []

    for node in graph.nodes:
        if node.op in _ABSORB_A_NORMALIZATION and not node.members and node.inputs and node.outputs:
            pads = if_refused(writers.get(node.inputs[0]), "Pad") if node.op == "Conv" else []
            before = [pad for pad in pads if feeds_only(pad, node)]
            norms = if_refused(readers.get(node.outputs[0], [None])[0], "BatchNormalization")
            after = [norm for norm in norms if feeds_only(node, norm)]
            if before and after:
                yield [[*before, node, *after], [node, *after], [*before, node]]
            elif before or after:
                yield [[*before, node, *after]]


def fold_names(chain: Sequence[Node]) -> tuple[str, ...]:
    return tuple(FOLD_NAMES[node.op] for node in chain if node.op in FOLD_NAMES)


def fold(excerpt: Excerpt) -> Replacement:
    """Replace one of `foldable_chains` by a single node."""
    first, last = excerpt.nodes[0], excerpt.nodes[-1]
    position = int(first.op_type == "Pad")
    host = excerpt.nodes[position]
    inputs, weights = [first.input[0], *host.input[1:]], []
    attributes = {each.name: each for each in host.attribute}
    try:
        if host is not first:
            attributes["pads"] = helper.make_attribute("pads", _joined_pads(excerpt))
            attributes.pop("auto_pad", None)
        if host is not last:
            inputs[1:] = ["folded_weight", "folded_bias"]
            weights = list(map(numpy_helper.from_array, _normalized_weights(excerpt, position), inputs[1:]))
            attributes.pop("beta", None)
    except (LookupError, ValueError, TypeError) as error:
        raise NotCoveredError("a node to fold is malformed") from error
    node = NodeProto(op_type=host.op_type, input=inputs, output=last.output[:1], attribute=attributes.values())
    return Replacement([each.name for each in excerpt.nodes], [node], weights)


def _joined_pads(excerpt: Excerpt) -> list[int]:
    """Return the sum of the Pad's padding and the Conv's own, in the form of the Conv's attribute."""
    pad, conv = Site(excerpt), excerpt.originals[1].attributes
    padded, kernel = (pad.shape(excerpt.tensors[name])[2:] for name in excerpt.nodes[1].input[:2])
    # A row for the starts, and one for the ends.
    pads = np.zeros((2, 2 + len(padded)), np.int64)
    pads[:, pad.setting("axes", 3) or slice(None)] = np.reshape(pad.setting("pads", 1), (2, -1))
    is_zeros = pad.attributes.get("mode", "constant") == "constant" and not np.any(pad.setting("value", 2))
    pad.require(is_zeros and not pads[:, :2].any() and pads.min() >= 0, _NOT_FOLDABLE)
    own = np.reshape(conv.get("pads", [0, 0]), (2, -1))
    if (auto_pad := conv.get("auto_pad")) in ("SAME_UPPER", "SAME_LOWER"):
        pad.require(all(isinstance(size, int) for size in (*padded, *kernel)), f"{auto_pad} needs fixed sizes to fold")
        strides, reach = np.array(conv.get("strides", 1)), (np.array(kernel) - 1) * np.array(conv.get("dilations", 1))
        total = np.maximum(reach - (np.array(padded) - 1) % strides, 0)
        starts = (total + (auto_pad == "SAME_LOWER")) // 2
        own = np.array([starts, total - starts])
    return [int(size) for size in (pads[:, 2:] + own).flat]


def _normalized_weights(excerpt: Excerpt, position: int) -> tuple[Array, Array]:
    """Return the weight and the bias that also do the BatchNormalization's work.

    Outside training, that only scales and shifts each channel.
    """
    host, norm = excerpt.originals[position:]
    if norm.attributes.get("training_mode") or any(excerpt.nodes[-1].output[1:]):
        raise NotCoveredError("it is in training mode")
    names = [name for node in excerpt.nodes[position:] for name in node.input[1:] if name]
    values = [value for name in names if (value := excerpt.value_of(name)) is not None]
    if len(values) < len(names) or values[-1].ndim != 1:
        raise NotCoveredError(_NOT_FOLDABLE)
    weight, *bias, gamma, beta, mean, variance = values
    settings: Mapping[str, Any] = host.attributes
    scale = gamma / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    if host.op == "ConvTranspose":
        groups = settings.get("group", 1)
        scaled = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1) * scale.reshape(groups, 1, -1, 1)
    elif host.op == "Gemm" and not settings.get("transB"):
        scaled = weight * scale
    else:
        scaled = weight.reshape(len(scale), -1) * scale[:, None]
    shift = ((settings.get("beta", 1.0) * bias[0] if bias else 0) - mean) * scale + beta
    return scaled.reshape(weight.shape).astype(weight.dtype), shift.astype(weight.dtype)
