"""Unrolls RNN, GRU and LSTM over a known number of steps."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from partita.modelgraph.graph import Node
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import NotCoveredError, Value
from partita.rewrites.rules.recurrent_cells import Activation, Cell, GruCell, LstmCell, RnnCell, State
from partita.rewrites.site import Site

MAX_STEPS = 256
"""The longest sequence that is unrolled. Each step adds up to a few dozen nodes to every trial plan."""
# The positions of the inputs sequence_lens and initial_h.
_LENGTHS, _FIRST_STATE = 4, 5
# Each activation's parameters, with their defaults.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}


def _activations(s: Site, names: Sequence[str]) -> Iterator[Activation]:
    """Yield the named activations. Each takes the next alpha and beta of the node's lists, if it has those."""
    spellings = {name.lower(): name for name in _ACTIVATIONS}
    given = {key: iter(s.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for written in names:
        s.require(written.lower() in spellings, "one of its activations is unknown")
        name = spellings[written.lower()]
        yield partial(_activated, s, name, {key: next(given[key], usual) for key, usual in _ACTIVATIONS[name].items()})


def _activated(s: Site, name: str, parameters: dict[str, float], value: Value) -> Value:
    if name == "Affine":
        return s.op("Add", s.op("Mul", value, parameters["alpha"]), parameters["beta"])
    if name == "ScaledTanh":
        return s.op("Mul", s.op("Tanh", s.op("Mul", value, parameters["beta"])), parameters["alpha"])
    return s.op(name, value, **parameters)


class _Layer:
    """Unrolls one recurrent node. Time is the first axis of its tensors, whatever the node's layout."""

    def __init__(self, site: Site, kind: type[Cell]) -> None:
        self._s = s = site
        self._kind = kind
        self._is_batch_first = bool(s.attributes.get("layout"))
        steps = s.shape(s.x)[self._is_batch_first]
        size = s.attributes.get("hidden_size") or s.shape(s.input(2))[2]
        if not isinstance(steps, int) or not isinstance(size, int):
            raise NotCoveredError(
                "its sequence length is not known. If it follows from an input's, fix that with --shape"
            )
        s.require(0 < steps <= MAX_STEPS, f"it has {steps:,} steps, and only 1 to {MAX_STEPS} are unrolled")
        self._steps, self._size = steps, size
        directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        self._backwards = directions[s.attributes["direction"]]
        self._x = self._swapped(s.x)
        self._valid = self._validity()
        self._valid_steps = [] if self._valid is None else self._by_step(self._valid)

    def results(self) -> list[Value | None]:
        s, kind = self._s, self._kind
        each = len(kind.activations)
        functions = list(_activations(s, s.attributes.get("activations") or kind.activations * 2))
        s.require(len(functions) >= each * len(self._backwards), "it lists too few activations")
        runs = [
            self._run(kind(s, direction, self._size, functions[direction * each :]), direction)
            for direction in range(len(self._backwards))
        ]
        y = self._joined([s.op("Unsqueeze", outputs, axes=[1]) for outputs, _ in runs], 1)
        lasts = [self._swapped(self._joined([state[at] for _, state in runs], 0)) for at in range(kind.states)]
        return [s.op("Transpose", y, perm=[2, 0, 1, 3]) if self._is_batch_first else y, *lasts]

    def _run(self, cell: Cell, direction: int) -> tuple[Value, State]:
        """Unroll one direction, and return the outputs of all steps and the last state."""
        inputs = [self._by_step(each) for each in cell.prepare(self._x)]
        state = initial = [self._initial(_FIRST_STATE + at, direction) for at in range(cell.states)]
        outputs: State = [None] * self._steps
        for step in range(self._steps)[:: -1 if self._backwards[direction] else 1]:
            following = cell.step([each[step] for each in inputs], state)
            outputs[step] = following[0]
            state = self._where(step, following, state)
        result = self._joined(outputs, 0)
        if self._valid is None:
            return result, state
        if any(each is not None for each in initial):
            # As in onnxruntime, an empty sequence ends in a state of zero.
            state = self._where(0, state, [None] * cell.states)
        return self._s.op("Where", self._valid, result, 0.0), state

    def _where(self, step: int, new: State, old: State) -> State:
        """Keep the old state of each sequence that ends before this step.

        A product with a mask would let a NaN in the padding through, so this takes a Where.
        """
        if self._valid is None:
            return new
        pairs = zip(new, old, strict=True)
        return [self._s.op("Where", self._valid_steps[step], a, 0.0 if b is None else b) for a, b in pairs]

    def _validity(self) -> Value | None:
        """Return a mask, by step and sequence, of whether the sequence reaches the step. None if all do."""
        s, lengths = self._s, self._s.optional(_LENGTHS)
        known = s.value(lengths)
        steps = np.arange(self._steps, dtype=np.int32).reshape(-1, 1, 1)
        if known is not None:
            return None if (known == self._steps).all() else steps < known.reshape(1, -1, 1)
        return lengths and s.op("Less", steps, s.op("Unsqueeze", lengths, axes=[0, 2]))

    def _initial(self, position: int, direction: int) -> Value | None:
        """Return one direction's initial state, or None if it is zero."""
        s, tensor = self._s, self._s.optional(position)
        if tensor is None:
            return None
        if (known := s.value(tensor)) is not None:
            state = (known.swapaxes(0, 1) if self._is_batch_first else known)[direction : direction + 1]
            return state if state.any() else None
        whole = self._swapped(tensor)
        return (
            s.op("Slice", whole, starts=[direction], ends=[direction + 1], axes=[0])
            if len(self._backwards) > 1
            else whole
        )

    def _by_step(self, value: Value) -> Sequence[Value]:
        if isinstance(value, np.ndarray):
            return np.split(value, self._steps)
        return self._s.ops("Split", self._steps, value, axis=0, split=[1] * self._steps) if self._steps > 1 else [value]

    def _swapped(self, value: Value) -> Value:
        return self._s.op("Transpose", value, perm=[1, 0, 2]) if self._is_batch_first else value

    def _joined(self, parts: Sequence[Value | None], axis: int) -> Value:
        return parts[0] if len(parts) == 1 and parts[0] is not None else self._s.op("Concat", *parts, axis=axis)


def _unroll(kind: type[Cell], site: Site) -> list[Value | None]:
    return _Layer(site, kind).results()


def has_few_steps(node: Node) -> bool:
    shape = node.operands[0].shape if node.operands and node.operands[0] else None
    steps = shape[bool(node.attributes.get("layout"))] if shape and len(shape) == 3 else None
    return isinstance(steps, int) and steps <= MAX_STEPS


_CORE = "MatMul Add Tanh Split Concat Unsqueeze"
RULES = (
    built_in("unroll-rnn", "RNN", _CORE, partial(_unroll, RnnCell)),
    built_in("unroll-gru", "GRU", f"{_CORE} Sigmoid Mul Sub", partial(_unroll, GruCell)),
    built_in("unroll-lstm", "LSTM", f"{_CORE} Sigmoid Mul", partial(_unroll, LstmCell)),
)
