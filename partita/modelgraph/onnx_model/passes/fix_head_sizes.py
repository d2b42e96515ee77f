"""Fixes the size of a head in the cache's inputs, which onnxruntime-genai's builder leaves open."""

from dataclasses import replace

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.typed_model import TypedModel

_PAST_KEY_AND_VALUE = slice(3, 5)


def fix_head_sizes(model: TypedModel) -> TypedModel:
    """Give each input that is a GroupQueryAttention's past the only last size that the node takes.

    The inputs are fixed one by one, since layers whose heads differ may share the dimension's name.

    Requires: `fix_inputs` has run.
    Ensures: `input_infos` has those sizes, so that none is assumed or made up. The graph is unchanged.
    """
    fixed: dict[str, TensorInfo] = {}
    for node in model.graph.nodes:
        for name in node.inputs[_PAST_KEY_AND_VALUE] if node.op == "com.microsoft:GroupQueryAttention" else ():
            past = model.input_infos.get(name)
            if past and past.shape and not isinstance(past.shape[-1], int) and (size := _head_size(model, node, past)):
                fixed[name] = past._replace(shape=(*past.shape[:-1], size))
    return replace(model, input_infos={**model.input_infos, **fixed}) if fixed else model


def _head_size(model: TypedModel, node: ir.Node, past: TensorInfo) -> int | None:
    query = model.shapes.infos.get(node.inputs[0])
    # A quantized cache may pack two numbers into each element.
    if not query or not query.shape or query.dtype != past.dtype:
        return None
    is_packed = not node.inputs[1]
    heads: int = node.attribute("num_heads", 0) + 2 * is_packed * node.attribute("kv_num_heads", 0)
    width = query.shape[-1]
    return width // heads if isinstance(width, int) and heads > 0 else None
