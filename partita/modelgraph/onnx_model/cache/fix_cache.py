"""Applies `--cache`.

The past gets a fixed length, with the valid rows last, and the mask hides the rows before them. To the decoder that is
a sequence with padding on the left, so causal masks, sliding windows and relative biases work as they are. The pass
supplies a mask and positions to a decoder that lacks them, and cuts each output of the cache down to its new rows.
"""

from dataclasses import replace

from onnx import TensorProto

from partita.basics.errors import quoted
from partita.modelgraph.fixed_cache import CacheTensor, FixedCache
from partita.modelgraph.onnx_model.cache.attention_nodes import is_fused_attention
from partita.modelgraph.onnx_model.cache.decoder import Decoder, find_appends, find_decoder
from partita.modelgraph.onnx_model.cache.editor import Editor, additive_mask
from partita.modelgraph.onnx_model.cache.fixed_inputs import interface_for, with_interface
from partita.modelgraph.onnx_model.cache.fused_attention import StepInputs, can_stay_fused, keep_fused, unfuse
from partita.modelgraph.onnx_model.cache.obstacles import in_the_way
from partita.modelgraph.onnx_model.cache.positions import supply_positions
from partita.modelgraph.onnx_model.cache.sizes import Sizes
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.typed_model import TypedModel


def fix_cache(model: TypedModel, length: int, may_stay_fused: bool) -> TypedModel:
    """Give a decoder a cache of `length` rows, with the interface that `FixedCache` describes.

    `may_stay_fused` says that the devices take any operator.

    Requires: the reading passes have run.
    Ensures: `cache` is set, and the reading passes can run again. Only the number of new tokens is left open of the
    cache's, the mask's and the tokens' sizes. That the model computes what it did is for the caller to check.
    """
    decoder = find_decoder(model)
    interface = interface_for(model, decoder)
    step = StepInputs(interface.mask, decoder.ids)

    editor, infos = Editor(with_interface(model, decoder, interface)), model.shapes.infos
    for node in dict.fromkeys(each.node for each in decoder.appends if is_fused_attention(each.node)):
        if may_stay_fused and interface.batch == 1 and can_stay_fused(node, infos, length):
            keep_fused(editor, node, step)
        else:
            unfuse(editor, node, infos, step)
    model = editor.result()

    editor, sizes = Editor(model), Sizes(model, interface.past, interface.tokens if interface.takes_many else None)
    token_outputs = _token_outputs(model, decoder, sizes)
    has_positions = supply_positions(editor, model, sizes, interface.positions)
    if decoder.mask is None:
        _mask_scores(editor, model, sizes, step)
    model = _giving_new_rows(editor.result())

    cache = FixedCache(
        length=length,
        tensors=[CacheTensor(input=each.input, output=each.output, axis=each.axis) for each in decoder.appends],
        dimension=interface.tokens,
        token_axes=decoder.token_axes | token_outputs,
        mask=interface.mask,
        adds_mask=decoder.mask is None,
        positions=interface.positions if has_positions else None,
    )
    inputs = tuple(name for name in model.graph.inputs if has_positions or name != interface.positions)
    return replace(model, graph=replace(model.graph, inputs=inputs), cache=cache).with_dims({interface.past: length})


def _token_outputs(model: TypedModel, decoder: Decoder, sizes: Sizes) -> dict[str, int]:
    """Return the token axis of each output but the cache's, and refuse one from which padding couldn't be cut."""
    caches = {each.output for each in decoder.appends}
    from_tokens = reached_from(model.graph, decoder.token_axes)
    writers = {name: node for node in model.graph.nodes for name in node.outputs}
    found = {}
    for name in model.graph.outputs:
        if name in caches or name not in from_tokens or name not in writers:
            continue
        axes = sizes.token_axes(name)
        if len(axes) != 1 or sizes.past_axes(name):
            raise in_the_way(
                writers[name],
                f"makes the output {quoted(name)}, which has no axis with just an entry for each new token, so "
                "padding would change it. Export the model without it, or with its value for every token.",
            )
        found[name] = axes[0]
    return found


def _mask_scores(editor: Editor, model: TypedModel, sizes: Sizes, step: StepInputs) -> None:
    """Add the mask to the scores of every attention over the cache that doesn't read it yet."""
    for node in model.graph.nodes:
        if node.op == "Softmax" and (axes := sizes.past_axes(node.inputs[0])):
            scores = sizes.infos[node.inputs[0]]
            if axes != [len(scores.shape or ()) - 1]:
                raise in_the_way(node, "doesn't have the keys on its last axis. Export the model with a mask.")
            editor.at(node)
            # An added mask is alike for the whole batch, which some models merge with the heads.
            is_visible = editor.op("Cast", editor.op("Gather", step.mask, 0), to=TensorProto.BOOL)
            masked = editor.op("Add", node.inputs[0], additive_mask(editor, is_visible, scores.dtype))
            editor.redirect(node, {node.inputs[0]: masked})
        elif is_fused_attention(node) and node.inputs[1] and sizes.past_axes(node.inputs[1]):
            unfuse(editor, node, sizes.infos, step)


def _giving_new_rows(model: TypedModel) -> TypedModel:
    editor, infos = Editor(model), model.shapes.infos
    for each in find_appends(model):
        editor.at(each.node)
        rows, dtype = each.rows, infos[each.output].dtype
        editor.give_out(each.output, rows if infos[rows].dtype == dtype else editor.op("Cast", rows, to=dtype))
    return editor.result()
