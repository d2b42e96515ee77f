"""Runs pieces on the CPU with chosen errors put into their tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from partita.accuracy.diagnosis.edits import add_error_inputs, error_dtype, make_constant
from partita.accuracy.diagnosis.piece import Piece, Values, inputs_of
from partita.modelgraph.onnx_model.random_operators import RANDOM_OPERATORS
from partita.runtime.reference import SessionError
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
    """Keeps each piece loaded. A trial runs those that its errors reach, each in about twice its usual time."""

    def __init__(self, pieces: Sequence[Piece], right: Sequence[Mapping[str, Array]], values: Values) -> None:
        """`right` has each piece's tensors that may get an error, and `values` the right inputs of all pieces."""
        self._values = values
        self._pieces = [_TrialPiece(piece, tensors, values) for piece, tensors in zip(pieces, right, strict=True)]
        self._decisions = [name for piece in self._pieces for name in piece.decisions]

    def run(self, errors: Mapping[str, Error | None]) -> tuple[dict[str, Any], bool]:
        """The pieces' outputs and decisions, and whether all pieces ran. An error may change sizes that must agree."""
        made: dict[str, Any] = {}
        usable = {name: error for name, error in errors.items() if error is not None}
        if len(usable) < len(errors):
            return made, False
        for piece in self._pieces:
            try:
                made |= piece.run({**self._values, **made}, usable)
            except SessionError:
                return made, False
        return made, True

    def first_flip(self, errors: Mapping[str, Error | None], harmless: Collection[str]) -> str | None:
        """The first decision that comes out otherwise with all the errors than with the harmless ones alone."""
        if not self._decisions:
            return None
        ours, theirs = self.run(errors)[0], self.run({name: errors[name] for name in harmless})[0]
        shared = (name for name in self._decisions if name in ours and name in theirs)
        return next((name for name in shared if not np.array_equal(ours[name], theirs[name])), None)


class _TrialPiece:
    def __init__(self, piece: Piece, right: Mapping[str, Array], values: Values) -> None:
        model = piece.open_reference()
        self._right_inputs = inputs_of(model, values)
        self.decisions = [node.output[0] for node in model.proto.graph.node if node.op_type in DECIDING]
        """The results of its comparisons. A run gives them too."""
        # A session draws other random numbers in its second run.
        if drawn := {node.output[0] for node in model.proto.graph.node if _draws_noise(node)}:
            exposed = piece.open_reference()
            exposed.expose(drawn)
            first = piece.on_cpu(exposed).run(self._right_inputs)
            make_constant(model.proto, {name: first[name] for name in drawn})
        self._inputs = add_error_inputs(model.proto, {name: value.dtype for name, value in right.items()})
        self._no_errors = {name: Error(np.array(False), np.zeros((), error_dtype(right[name].dtype))) for name in right}
        model.expose(set(self.decisions))
        self._run = (lambda feed: piece.on_cpu(model).run(feed)) if model.seed() else piece.on_cpu(model).run
        self._right_outputs = self._run_with(self._right_inputs, {})

    def run(self, values: Values, errors: Mapping[str, Error]) -> dict[str, Any]:
        inputs = {name: values[name] for name in self._right_inputs}
        if errors.keys().isdisjoint(self._inputs) and all(map(_is_same, inputs.values(), self._right_inputs.values())):
            return self._right_outputs
        return self._run_with(inputs, errors)

    def _run_with(self, inputs: Values, errors: Mapping[str, Error]) -> dict[str, Any]:
        feed = dict(inputs)
        for name, error_inputs in self._inputs.items():
            feed.update(zip(error_inputs, errors.get(name, self._no_errors[name]), strict=True))
        return self._run(feed)


def _draws_noise(node: NodeProto) -> bool:
    """Whether it is random, and its result depends on the values of no operand."""
    return node.op_type in RANDOM_OPERATORS and node.op_type.startswith("Random")


def _is_same(got: Any, right: Any) -> bool:
    return got is right or (isinstance(right, np.ndarray) and np.array_equal(got, right))
