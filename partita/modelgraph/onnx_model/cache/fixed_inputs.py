"""Declares the inputs of a decoder with a fixed cache."""

from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto, TypeProto, helper

from partita.basics.errors import quoted
from partita.modelgraph.graph import Dimension
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.decoder import Append, Decoder
from partita.modelgraph.onnx_model.cache.obstacles import cache_error
from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.shapes.tensor_info import Shape
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.open_sizes import open_axes
from partita.modelgraph.size_formulas import named_formula


class Interface(NamedTuple):
    """The fixed model's names for two inputs, which the original may lack, and for two dimensions."""

    mask: str
    positions: str
    past: str
    tokens: str
    batch: int
    takes_many: bool
    """Whether the number of new tokens is open. Otherwise it is 1."""


def interface_for(model: TypedModel, decoder: Decoder) -> Interface:
    """Keep the model's own names where it has them. The batch is 1 unless the user fixed it."""
    batch, tokens, *_ = model.input_infos[decoder.ids].shape or ()
    if isinstance(tokens, int) and tokens != 1:
        raise cache_error(
            f"the input {quoted(decoder.ids)} is fixed at {tokens:,} tokens. Leave that size open, and set "
            "--prompt-chunk."
        )
    tensors = ir.Names(ir.tensor_names(model.graph))
    others = (info for name, info in model.input_infos.items() if name not in (*decoder.token_axes, decoder.mask))
    dimensions = ir.Names(str(size) for info in others for size in info.shape or ())
    return Interface(
        mask=decoder.mask or tensors.fresh("attention_mask"),
        positions=tensors.fresh("position_ids"),
        past=dimensions.fresh("cache_length"),
        tokens=dimensions.fresh(str(tokens) if tokens and str(tokens).isidentifier() else "sequence_length"),
        batch=batch if isinstance(batch, int) else 1,
        takes_many=tokens != 1,
    )


def with_interface(model: TypedModel, decoder: Decoder, interface: Interface) -> TypedModel:
    """Declare the inputs anew, with the user's sizes in them. Those that the model lacks come last."""
    main, infos = model.graph, model.variable_inputs
    tokens = interface.tokens if interface.takes_many else 1
    shapes = {name: _with_batch(info.shape, interface.batch) for name, info in infos.items() if info.shape}
    for name, axis in decoder.token_axes.items():
        shapes[name][axis] = tokens
    shapes |= {each.input: _cache_shape(each, interface) for each in decoder.appends}
    shapes[interface.mask] = [interface.batch, f"{tokens} + {interface.past}"]
    shapes[interface.positions] = [1, tokens]

    declared = {name: each if name in main.inputs else _without_names(each) for name, each in main.declared.items()}
    for name, shape in shapes.items():
        declared[name] = helper.make_tensor_type_proto(infos[name].dtype if name in infos else TensorProto.INT64, shape)
    graph = replace(main, inputs=tuple(dict.fromkeys((*main.inputs, *shapes))), declared=declared)
    left = model.options.inputs | {"dim": {}, "shape": {}, "tensor_type": {}}
    return fix_inputs(replace(model, graph=graph, options=replace(model.options, inputs=left)))


def _cache_shape(append: Append, interface: Interface) -> list[Dimension]:
    name = quoted(append.input)
    if isinstance(append.shape[append.axis], int):
        raise cache_error(
            f"the input {name} has a fixed length already. Remove the --dim or --shape that fixes it, or export the "
            "model with that length open."
        )
    shape = _with_batch(append.shape, interface.batch)
    shape[append.axis] = interface.past
    for axis, label in open_axes(append.input, shape):
        if axis != append.axis:
            raise cache_error(f"the input {name} has the open size {quoted(label)}. Fix it with --dim.")
    return shape


def _with_batch(shape: Shape, batch: int) -> list[Dimension]:
    """A first size such as "batch x heads" stays open."""
    sizes: list[Dimension] = [size if isinstance(size, int | None) else str(size) for size in shape]
    first = sizes[0]
    if len(sizes) > 1 and not isinstance(first, int) and not (first and named_formula(first)):
        sizes[0] = batch
    return sizes


def _without_names(declared: TypeProto) -> TypeProto:
    """Drop the names of open sizes, which are the growing model's."""
    copy = TypeProto()
    copy.CopyFrom(declared)
    for size in copy.tensor_type.shape.dim:
        size.ClearField("dim_param")
    return copy
