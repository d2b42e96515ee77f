"""Builds one time step of an RNN, a GRU and an LSTM.

A cell is made once for each direction, and `prepare` does all that doesn't depend on the step. States and step inputs
keep a first axis of 1, so the loop needs no reshaping. A state of None is zero, and what it would multiply is left out.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from partita.rewrites.rule_types import Value
from partita.rewrites.site import Site

Activation: TypeAlias = Callable[[Value], Value]
State: TypeAlias = list[Value | None]
# The positions of the operators' inputs.
_W, _R, _B, _PEEPHOLES = 1, 2, 3, 7


class Cell:
    """The part that the three kinds of cell share. A subclass says how many gates and states it has."""

    gates: int
    activations: tuple[str, ...]
    states = 1

    def __init__(self, site: Site, direction: int, size: int, activations: Sequence[Activation]) -> None:
        self._s, self._direction, self._size, self._activations = site, direction, size, activations

    def prepare(self, x: Value) -> list[Value]:
        """Project the inputs of all steps at once, and return the tensors that each step takes a slice of."""
        self._recurrence = self._matrix(_R, 0, self.gates)
        return [self._projected(x, self._bias(0, self.gates))]

    def step(self, inputs: Sequence[Value], state: State) -> State:
        """Return the next state, whose first tensor is also the step's output."""
        raise NotImplementedError

    def _part(self, position: int, first: int, last: int) -> Value | None:
        """Return this direction's rows of an input, from gate `first` up to gate `last`."""
        s, tensor = self._s, self._s.optional(position)
        start, end = first * self._size, last * self._size
        if tensor is None:
            return None
        if (value := s.value(tensor)) is not None:
            rows: Value = value[self._direction, start:end]
            return rows
        return s.op("Slice", tensor, starts=[self._direction, start], ends=[self._direction + 1, end], axes=[0, 1])

    def _matrix(self, position: int, first: int, last: int) -> Value:
        rows = self._part(position, first, last)
        return rows.T if isinstance(rows, np.ndarray) else self._s.op("Transpose", rows, perm=[0, 2, 1])

    def _bias(self, first: int, last: int) -> Value | None:
        return self._add(self._part(_B, first, last), self._part(_B, self.gates + first, self.gates + last))

    def _projected(self, x: Value, bias: Value | None) -> Value:
        return self._plus(self._s.op("MatMul", x, self._matrix(_W, 0, self.gates)), bias)

    def _add(self, left: Value | None, right: Value | None) -> Value | None:
        return right if left is None else self._plus(left, right)

    def _plus(self, left: Value, right: Value | None) -> Value:
        if right is None:
            return left
        if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
            return np.asarray(left + right)
        return self._s.op("Add", left, right)

    def _product(self, op: str, left: Value | None, right: Value | None) -> Value | None:
        return None if left is None or right is None else self._s.op(op, left, right)

    def _gate(self, activation: int, value: Value) -> Value:
        if limit := self._s.attributes.get("clip"):
            value = self._s.op("Clip", value, min=-limit, max=limit)
        return self._activations[activation](value)

    def _split(self, value: Value, *gates: int) -> Sequence[Value]:
        return self._s.ops("Split", len(gates), value, axis=2, split=[count * self._size for count in gates])


class RnnCell(Cell):
    gates, activations = 1, ("Tanh",)

    def step(self, inputs: Sequence[Value], state: State) -> State:
        return [self._gate(0, self._plus(inputs[0], self._product("MatMul", state[0], self._recurrence)))]


class GruCell(Cell):
    """A GRU's gates are update, reset and candidate, in that order."""

    gates, activations = 3, ("Sigmoid", "Tanh")

    def prepare(self, x: Value) -> list[Value]:
        self._resets_last = bool(self._s.attributes.get("linear_before_reset"))
        self._recurrence, self._candidate = self._matrix(_R, 0, 2), self._matrix(_R, 2, 3)
        self._inner_bias = self._part(_B, 5, 6) if self._resets_last else None
        if self._inner_bias is None:
            bias = self._bias(0, 3)
        else:
            parts = [self._bias(0, 2), self._part(_B, 2, 3)]
            arrays = [part for part in parts if isinstance(part, np.ndarray)]
            bias = np.concatenate(arrays) if arrays else self._s.op("Concat", *parts, axis=1)
        return list(self._split(self._projected(x, bias), 2, 1))

    def step(self, inputs: Sequence[Value], state: State) -> State:
        s, hidden = self._s, state[0]
        gates = self._gate(0, self._plus(inputs[0], self._product("MatMul", hidden, self._recurrence)))
        update, reset = self._split(gates, 1, 1)
        if self._resets_last:
            linear = self._add(self._product("MatMul", hidden, self._candidate), self._inner_bias)
            recurrent = self._product("Mul", reset, linear)
        else:
            recurrent = self._product("MatMul", self._product("Mul", reset, hidden), self._candidate)
        new_part = s.op("Mul", s.op("Sub", 1.0, update), self._gate(1, self._plus(inputs[1], recurrent)))
        return [self._plus(new_part, self._product("Mul", update, hidden))]


class LstmCell(Cell):
    """An LSTM's gates are input, output, forget and cell, in that order."""

    gates, activations, states = 4, ("Sigmoid", "Tanh", "Tanh"), 2

    def prepare(self, x: Value) -> list[Value]:
        self._peepholes = [self._part(_PEEPHOLES, gate, gate + 1) for gate in range(3)]
        return super().prepare(x)

    def step(self, inputs: Sequence[Value], state: State) -> State:
        s, (hidden, cell) = self._s, state
        gates = self._split(self._plus(inputs[0], self._product("MatMul", hidden, self._recurrence)), 1, 1, 1, 1)

        def gate_value(gate: int, seen: Value | None) -> Value:
            return self._gate(0, self._plus(gates[gate], self._product("Mul", seen, self._peepholes[gate])))

        input_gate = gate_value(0, cell)
        forget = s.op("Sub", 1.0, input_gate) if s.attributes.get("input_forget") else gate_value(2, cell)
        cell = self._plus(s.op("Mul", input_gate, self._gate(1, gates[3])), self._product("Mul", forget, cell))
        # As in onnxruntime, `clip` doesn't bound the cell state.
        return [s.op("Mul", gate_value(1, cell), self._activations[2](cell)), cell]
