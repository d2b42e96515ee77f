"""Runs pieces on the CPU with chosen errors put into their tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from partita.accuracy.diagnosis.edits import add_error_inputs, error_dtype
from partita.accuracy.diagnosis.piece import Piece, Values, run_on
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.value_text import form_of
from partita.runtime.values import Array, is_float

# Their results jump where their operands pass a threshold.
DECIDING = frozenset(
    {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Ceil", "Floor", "Round", "Sign", "ArgMax", "ArgMin"}
)


class Error(NamedTuple):
    """What to do to a tensor: `values` takes the place of the elements in `replaces`, and is added to the others."""

    replaces: Array
    values: Array


def error_between(got: Array, right: Array) -> Error | None:
    """The error that turns `right` into `got`, or None if they differ in shape or type.

    A small one is added, so that it joins the errors before it. A large one replaces: in floats, a mask of -3.4e38
    plus its difference from -65504 is 0.
    """
    if form_of(got) != form_of(right):
        return None
    ours, theirs = (each.astype(error_dtype(right.dtype)) for each in (got, right))
    with np.errstate(all="ignore"):
        is_small = np.abs(ours - theirs) < np.abs(theirs) / 2 if is_float(right.dtype) else False
        replaces = np.asarray(~(is_small | (ours == theirs)))
        return Error(replaces, np.where(is_small, ours - theirs, np.where(replaces, ours, 0)).astype(ours.dtype))


def replacement(got: Array) -> Error:
    return Error(np.array(True), got.astype(error_dtype(got.dtype)))


class Trials:
    """Keeps each piece loaded, so that a trial takes about two runs of them."""

    def __init__(self, pieces: Sequence[Piece], right: Sequence[Mapping[str, Array]], feed: Values) -> None:
        """`right` has each piece's tensors that may get an error."""
        self._feed = dict(feed)
        self._inputs = {}
        self._models = []
        self.decisions: list[str] = []
        """The results of comparisons, in running order. A trial gives them too."""
        for piece, tensors in zip(pieces, right, strict=True):
            model = piece.open_reference()
            decisions = [node.output[0] for node in model.proto.graph.node if node.op_type in DECIDING]
            self.decisions += decisions
            for name, inputs in add_error_inputs(model.proto, {name: tensors[name].dtype for name in tensors}).items():
                self._inputs[name] = inputs
                self._feed[inputs.replaces] = np.array(False)
                self._feed[inputs.values] = np.zeros((), error_dtype(tensors[name].dtype))
            model.expose(set(decisions))
            # A session draws other random numbers in its second run, so each trial needs a new one.
            self._models.append((piece, model if model.seed() else piece.on_cpu(model)))

    def run(self, errors: Mapping[str, Error | None]) -> tuple[dict[str, Any], bool]:
        """The pieces' outputs and decisions, and whether all pieces ran. An error may change sizes that must agree."""
        values, made = dict(self._feed), dict[str, Any]()
        for name, error in errors.items():
            if error is None:
                return made, False
            values.update(zip(self._inputs[name], error, strict=True))
        for piece, model in self._models:
            try:
                made |= run_on(model if isinstance(model, ReferenceModel) else piece.on_cpu(model), values | made)
            except SessionError:
                return made, False
        return made, True

    def first_flip(self, errors: Mapping[str, Error | None], harmless: Collection[str]) -> str | None:
        """The first decision that comes out otherwise with all the errors than with the harmless ones alone."""
        if not self.decisions:
            return None
        ours, theirs = self.run(errors)[0], self.run({name: errors[name] for name in harmless})[0]
        shared = (name for name in self.decisions if name in ours and name in theirs)
        return next((name for name in shared if not np.array_equal(ours[name], theirs[name])), None)
