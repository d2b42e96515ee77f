"""Adapts the attention operators that append to a cache by themselves.

They take the past's length for the number of earlier tokens, or want the cache's valid rows first. So they are written
as Concat, MatMul and Softmax, which any device has, and whose scores the mask can reach. Where no device needs that,
GroupQueryAttention stays and gets its rows reordered. Its sums then keep their order, which matters to a 4-bit model:
that rounds its activations, so a change in the last bit can lead to other tokens.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.attention_nodes import (
    OPERATORS,
    check_supported,
    head_counts,
    head_size,
    inputs_of,
)
from partita.modelgraph.onnx_model.cache.editor import Editor, additive_mask, scalar
from partita.modelgraph.onnx_model.cache.obstacles import in_the_way
from partita.modelgraph.onnx_model.plain_attention import (
    GROUP_QUERY,
    AddNode,
    Heads,
    attend,
    join_heads,
    rotate,
    split_heads,
    split_packed,
)
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo

_TO_THE_END = 2**31 - 1


class StepInputs(NamedTuple):
    """The model's inputs whose second axes tell a step's lengths."""

    mask: str
    tokens: str


def unfuse(editor: Editor, node: ir.Node, infos: Mapping[str, TensorInfo], step: StepInputs) -> None:
    """Replace the node by plain ones that also ignore the keys for which the mask has 0."""
    check_supported(node)
    editor.at(node)
    inputs, heads = inputs_of(node), Heads(*head_counts(node, infos), head_size(node, infos))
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


def can_stay_fused(node: ir.Node, infos: Mapping[str, TensorInfo], length: int) -> bool:
    """Whether `keep_fused` can adapt the node. onnxruntime wants a row of cosines for each key, padding included."""
    inputs = inputs_of(node)
    rows = (infos[inputs["cos"]].shape or (None,))[0] if "cos" in inputs else 2 * length
    return node.op == GROUP_QUERY and "bias" not in inputs and isinstance(rows, int) and rows >= 2 * length


def keep_fused(editor: Editor, node: ir.Node, step: StepInputs) -> None:
    """Give a GroupQueryAttention buffers with the valid rows first, and take the new rows from where it writes them.

    It requires a batch of 1.
    """
    check_supported(node)
    editor.at(node)
    op, inputs = editor.op, inputs_of(node)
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
    operands = [changed.get(role, name) for role, name in zip(OPERATORS[node.op].inputs, node.inputs, strict=False)]
    adapted = NodeProto(op_type=node.proto.op_type, domain=node.proto.domain, attribute=node.proto.attribute)
    adapted.input.extend(operands)
    result, *buffers = editor.add(adapted, count=3)
    written = op("Add", valid, op("Range", 0, new, 1))
    presents = [
        op("Concat", inputs[role], op("Gather", buffer, written, axis=2), axis=2)
        for role, buffer in zip(("past_key", "past_value"), buffers, strict=True)
    ]
    editor.replace(node, dict(zip(node.outputs, (result, *presents), strict=False)))


def _with_floats_as(dtype: int, editor: Editor) -> AddNode[str]:
    def op(op_type: str, *operands: Any, **attributes: Any) -> str:
        typed = (scalar(each, dtype) if isinstance(each, float) else each for each in operands)
        return editor.op(op_type, *typed, **attributes)

    return op


def _in_heads(op: AddNode[str], node: ir.Node, infos: Mapping[str, TensorInfo], heads: Heads) -> list[str]:
    """Return the queries, keys and values, each as [batch, heads, tokens, head size]."""
    inputs = inputs_of(node)
    if "key" not in inputs:
        return split_packed(op, inputs["query"], heads)
    counts = [(inputs["query"], heads.q_count), (inputs["key"], heads.kv_count), (inputs["value"], heads.kv_count)]
    return [name if len(infos[name].shape or ()) == 4 else split_heads(op, name, count, -1) for name, count in counts]


def _lengths(editor: Editor, step: StepInputs) -> tuple[str, str]:
    """Return the number of earlier tokens' keys, and that of all keys."""
    total, new = (editor.op("Gather", editor.op("Shape", name), 1) for name in step)
    return editor.op("Sub", total, new), total


def _visible_keys(editor: Editor, node: ir.Node, step: StepInputs) -> str:
    """Return which keys each query sees, as booleans that broadcast to [batch, heads, tokens, keys]."""
    op = editor.op
    is_visible = op("Cast", op("Reshape", step.mask, [0, 1, 1, -1]), to=TensorProto.BOOL)
    is_causal = node.attribute(*OPERATORS[node.op].is_causal)
    # One operator counts the query's own key in its window, and the other doesn't.
    window = max(node.attribute("local_window_size", 0), node.attribute("left_window_size", -1) + 1)
    if is_causal or window:
        past, total = _lengths(editor, step)
        distances = op("Sub", op("Reshape", op("Range", past, total, 1), [-1, 1]), op("Range", 0, total, 1))
        for is_near in [op("Greater", distances, -1)] * is_causal + [op("Less", distances, window)] * bool(window):
            is_visible = op("And", is_visible, is_near)
    return is_visible


def _rotated(editor: Editor, node: ir.Node, infos: Mapping[str, TensorInfo], step: StepInputs, tensor: str) -> str:
    """Apply the node's rotary position embedding to its queries or keys."""
    op, inputs = editor.op, inputs_of(node)
    table = infos[inputs["cos"]] if "cos" in inputs else TensorInfo()
    pairs = (table.shape or (None,))[-1]
    if not isinstance(pairs, int):
        raise in_the_way(node, "has a table of cosines of an unknown width. Export the model with constant tables.")
    positions = inputs.get("positions") or _positions_from_mask(editor, node, step)
    cos, sin = (op("Reshape", op("Gather", inputs[name], positions), [0, 1, -1, pairs]) for name in ("cos", "sin"))
    return rotate(op, tensor, cos, sin, head_size(node, infos), pairs, bool(node.attribute("rotary_interleaved", 0)))


def _positions_from_mask(editor: Editor, node: ir.Node, step: StepInputs) -> str:
    """Count the tokens before each new one, as GroupQueryAttention does. Padding must stay within the table."""
    op, inputs = editor.op, inputs_of(node)
    counts = op("CumSum", op("Cast", step.mask, to=TensorProto.INT32), 1)
    past, _ = _lengths(editor, step)
    new = op("Slice", counts, op("Reshape", past, [1]), [_TO_THE_END], [1])
    rows = op("Cast", op("Gather", op("Shape", inputs["cos"]), 0), to=TensorProto.INT32)
    return op("Sub", op("Min", new, rows), scalar(1, TensorProto.INT32))
