"""Writes a form as nodes: its operator, between the Reshapes, Casts and Expands that lead to it and back."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from onnx import helper

from partita.modelgraph.graph import Node, Tensor
from partita.rewrites.excerpt import Excerpt
from partita.rewrites.forms.form import Form, Shape, product
from partita.rewrites.forms.ranks import SETTINGS
from partita.rewrites.forms.search import SupportCheck
from partita.rewrites.rule_types import NotCoveredError, Value
from partita.rewrites.site import Site


def starting_node(excerpt: Excerpt) -> Node:
    """Return the excerpt's node as forms need it: alone, with the excerpt's tensors, and its settings as attributes."""
    node, proto = excerpt.originals[0], excerpt.nodes[0]
    settings = {
        name: tuple(value.ravel().tolist())
        for name, position in SETTINGS.get(node.op, {}).items()
        if position < len(proto.input) and (value := excerpt.small_values.get(proto.input[position])) is not None
    }
    operands, results = (tuple(map(excerpt.tensors.get, names)) for names in (proto.input, proto.output))
    return replace(node, operands=operands, results=results, attributes={**node.attributes, **settings}, members=())


def built(excerpt: Excerpt, form: Form, refusal_of: SupportCheck, s: Site) -> list[Value | None]:
    """Add the form's nodes, and return the results of the original node."""
    first, converter = form.steps[0], _Converter(s, refusal_of)
    operands: list[Value | None] = list(s.inputs)
    for before, after in pairwise(form.steps):
        operands = list(map(converter.converted, operands, before.operands, after.operands))
    settings: dict[str, Any] = {each.name: helper.get_attribute_value(each) for each in excerpt.nodes[0].attribute}
    settings |= {
        name: value
        for name, value in form.node.attributes.items()
        if name in SETTINGS.get(first.op, ()) or value != first.attributes.get(name)
    }
    count = max(at + 1 for at, tensor in enumerate(first.results) if tensor)
    results: list[Value | None] = list(s.ops(first.op, count, *operands, **settings))
    for after, before in pairwise(reversed(form.steps)):
        results = list(map(converter.converted, results, after.results, before.results))
    return results


class _Converter:
    """Makes the nodes that turn one tensor into another."""

    def __init__(self, site: Site, refusal_of: SupportCheck) -> None:
        self._site, self._refusal_of = site, refusal_of
        self._weight_sizes = {size for t in site.inputs if t and t.constant for size in t.shape or ()}

    def converted(self, value: Value | None, old: Tensor | None, new: Tensor | None) -> Value | None:
        s = self._site
        if value is None or old is None or new is None:
            return None
        if new.constant and not old.constant:
            return s.value(old)
        if old.shape == new.shape:
            return s.cast(value, old.dtype, new.dtype)
        if old.is_static and new.is_static and product(s.shape(old)) != product(s.shape(new)):
            return s.op("Expand", value, shape=new.shape)
        return self._reshaped(value, old, new)

    def _reshaped(self, value: Value, old: Tensor, new: Tensor) -> Value:
        """Use Reshape, unless only sizes of 1 come or go and Reshape can't do it on this device."""
        s, before, after = self._site, self._site.shape(old), self._site.shape(new)
        target, axes = self._target(after), _axes_of_ones(before, after)
        if axes is not None and (target is None or self._lacks_reshape(old, new)):
            return s.op("Unsqueeze" if len(after) > len(before) else "Squeeze", value, axes=axes)
        if target is None:
            raise NotCoveredError("too many of its sizes are not fixed")
        return s.op("Reshape", value, shape=target)

    def _lacks_reshape(self, old: Tensor, new: Tensor) -> bool:
        shape = Tensor("shape", "int64", (len(new.shape or ()),), constant=True)
        node = Node("", "Reshape", (), (), operands=(old, shape), results=(new,), data_operands=(0,))
        refusal = self._refusal_of(replace(node, opset=self._site.opset))
        return refusal is not None and refusal.kind in ("operator", "dynamic-shape")

    def _target(self, shape: Shape) -> list[int] | None:
        """Return Reshape's input for the shape, or None if more than one size is open.

        Of fixed sizes, the largest that no weight has is left to Reshape, so that a large node can be checked on
        smaller inputs.
        """
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        free = [size for size in sizes if size > 1 and size not in self._weight_sizes]
        if free and -1 not in sizes:
            sizes[sizes.index(max(free))] = -1
        return sizes if sizes.count(-1) <= 1 else None


def _axes_of_ones(first: Shape, second: Shape) -> list[int] | None:
    """Return the axes of the longer shape that the shorter lacks, if it differs only by such sizes of 1."""
    shorter, longer = sorted((first, second), key=len)
    axes: list[int] = []
    for axis, size in enumerate(longer):
        at = axis - len(axes)
        if shorter[at : at + 1] != (size,):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else None
