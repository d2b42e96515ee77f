"""Reads the inputs and attributes of the attention operators that append to a cache by themselves."""

from collections.abc import Mapping
from typing import NamedTuple

from partita.basics.errors import quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.obstacles import in_the_way
from partita.modelgraph.onnx_model.plain_attention import GROUP_QUERY, MULTI_HEAD, SWITCHED_OFF
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo


class _Operator(NamedTuple):
    """Where an operator has its inputs, and what it calls its attributes."""

    inputs: tuple[str, ...]
    """Each one's role. An empty role is an input that isn't supported."""
    heads: str
    is_causal: tuple[str, int]
    """The attribute, and its default."""
    others: tuple[str, ...]
    """The other attributes that are supported, or that change nothing here."""


OPERATORS = {
    "Attention": _Operator(
        ("query", "key", "value", "bias", "past_key", "past_value"),
        "q_num_heads",
        ("is_causal", 0),
        ("softmax_precision", "qk_matmul_output_mode", "left_window_size"),
    ),
    GROUP_QUERY: _Operator(
        ("query", "key", "value", "past_key", "past_value", "lengths", "total", "cos", "sin", "positions", "bias"),
        "num_heads",
        ("causal", 1),
        ("local_window_size", "do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    ),
    MULTI_HEAD: _Operator(
        ("query", "key", "value", "", "", "bias", "past_key", "past_value"),
        "num_heads",
        ("unidirectional", 0),
        ("mask_filter_value",),
    ),
}


def is_fused_attention(node: ir.Node) -> bool:
    return node.op in OPERATORS


def lacks_inputs(node: ir.Node) -> bool:
    """Whether an attention operator has no query, or only a part of the inputs that go together."""
    roles = inputs_of(node).keys()
    pairs = [{"key", "value"}, {"past_key", "past_value"}]
    needed = {"query"}.union(*(pair for pair in pairs if pair & roles))
    if node.attribute("do_rotary", 0):
        needed |= {"cos", "sin"}
    return not needed <= roles or (node.op == "Attention" and "key" not in roles)


def cache_ports(node: ir.Node) -> list[tuple[str, str, str]]:
    """Return the past, the source of the new rows and the present, for an attention operator's keys and values."""
    inputs = inputs_of(node) if is_fused_attention(node) else {}
    return [
        (inputs[f"past_{part}"], inputs.get(part, inputs["query"]), present)
        for part, present in zip(("key", "value"), node.outputs[1:], strict=False)
        if f"past_{part}" in inputs
    ]


def head_size(node: ir.Node, infos: Mapping[str, TensorInfo]) -> int:
    """Return the size of a query's or key's head, which onnxruntime-genai's builder leaves open in the cache."""
    inputs, (heads, shared_heads) = inputs_of(node), head_counts(node, infos)
    shape = infos[inputs["query"]].shape or (None,)
    if isinstance(size := shape[-1], int) and heads:
        return size if len(shape) == 4 else size // (heads if "key" in inputs else heads + 2 * shared_heads)
    past = infos[inputs["past_key"]].shape if "past_key" in inputs else None
    if past and isinstance(past[-1], int):
        return past[-1]
    raise in_the_way(node, "has heads of an unknown size. Give the cache's last size with --dim.")


def inputs_of(node: ir.Node) -> dict[str, str]:
    """Return the inputs that the node has, by their roles."""
    return {role: name for role, name in zip(OPERATORS[node.op].inputs, node.inputs, strict=False) if role and name}


def head_counts(node: ir.Node, infos: Mapping[str, TensorInfo]) -> tuple[int, int]:
    """Return how many heads the queries have, and how many the keys."""
    query, key = (infos[name].shape or () if name else () for name in node.inputs[:2])
    if len(query) == len(key) == 4 and isinstance(query[1], int) and isinstance(key[1], int):
        return query[1], key[1]
    heads = node.attribute(OPERATORS[node.op].heads, 0)
    return heads, node.attribute("kv_num_heads", heads)


def check_supported(node: ir.Node) -> None:
    """Refuse a node with an attribute, an input or an output that the pass would lose."""
    operator = OPERATORS[node.op]
    known = {operator.heads, operator.is_causal[0], "kv_num_heads", "scale", "softcap", *operator.others}
    extras = [
        f"the attribute {quoted(each.name)}"
        for each in node.proto.attribute
        if each.name not in known
        if node.attribute(each.name) not in SWITCHED_OFF
    ]
    extras += [
        f"the input {quoted(name)}" for at, name in enumerate(node.inputs) if name and not any(operator.inputs[at:][:1])
    ]
    extras += [f"the output {quoted(name)}" for name in node.outputs[3:] if name]
    if extras:
        raise in_the_way(node, f"has {extras[0]}, which isn't supported. Export the model with plain attention.")
