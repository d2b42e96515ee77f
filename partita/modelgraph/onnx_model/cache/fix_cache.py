"""Applies `--cache`.

The past gets a fixed length, with the valid rows last, and the mask hides the rows before them. To the decoder that is
a sequence with padding on the left, so causal masks, sliding windows and relative biases work as they are. The pass
supplies a mask and positions to a decoder that lacks them, and cuts each output of the cache down to its new rows.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnx import TensorProto, TypeProto, helper

from partita.basics.errors import quoted
from partita.modelgraph.fixed_cache import CacheTensor, FixedCache
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.decoder import Decoder, find_appends, find_decoder
from partita.modelgraph.onnx_model.cache.editor import Editor, additive_mask
from partita.modelgraph.onnx_model.cache.fused_attention import Step, can_stay, is_fused_attention, keep_fused, unfuse
from partita.modelgraph.onnx_model.cache.obstacles import cache_error, in_the_way
from partita.modelgraph.onnx_model.cache.positions import supply_positions
from partita.modelgraph.onnx_model.cache.sizes import Sizes, with_dims
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.passes.remove_unused import remove_unused
from partita.modelgraph.onnx_model.shapes.tensor_info import Shape
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.size_formulas import named_formula

_Declared = Mapping[str, tuple[int, list[int | str | None]]]
"""The type and shape of some inputs."""


def fix_cache(model: TypedModel, length: int, may_stay_fused: bool) -> TypedModel:
    """Give a decoder a cache of `length` rows, with the interface that `FixedCache` describes.

    `may_stay_fused` says that the devices take any operator.

    Requires: the reading passes have run.
    Ensures: `cache` is set, and the reading passes can run again. Only the number of new tokens is left open of the
    cache's, the mask's and the tokens' sizes. That the model computes what it did is for the caller to check.
    """
    decoder = find_decoder(model)
    names = ir.Names(ir.tensor_names(model.graph))
    mask, positions = decoder.mask or names.fresh("attention_mask"), names.fresh("position_ids")
    past, tokens = _dimension_names(model, decoder)
    ids = next(iter(decoder.token_axes))
    step, is_open = Step(mask, ids), (model.input_infos[ids].shape or ())[1] != 1
    inputs = _fixed_inputs(model, decoder, mask, past, tokens if is_open else 1)
    inputs[positions] = (TensorProto.INT64, [1, tokens if is_open else 1])
    infos, editor = model.shapes.infos, Editor(_with_inputs(model, inputs))
    for node in dict.fromkeys(each.node for each in decoder.appends if is_fused_attention(each.node)):
        if may_stay_fused and inputs[mask][1][0] == 1 and can_stay(node, infos, length):
            keep_fused(editor, node, step)
        else:
            unfuse(editor, node, infos, step)
    model = remove_unused(editor.result())

    sizes = Sizes(model, past, tokens if is_open else None)
    editor = Editor(model)
    token_outputs = _token_outputs(model, decoder, sizes)
    has_positions = supply_positions(editor, model, sizes, positions)
    if decoder.mask is None:
        _mask_scores(editor, model, sizes, step)
    model = fix_inputs(editor.result())
    model = _giving_new_rows(model)
    kept = tuple(name for name in model.graph.inputs if has_positions or name != positions)
    cache = FixedCache(
        length=length,
        tensors=[CacheTensor(input=each.input, output=each.output, axis=each.axis) for each in decoder.appends],
        dimension=tokens,
        token_axes=decoder.token_axes | token_outputs,
        mask=mask,
        adds_mask=decoder.mask is None,
        positions=positions if has_positions else None,
    )
    return with_dims(replace(model, graph=replace(model.graph, inputs=kept), cache=cache), {past: length})


def _dimension_names(model: TypedModel, decoder: Decoder) -> tuple[str, str]:
    """Return names for the past's length and the number of new tokens. The second is the model's own if it can be."""
    ids = next(iter(decoder.token_axes))
    size = (model.input_infos[ids].shape or ())[1]
    if isinstance(size, int) and size != 1:
        raise cache_error(
            f"the input {quoted(ids)} is fixed at {size:,} tokens. Leave that size open, and set --prompt-chunk."
        )
    others = (info for name, info in model.input_infos.items() if name not in (*decoder.token_axes, decoder.mask))
    names = ir.Names(str(each) for info in others for each in info.shape or ())
    return names.fresh("cache_length"), names.fresh(
        str(size) if size and str(size).isidentifier() else "sequence_length"
    )


def _fixed_inputs(
    model: TypedModel, decoder: Decoder, mask: str, past: str, tokens: str | int
) -> dict[str, tuple[int, list[int | str | None]]]:
    """Return every tensor input's type and shape, with the batch at 1 unless the user fixed it."""
    infos = {name: info for name, info in model.variable_inputs.items() if info.shape and not info.container}
    first = (infos[next(iter(decoder.token_axes))].shape or ())[0]
    batch = first if isinstance(first, int) else 1
    shapes = {name: _with_batch(info.shape or (), batch) for name, info in infos.items()}
    for name, axis in decoder.token_axes.items():
        shapes[name][axis] = tokens
    for each in decoder.appends:
        if isinstance(each.shape[each.axis], int):
            raise cache_error(
                f"the input {quoted(each.input)} has a fixed length already. Remove the --dim or --shape that fixes "
                "it, or export the model with that length open."
            )
        shape = shapes[each.input] = _with_batch(each.shape, batch)
        shape[each.axis] = past
        for axis, size in enumerate(shape):
            if axis != each.axis and not isinstance(size, int):
                label = size or f"{each.input}[{axis}]"
                raise cache_error(
                    f"the input {quoted(each.input)} has the open size {quoted(label)}. Fix it with --dim."
                )
    return {name: (infos[name].dtype, shape) for name, shape in shapes.items()} | {
        mask: (infos[mask].dtype if decoder.mask else TensorProto.INT64, [batch, f"{tokens} + {past}"])
    }


def _with_batch(shape: Shape, batch: int) -> list[int | str | None]:
    sizes: list[int | str | None] = [size if isinstance(size, int | None) else str(size) for size in shape]
    first = sizes[0]
    if len(sizes) > 1 and not isinstance(first, int) and not (first and named_formula(first)):
        sizes[0] = batch
    return sizes


def _with_inputs(model: TypedModel, inputs: _Declared) -> TypedModel:
    """Declare these inputs, of which the new ones come last. The user's sizes and types are applied by now."""
    main = model.graph
    declared = {name: _without_sizes(each) for name, each in main.declared.items()}
    declared |= {name: main.declared[name] for name in main.inputs}
    declared |= {name: helper.make_tensor_type_proto(*each) for name, each in inputs.items()}
    graph = replace(main, inputs=tuple(dict.fromkeys((*main.inputs, *inputs))), declared=declared)
    options = replace(model.options, inputs=model.options.inputs | {"dim": {}, "shape": {}, "tensor_type": {}})
    return fix_inputs(replace(model, graph=graph, options=options))


def _without_sizes(declared: TypeProto) -> TypeProto:
    """Drop the names of open sizes, which are the growing model's."""
    copy = TypeProto()
    copy.CopyFrom(declared)
    for size in copy.tensor_type.shape.dim:
        size.ClearField("dim_param")
    return copy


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


def _mask_scores(editor: Editor, model: TypedModel, sizes: Sizes, step: Step) -> None:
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
        dtype = infos[each.output].dtype
        editor.give_out(
            each.output, each.rows if infos[each.rows].dtype == dtype else editor.op("Cast", each.rows, to=dtype)
        )
    return remove_unused(editor.result())
