"""One node of a run: which of its tensors are narrowed, and how it is computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partita.accuracy.emulation.caches import Weights
from partita.accuracy.emulation.modes import Mode
from partita.accuracy.emulation.node_sessions import NodeSession
from partita.accuracy.emulation.rounding import Precision, may_saturate, narrowed_value


@dataclass(slots=True)
class Step:
    session: NodeSession
    weights: Weights
    mode: Mode | None
    reads: Mapping[str, Precision]
    """The operands that are narrowed as it reads them."""
    writes: Mapping[str, Precision]
    """The results that are narrowed."""

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the node's results, from the tensors that are live."""
        return self.results(self.operands(values))

    def operands(self, values: Mapping[str, Any]) -> list[Any]:
        return [self.operand(name, values) for name in self.session.inputs]

    def operand(self, name: str, values: Mapping[str, Any]) -> Any:
        precision = self.reads.get(name)
        if name not in values:
            return self.weights.get(name, precision)
        return narrowed_value(values[name], precision) if precision else values[name]

    def results(self, operands: Sequence[Any]) -> dict[str, Any]:
        results = dict(zip(self.session.outputs, self.session.run(operands, self.mode), strict=True))
        for name, precision in self.writes.items():
            results[name] = narrowed_value(results[name], precision, in_place=True)
        return results

    def following(
        self, values: Mapping[str, Any], seen: Mapping[str, Any], operands: Sequence[Any], results: dict[str, Any]
    ) -> dict[str, Any]:
        """Like `run`, after a step that differs only in that floats overflow later.

        That one took `operands` from the tensors `seen`, and gave `results`. Each result that is the same is the same
        object, so the node is computed again only behind a tensor that differs, or where one may overflow.
        """
        changed = {
            name: self.operand(name, values)
            for name, value in zip(self.session.inputs, operands, strict=True)
            if values.get(name) is not seen.get(name) or self._operand_may_saturate(name, value, name not in values)
        }
        if (
            not changed
            and not (self.mode and self.session.may_overflow_inside)
            and not any(may_saturate(results[name], precision) for name, precision in self.writes.items())
        ):
            return results
        own = [changed.get(name, value) for name, value in zip(self.session.inputs, operands, strict=True)]
        return shared_with(results, self.results(own))

    def _operand_may_saturate(self, name: str, value: Any, is_weight: bool) -> bool:
        if not (precision := self.reads.get(name)):
            return False
        return self.weights.may_saturate(name, value, precision) if is_weight else may_saturate(value, precision)


def shared_with(others: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, with the other's object in the place of each array that equals it."""
    return {name: others[name] if _are_equal(value, others[name]) else value for name, value in values.items()}


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, np.ndarray) and np.array_equal(first, second))
