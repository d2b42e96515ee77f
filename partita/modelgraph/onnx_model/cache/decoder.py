"""Finds what a decoder's inputs are for: the cache, the new tokens and the mask."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from partita.basics.errors import InputError, printable, quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.attention_nodes import cache_ports, head_size, is_fused_attention, lacks_inputs
from partita.modelgraph.onnx_model.cache.obstacles import cache_error, in_the_way
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.shapes.tensor_info import Shape
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.size_formulas import names_in

_COPIES = ("Identity", "Cast")


class Append(NamedTuple):
    """A node that appends new rows to an input, and whose result is an output."""

    node: ir.Node
    input: str
    output: str
    rows: str
    """The tensor that has the new rows, or from which an attention operator takes them."""
    axis: int
    shape: Shape
    """The input's, with the sizes that only the new rows tell."""


@dataclass(frozen=True)
class Decoder:
    appends: list[Append]
    token_axes: dict[str, int]
    """The inputs that have an entry for each new token, with that axis. The ids or embeddings come first."""
    mask: str | None

    @property
    def ids(self) -> str:
        """The input with the new tokens' ids or embeddings."""
        return next(iter(self.token_axes))


def find_decoder(model: TypedModel) -> Decoder:
    """Read the roles off the graph, or raise the error that says why the model is no decoder with a growing cache."""
    for node in model.graph.nodes:
        if _is_incomplete(node):
            raise in_the_way(node, "lacks an input. Export the model again.")
    appends = list(find_appends(model))
    if not appends:
        raise _no_cache_error(model)
    mask = _find_mask(model, appends)
    return Decoder(appends, _token_axes(model, appends, mask), mask)


def _is_incomplete(node: ir.Node) -> bool:
    """Whether the node is of a kind that the pass looks into, and couldn't run."""
    if is_fused_attention(node):
        return lacks_inputs(node)
    needed = node.inputs if node.op == "Concat" else node.inputs[:1]
    return node.op in (*_COPIES, "Concat", "Gather", "If", "Slice", "Softmax") and not (needed and all(needed))


def find_appends(model: TypedModel) -> Iterator[Append]:
    main, infos, inputs = model.graph, model.shapes.infos, model.variable_inputs
    sources: dict[str, str] = {}  # The tensor that each copy or cast started as.
    for node in main.nodes:
        if node.op in _COPIES:
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    outputs = {sources.get(name, name): name for name in main.outputs}
    for node in main.nodes:
        is_concat = node.op == "Concat" and len(node.inputs) == 2
        for past, rows, present in [(*node.inputs, node.outputs[0])] if is_concat else cache_ports(node):
            name = sources.get(past, past)
            if name not in inputs or not (shape := inputs[name].shape):
                continue
            if not is_concat and len(shape) != 4:
                raise in_the_way(
                    node, f"takes the cache {quoted(name)}, which isn't of rank 4. Export the model again."
                )
            axis = node.attribute("axis", 0) % len(shape) if is_concat else 2
            if present in outputs:
                known = (infos[rows].shape or ()) if is_concat else (None, None, None, head_size(node, infos))
                yield Append(node, name, outputs[present], rows, axis, _completed(shape, known, axis))
            elif not isinstance(shape[axis], int) and (reader := _slicing_node(main, present)):
                raise in_the_way(
                    reader,
                    f"drops rows of the cache {quoted(name)}. Export the model so that it gives out the whole cache, "
                    "and masks what lies outside its window.",
                )


def _completed(shape: Shape, known: Shape, axis: int) -> Shape:
    if len(known) != len(shape):
        return shape
    pairs = enumerate(zip(shape, known, strict=True))
    return tuple(
        new if at != axis and isinstance(new, int) and not isinstance(old, int) else old for at, (old, new) in pairs
    )


def _slicing_node(main: ir.Graph, tensor: str) -> ir.Node | None:
    """Return the node that makes a model output of only a part of the tensor."""
    readers = (node for node in main.nodes if node.op in ("Slice", "Gather") and node.inputs[0] == tensor)
    return next((node for node in readers if node.outputs[0] in main.outputs), None)


def _no_cache_error(model: TypedModel) -> InputError:
    main, inputs = model.graph, model.variable_inputs
    for node in main.nodes:
        if node.op == "If" and node.inputs[0] in inputs:
            flag = printable(f"--value {shlex.quote(node.inputs[0])}=true")
            return in_the_way(node, f"has a decoder in each branch. Choose the one that reads the cache, with {flag}.")
    for node in main.nodes:
        is_unknown = node.bodies or ":" in node.op or node.op.startswith(("Scatter", "TensorScatter"))
        if is_unknown and inputs.keys() & node.reads and set(node.outputs) & set(main.outputs):
            return in_the_way(
                node,
                "may renew one, but not as Concat, Attention, GroupQueryAttention or MultiHeadAttention does. If the "
                "cache has a fixed size already, use --state in place of --cache.",
            )
    return cache_error(
        "no output is an input with new rows appended. Export the decoder with its past, as Optimum's tasks that end "
        "in -with-past do. If the cache has a fixed size already, use --state in place of --cache."
    )


def _find_mask(model: TypedModel, appends: list[Append]) -> str | None:
    """Return the input with a column for each earlier and new token. An encoder's mask has another input's length."""
    caches = {each.input for each in appends}
    pasts = {str(each.shape[each.axis]) for each in appends}
    shapes = {name: info.shape or () for name, info in model.variable_inputs.items() if name not in caches}
    of_others = {str(size) for shape in shapes.values() if len(shape) > 2 for size in shape[2:]}
    wide = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    by_size = [name for name, shape in wide.items() if not pasts.isdisjoint(names_in(str(shape[-1] or "")))]
    by_name = [name for name in wide if "mask" in name.lower() and "encoder" not in name.lower()]
    found = by_size or [name for name in by_name if len(wide[name]) > 2 or str(wide[name][-1]) not in of_others]
    if len(found) > 1 or (found and len(shapes[found[0]]) != 2):
        raise cache_error(
            f"the input {quoted(found[-1])} has an entry for each earlier token, and only one mask of the shape "
            "[batch, tokens] may. Export the model with such a mask, or with none."
        )
    return found[0] if found else None


def _token_axes(model: TypedModel, appends: list[Append], mask: str | None) -> dict[str, int]:
    """Return the inputs that have an entry for each new token, with that axis.

    The ids are the input from which the first layer's new rows are computed. The others have a length of the same name.
    """
    caches = {each.input for each in appends}
    later = reached_from(model.graph, caches)
    first_rows = {each.rows for each in appends} - later
    shapes: Mapping[str, Shape] = {
        name: info.shape for name, info in model.variable_inputs.items() if info.shape and name not in (*caches, mask)
    }
    makers = _sources_of(model.graph, first_rows)
    ids = next((name for name, shape in shapes.items() if name in makers and len(shape) > 1), None)
    if ids is None:
        raise in_the_way(appends[0].node, "appends rows that come from no input of the shape [batch, tokens, ...].")
    tokens = shapes[ids][1]
    axes = {ids: 1}
    for name, shape in shapes.items():
        alike = [
            axis for axis, size in enumerate(shape) if not isinstance(size, int | None) and str(size) == str(tokens)
        ]
        if alike:
            axes.setdefault(name, alike[-1])
        elif name in makers and len(shape) == 2 and (shape[1] == tokens or not isinstance(shape[1], int)):
            axes.setdefault(name, 1)
    return axes


def _sources_of(main: ir.Graph, tensors: set[str]) -> set[str]:
    """Return the tensors whose values these are computed from."""
    needed = set(tensors)
    for node in reversed(main.nodes):
        if node.op not in ("Shape", "Size") and not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
    return needed
