"""Sizes as functions of a request's open dimensions."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda left, right: left // right if right else 0,
}
_Rule = Callable[..., int]


class SizeTable:
    """Numbered sizes. The first are the inputs' open dimensions, and each other is computed from earlier ones.

    Equal sizes share a number, so a model's repeated layers add none, and computing all of them takes microseconds.
    """

    def __init__(self, dimensions: Mapping[str, int]) -> None:
        """`dimensions` has the size that the plan assumed for each label."""
        self.labels = {label: number for number, label in enumerate(dimensions)}
        self.assumed = list(dimensions.values())
        """Each size under the plan's assumptions."""
        self.is_open = [True] * len(dimensions)
        self._rules: dict[tuple[_Rule, tuple[int, ...], tuple[int, ...]], int] = {}
        """The number of each computed size, by its function, the constants that it takes, and then the sizes."""
        # A label may itself look like arithmetic, as "past + 1" does, so the longest is tried first.
        longest_first = "|".join(map(re.escape, sorted(dimensions, key=len, reverse=True)))
        self._label_pattern = re.compile(rf"(?<!\w)(?:{longest_first or '(?!)'})(?!\w)")
        self._parsed: dict[str, int | None] = {}

    def at(self, dimensions: Iterable[int]) -> list[int]:
        """Every size, for these values of the open dimensions."""
        values = list(dimensions)
        for rule, constants, operands in self._rules:
            values.append(rule(*constants, *[values[each] for each in operands]))
        return values

    def constant(self, value: int) -> int:
        return self._added(int, (), (value,))

    def product(self, sizes: Iterable[int]) -> int:
        return self._combined(_product, sorted(sizes))

    def sum(self, sizes: Iterable[int]) -> int:
        return self._combined(_sum, sorted(sizes))

    def largest(self, sizes: Iterable[int]) -> int:
        return self._combined(_largest, sorted(set(sizes)))

    def quotient(self, left: int, right: int) -> int:
        return self._added(_OPERATORS[ast.FloorDiv], (left, right))

    def line(self, source: int, assumed: int, rise: int, run: int) -> int:
        """A size that is `assumed` under the plan's assumptions, and gains `rise` for each `run` that `source` does."""
        return self._added(_line, (source,), (self.assumed[source], assumed, rise, run))

    def guessed(self, source: int, assumed: int) -> int:
        """A size that equals `source` in a request, and for which the plan had to guess `assumed`."""
        size = self._added(_line, (source,), (assumed, assumed, 1, 1))
        self.assumed[size] = assumed
        return size

    def in_proportion(self, source: int, assumed: int) -> int:
        """A size that is `assumed` under the plan's assumptions, and grows as `source` does."""
        if self.assumed[source] == assumed:
            return source
        rise, run = (assumed, self.assumed[source]) if assumed and self.assumed[source] else (1, 1)
        return self.line(source, assumed, rise, run)

    def parsed(self, text: str) -> int | None:
        """The size that shape inference wrote as this arithmetic on the labels. None if it is something else."""
        if text not in self._parsed:
            numbered = self._label_pattern.sub(lambda found: f"_[{self.labels[found[0]]}]", text)
            try:
                self._parsed[text] = self._expression(ast.parse(numbered, mode="eval").body)
            except (SyntaxError, ValueError, RecursionError):
                self._parsed[text] = None
        return self._parsed[text]

    def _expression(self, node: Any) -> int:
        match node:
            case ast.Subscript(slice=ast.Constant(int(number))) if number < len(self.labels):
                return number
            case ast.Constant(int(value)):
                return self.constant(value)
            case ast.UnaryOp(ast.USub(), operand):
                return self._added(operator.neg, (self._expression(operand),))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._added(_OPERATORS[type(op)], (self._expression(left), self._expression(right)))
        raise ValueError(node)

    def _combined(self, rule: _Rule, sizes: Sequence[int]) -> int:
        return sizes[0] if len(sizes) == 1 else self._added(rule, tuple(sizes))

    def _added(self, rule: _Rule, operands: tuple[int, ...], constants: tuple[int, ...] = ()) -> int:
        key = (rule, constants, operands)
        if key not in self._rules:
            self._rules[key] = len(self.assumed)
            self.assumed.append(rule(*constants, *[self.assumed[each] for each in operands]))
            self.is_open.append(any(self.is_open[each] for each in operands))
        return self._rules[key]


def _line(start: int, assumed: int, rise: int, run: int, size: int) -> int:
    return max(0, assumed - (start - size) * rise // run)


def _product(*sizes: int) -> int:
    return math.prod(max(0, size) for size in sizes)


def _sum(*sizes: int) -> int:
    return sum(sizes)


def _largest(*sizes: int) -> int:
    return max(sizes, default=0)
