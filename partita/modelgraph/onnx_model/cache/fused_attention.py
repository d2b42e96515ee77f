"""Adapts the attention operators that append to a cache by themselves.

They take the past's length for the number of earlier tokens, or want the cache's valid rows first. So they are written
as Concat, MatMul and Softmax, which any device has, and whose scores the mask can reach. Where no device needs that,
GroupQueryAttention stays and gets its rows reordered: a 4-bit model turns another order of summing into other tokens.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto, helper

from partita.basics.errors import quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.editor import Editor, additive_mask, scalar
from partita.modelgraph.onnx_model.cache.obstacles import in_the_way
from partita.modelgraph.onnx_model.plain_attention import (
    AddNode,
    Heads,
    attend,
    join_heads,
    rotate,
    split_heads,
    split_packed,
)
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo

_GROUPED = "com.microsoft:GroupQueryAttention"
_TO_THE_END = 2**31 - 1


class Step(NamedTuple):
    """The model's inputs whose second axes tell a step's lengths."""

    mask: str
    tokens: str


class _Form(NamedTuple):
    """Where an operator has its inputs, and what it calls its attributes."""

    inputs: tuple[str, ...]
    """Each one's role. An empty role is an input that isn't supported."""
    heads: str
    is_causal: tuple[str, int]
    """The attribute, and its default."""
    others: tuple[str, ...]
    """The other attributes that are supported, or that change nothing here."""


_FORMS = {
    "Attention": _Form(
        ("query", "key", "value", "bias", "past_key", "past_value"),
        "q_num_heads",
        ("is_causal", 0),
        ("softmax_precision", "qk_matmul_output_mode", "left_window_size"),
    ),
    _GROUPED: _Form(
        ("query", "key", "value", "past_key", "past_value", "lengths", "total", "cos", "sin", "positions", "bias"),
        "num_heads",
        ("causal", 1),
        ("local_window_size", "do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    ),
    "com.microsoft:MultiHeadAttention": _Form(
        ("query", "key", "value", "", "", "bias", "past_key", "past_value"),
        "num_heads",
        ("unidirectional", 0),
        ("mask_filter_value",),
    ),
}


def is_fused_attention(node: ir.Node) -> bool:
    return node.op in _FORMS


def lacks_inputs(node: ir.Node) -> bool:
    """Whether an attention operator has no query, or only a part of the inputs that go together."""
    roles = _inputs(node).keys()
    pairs = [{"key", "value"}, {"past_key", "past_value"}]
    needed = {"query"}.union(*(pair for pair in pairs if pair & roles))
    if node.attribute("do_rotary", 0):
        needed |= {"cos", "sin"}
    return not needed <= roles or (node.op == "Attention" and "key" not in roles)


def cache_ports(node: ir.Node) -> list[tuple[str, str, str]]:
    """Return the past, the source of the new rows and the present, for an attention operator's keys and values."""
    inputs = _inputs(node) if is_fused_attention(node) else {}
    return [
        (inputs[f"past_{part}"], inputs.get(part, inputs["query"]), present)
        for part, present in zip(("key", "value"), node.outputs[1:], strict=False)
        if f"past_{part}" in inputs
    ]


def head_size(node: ir.Node, infos: Mapping[str, TensorInfo]) -> int:
    """Return the size of a query's or key's head, which onnxruntime-genai's builder leaves open in the cache."""
    inputs, (heads, shared_heads) = _inputs(node), _head_counts(node, infos)
    shape = infos[inputs["query"]].shape or (None,)
    if isinstance(size := shape[-1], int) and heads:
        return size if len(shape) == 4 else size // (heads if "key" in inputs else heads + 2 * shared_heads)
    past = infos[inputs["past_key"]].shape if "past_key" in inputs else None
    if past and isinstance(past[-1], int):
        return past[-1]
    raise in_the_way(node, "has heads of an unknown size. Give the cache's last size with --dim.")


def unfuse(editor: Editor, node: ir.Node, infos: Mapping[str, TensorInfo], step: Step) -> None:
    """Replace the node by plain ones that also ignore the keys for which the mask has 0."""
    _check_supported(node)
    editor.at(node)
    inputs, heads = _inputs(node), Heads(*_head_counts(node, infos), head_size(node, infos))
    dtype = infos[inputs["query"]].dtype
    op = _with_floats_as(dtype, editor)
    query, key, value = _in_heads(op, node, infos, heads)
    if node.attribute("do_rotary", 0):
        query, key = (_rotated(editor, node, infos, step, each) for each in (query, key))
    if "past_key" in inputs:
        key, value = op("Concat", inputs["past_key"], key, axis=2), op("Concat", inputs["past_value"], value, axis=2)
    is_visible, biases = _visible_keys(editor, node, step), []
    if bias := inputs.get("bias"):
        if infos[bias].dtype == TensorProto.BOOL:
            is_visible = op("And", is_visible, bias)
        else:
            biases.append(bias)
    biases.append(additive_mask(editor, is_visible, dtype))
    scale, softcap = node.attribute("scale", 0.0), node.attribute("softcap", 0.0)
    result = attend(op, query, key, value, biases, heads, scale, softcap)
    if len(infos[inputs["query"]].shape or ()) != 4:
        result = join_heads(op, result)
    editor.replace(node, dict(zip(node.outputs, (result, key, value), strict=False)))


def can_stay(node: ir.Node, infos: Mapping[str, TensorInfo], length: int) -> bool:
    """Whether `keep_fused` can adapt the node. onnxruntime wants a row of cosines for each key, padding included."""
    inputs = _inputs(node)
    rows = (infos[inputs["cos"]].shape or (None,))[0] if "cos" in inputs else 2 * length
    return node.op == _GROUPED and "bias" not in inputs and isinstance(rows, int) and rows >= 2 * length


def keep_fused(editor: Editor, node: ir.Node, step: Step) -> None:
    """Give a GroupQueryAttention buffers with the valid rows first, and take the new rows from where it writes them.

    It requires a batch of 1.
    """
    _check_supported(node)
    editor.at(node)
    op, inputs = editor.op, _inputs(node)
    past, total = _lengths(editor, step)
    new, mask = op("Sub", total, past), op("Cast", op("Gather", step.mask, 0), to=TensorProto.INT64)
    valid = op("ReduceSum", op("Slice", mask, [0], op("Reshape", past, [1])))
    # Equal values keep their order. The rows after the valid ones only make room.
    _, order = editor.add(helper.make_node("TopK", [mask, op("Reshape", total, [1])], []), count=2)
    order = op("Min", order, op("Sub", past, 1))
    changed = {
        **{role: op("Gather", inputs[role], order, axis=2) for role in ("past_key", "past_value")},
        "lengths": op("Cast", op("Add", valid, op("Sub", new, 1)), to=TensorProto.INT32),
        "total": op("Cast", total, to=TensorProto.INT32),
    }
    operands = [changed.get(role, name) for role, name in zip(_FORMS[node.op].inputs, node.inputs, strict=False)]
    adapted = NodeProto(op_type=node.proto.op_type, domain=node.proto.domain, attribute=node.proto.attribute)
    adapted.input.extend(operands)
    result, *buffers = editor.add(adapted, count=3)
    written = op("Add", valid, op("Range", 0, new, 1))
    presents = [
        op("Concat", inputs[role], op("Gather", buffer, written, axis=2), axis=2)
        for role, buffer in zip(("past_key", "past_value"), buffers, strict=True)
    ]
    editor.replace(node, dict(zip(node.outputs, (result, *presents), strict=False)))


def _inputs(node: ir.Node) -> dict[str, str]:
    return {role: name for role, name in zip(_FORMS[node.op].inputs, node.inputs, strict=False) if role and name}


def _head_counts(node: ir.Node, infos: Mapping[str, TensorInfo]) -> tuple[int, int]:
    """Return how many heads the queries have, and how many the keys."""
    query, key = (infos[name].shape or () if name else () for name in node.inputs[:2])
    if len(query) == len(key) == 4 and isinstance(query[1], int) and isinstance(key[1], int):
        return query[1], key[1]
    heads = node.attribute(_FORMS[node.op].heads, 0)
    return heads, node.attribute("kv_num_heads", heads)


def _check_supported(node: ir.Node) -> None:
    form = _FORMS[node.op]
    known = {form.heads, form.is_causal[0], "kv_num_heads", "scale", "softcap", *form.others}
    is_off = (0, -1, "NONE")
    extras = [
        f"the attribute {quoted(each.name)}"
        for each in node.proto.attribute
        if each.name not in known
        if node.attribute(each.name) not in is_off
    ]
    extras += [
        f"the input {quoted(name)}" for at, name in enumerate(node.inputs) if name and not any(form.inputs[at:][:1])
    ]
    extras += [f"the output {quoted(name)}" for name in node.outputs[3:] if name]
    if extras:
        raise in_the_way(node, f"has {extras[0]}, which isn't supported. Export the model with plain attention.")


def _with_floats_as(dtype: int, editor: Editor) -> AddNode[str]:
    def op(op_type: str, *operands: Any, **attributes: Any) -> str:
        typed = (scalar(each, dtype) if isinstance(each, float) else each for each in operands)
        return editor.op(op_type, *typed, **attributes)

    return op


def _in_heads(op: AddNode[str], node: ir.Node, infos: Mapping[str, TensorInfo], heads: Heads) -> list[str]:
    """Return the queries, keys and values, each as [batch, heads, tokens, head size]."""
    inputs = _inputs(node)
    if "key" not in inputs:
        return split_packed(op, inputs["query"], heads)
    counts = [(inputs["query"], heads.q_count), (inputs["key"], heads.kv_count), (inputs["value"], heads.kv_count)]
    return [name if len(infos[name].shape or ()) == 4 else split_heads(op, name, count, -1) for name, count in counts]


def _lengths(editor: Editor, step: Step) -> tuple[str, str]:
    """Return the number of earlier tokens' keys, and that of all keys."""
    total, new = (editor.op("Gather", editor.op("Shape", name), 1) for name in step)
    return editor.op("Sub", total, new), total


def _visible_keys(editor: Editor, node: ir.Node, step: Step) -> str:
    """Return which keys each query sees, as booleans that broadcast to [batch, heads, tokens, keys]."""
    op = editor.op
    is_visible = op("Cast", op("Reshape", step.mask, [0, 1, 1, -1]), to=TensorProto.BOOL)
    is_causal = node.attribute(*_FORMS[node.op].is_causal)
    # One operator counts the query's own key in its window, and the other doesn't.
    window = max(node.attribute("local_window_size", 0), node.attribute("left_window_size", -1) + 1)
    if is_causal or window:
        past, total = _lengths(editor, step)
        distances = op("Sub", op("Reshape", op("Range", past, total, 1), [-1, 1]), op("Range", 0, total, 1))
        for is_near in [op("Greater", distances, -1)] * is_causal + [op("Less", distances, window)] * bool(window):
            is_visible = op("And", is_visible, is_near)
    return is_visible


def _rotated(editor: Editor, node: ir.Node, infos: Mapping[str, TensorInfo], step: Step, tensor: str) -> str:
    """Apply the node's rotary position embedding to its queries or keys."""
    op, inputs = editor.op, _inputs(node)
    table = infos[inputs["cos"]] if "cos" in inputs else TensorInfo()
    pairs = (table.shape or (None,))[-1]
    if not isinstance(pairs, int):
        raise in_the_way(node, "has a table of cosines of an unknown width. Export the model with constant tables.")
    positions = inputs.get("positions") or _positions_from_mask(editor, node, step)
    cos, sin = (op("Reshape", op("Gather", inputs[name], positions), [0, 1, -1, pairs]) for name in ("cos", "sin"))
    return rotate(op, tensor, cos, sin, head_size(node, infos), pairs, bool(node.attribute("rotary_interleaved", 0)))


def _positions_from_mask(editor: Editor, node: ir.Node, step: Step) -> str:
    """Count the tokens before each new one, as GroupQueryAttention does. Padding must stay within the table."""
    op, inputs = editor.op, _inputs(node)
    counts = op("CumSum", op("Cast", step.mask, to=TensorProto.INT32), 1)
    past, _ = _lengths(editor, step)
    new = op("Slice", counts, op("Reshape", past, [1]), [_TO_THE_END], [1])
    rows = op("Cast", op("Gather", op("Shape", inputs["cos"]), 0), to=TensorProto.INT32)
    return op("Sub", op("Min", new, rows), scalar(1, TensorProto.INT32))
