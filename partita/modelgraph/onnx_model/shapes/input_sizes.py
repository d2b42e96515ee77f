"""Chooses a number for each open size of the inputs, and finds the limits that follow from those of `--up-to`.

A size is the one that the user stated. Else it follows from others, as the graph or its name says. Else it is a guess
from its name and axis.
"""

import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from partita.modelgraph.graph import Axis
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic
from partita.modelgraph.size_formulas import Formula, exact_formula, named_formula, names_in, past_of_mask

BATCH, LENGTH, IMAGE_SIDE, CHANNELS = 1, 128, 224, 3
"""The sizes that are assumed for a batch, a sequence, an image's side and its channels."""

_NEW_TOKENS = "sequence_length"


class OpenAxis(NamedTuple):
    label: str
    """The dimension's name, or else "input[axis]"."""
    size: Symbolic
    guess: int


class InputSizes:
    def __init__(self, inferred: Scope, dims: Mapping[str, int], guesses: Mapping[str, int]) -> None:
        graph = inferred.graph
        self.inputs = {name: inferred.infos[name] for name in graph.inputs if name not in graph.constants}
        axes = (axis for name, info in self.inputs.items() for axis in _open_axes(name, info.shape or ()))
        self.axes = [axis._replace(guess=guesses.get(axis.label, axis.guess)) for axis in axes]
        self.relations: Mapping[str, Sequence[Formula]] = {}
        """What the graph says of each label's size, the surest first. It overrules the names."""
        self._guesses = {axis.label: axis.guess for axis in reversed(self.axes)}
        self._labels = list(dict.fromkeys(axis.label for axis in self.axes))
        self._variables = {name for label in self._labels for name in names_in(label)}
        declared = {
            dim.dim_param: size
            for name, info in self.inputs.items()
            for dim, size in zip(graph.declared[name].tensor_type.shape.dim, info.shape or (), strict=False)
            if dim.dim_param and isinstance(dim.dim_param, str) and isinstance(size, int)
        }
        self._fixed = {name: size for name, size in {**dims, **declared}.items() if name not in self._guesses}
        self._names = dict.fromkeys((*self._labels, *self._fixed))

    def may_have_unnamed_sum(self, appended: Collection[Axis]) -> bool:
        """Whether an input could be a mask as long as the `appended` axes together, though no name says exactly so."""
        formulas = filter(None, map(exact_formula, self._labels))
        if not appended or any(each.names <= self._names.keys() for each in formulas):
            return False
        shapes = {name: info.shape for name, info in self.inputs.items() if info.shape}
        return any(
            isinstance(shape[-1], Symbolic) and (name, len(shape) - 1) not in appended for name, shape in shapes.items()
        )

    def chosen(self, stated: Mapping[str, int]) -> dict[str, int]:
        """Return a size for each label, and for each stated variable of a formula."""
        sizes = {**self._fixed, **stated}
        formulas = {label: self._formulas(label, stated) for label in self._labels if label not in sizes}
        sizes |= {label: self._guesses[label] for label, own in formulas.items() if not own}
        while pending := [label for label in formulas if label not in sizes]:
            count = len(sizes)
            for label in pending:
                if (size := _first_value(formulas[label][:1], sizes)) is not None:
                    sizes[label] = size
            if len(sizes) == count:
                # The formulas form a circle, or give no size. So the one with the fewest variables gives way.
                label = min(pending, key=lambda label: len(formulas[label][0].names))
                size = _first_value(formulas[label], sizes)
                sizes[label] = self._guesses[label] if size is None else size
        return {name: sizes[name] for name in (*self._labels, *stated) if name in self._variables}

    def limits(self, up_to: Mapping[str, int]) -> dict[str, int]:
        """Return the stated limits, and those of the sizes that follow from limited and fixed ones."""
        limits = {name: size for name, size in up_to.items() if name in self._variables}
        sizes, count = ChainMap(limits, self._fixed), 0
        while count < len(limits):
            count = len(limits)
            for label in self._labels:
                # The graph may take a longer mask, but its name says that it isn't.
                bounded = [each for each in self._formulas(label, up_to) if each.is_bounded or _is_mask_length(label)]
                size = _first_value((each for each in bounded if not limits.keys().isdisjoint(each.names)), sizes)
                if size is not None:
                    limits.setdefault(label, size)
        return limits

    def _formulas(self, label: str, stated: Mapping[str, int]) -> list[Formula]:
        """Return the formulas for a size whose variables all have one, the surest first."""
        formulas = filter(None, [*self.relations.get(label, ()), self._formula_by_name(label)])
        return [
            formula
            for formula in formulas
            if all(name != label and (name in self._names or name in stated) for name in formula.names)
        ]

    def _formula_by_name(self, label: str) -> Formula | None:
        """Read the name as arithmetic. A mask's length stands for the past and the new tokens, if those have names."""
        if _is_mask_length(label):
            past = past_of_mask(label) or next((name for name in self._names if "past" in name), "")
            for new in (_NEW_TOKENS, past.removeprefix("past_")) if past else ():
                if new in self._names and new != past:
                    return named_formula(f"{past} + {new}")
        return named_formula(label)


def _is_mask_length(label: str) -> bool:
    """Whether exporters give this name to the past and the new tokens together: "past + 1", or one with "total"."""
    return bool(past_of_mask(label)) or ("total" in label.lower() and not named_formula(label))


def _first_value(formulas: Iterable[Formula], sizes: Mapping[str, int]) -> int | None:
    values = (formula.evaluate(sizes) for formula in formulas if sizes.keys() >= formula.names)
    return next((value for value in values if value is not None and value >= 0), None)


def _open_axes(tensor: str, shape: tuple[Size, ...]) -> Iterator[OpenAxis]:
    for axis, size in enumerate(shape):
        if isinstance(size, Symbolic):
            name = str(size) if size.is_named else ""
            yield OpenAxis(name or f"{tensor}[{axis}]", size, _guess(name.lower(), axis, shape))


def _guess(name: str, axis: int, shape: tuple[Size, ...]) -> int:
    """Guess an input's size from the dimension's name and its place in the shape."""
    if "batch" in name or (axis == 0 and len(shape) > 1 and not re.search("seq|len|time", name)):
        return BATCH
    is_image = len(shape) == 4 and not re.search("seq|len|time|past", name)
    if "channel" in name or (is_image and axis == 1 and shape[3] not in (1, 3, 4)):
        return CHANNELS
    return IMAGE_SIDE if is_image else LENGTH
