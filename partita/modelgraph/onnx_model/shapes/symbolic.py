"""Sizes that depend on the inputs, as polynomials with whole coefficients over named sizes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Label: TypeAlias = tuple[bool, str]
"""Whether the model's inputs name it, and the name."""
Symbol: TypeAlias = tuple[Label, int]
"""A label, and a number that tells apart the sizes that have it: 0 until inference gives it one.

A name that two axes share doesn't make them equal: exporters give ids and mask one, though their lengths differ.
"""
_Terms: TypeAlias = dict[tuple[Symbol, ...], int]

_MAX_TERMS = 8
_MAX_DEGREE = 8


@dataclass(frozen=True, slots=True)
class Symbolic:
    """Never a plain number. Equal objects are equal sizes for every input."""

    terms: tuple[tuple[tuple[Symbol, ...], int], ...]

    @property
    def is_named(self) -> bool:
        """Whether its text can be read: it has only the inputs' names, and none stands for two sizes."""
        symbols = {one for symbols, _ in self.terms for one in symbols}
        return all(named for (named, _), _ in symbols) and len(symbols) == len(self.labels)

    @property
    def labels(self) -> set[Label]:
        return {label for symbols, _ in self.terms for label, _ in symbols}

    @property
    def alone(self) -> Symbol | None:
        """Its symbol, if it is one by itself."""
        symbols, factor = self.terms[0]
        return symbols[0] if len(self.terms) == len(symbols) == factor == 1 else None

    @property
    def is_plain(self) -> bool:
        return self.alone is not None

    def __str__(self) -> str:
        if alone := self.alone:
            (_, name), _ = alone
            return name
        parts = (
            "*".join([*([str(factor)] if factor != 1 or not symbols else []), *(name for (_, name), _ in symbols)])
            for symbols, factor in reversed(self.terms)
        )
        return " + ".join(parts).replace("+ -", "- ")

    def evaluate(self, sizes: Mapping[Label, int]) -> int | None:
        try:
            return sum(factor * math.prod(sizes[label] for label, _ in symbols) for symbols, factor in self.terms)
        except KeyError:
            return None


Size: TypeAlias = int | Symbolic | None
"""None is unknown, and so is any arithmetic on it."""


def symbol(name: str, named: bool, number: int = 0) -> Symbolic:
    one: Symbol = ((named, name), number)
    return Symbolic((((one,), 1),))


def same_named_size(left: Size, right: Size) -> Size:
    """A size that is one of the two. If they have one name, so has it."""
    if not isinstance(left, Symbolic) or not isinstance(right, Symbolic) or left.labels != right.labels:
        return None
    return symbol(str(left), True) if left.is_plain and right.is_plain and left.is_named else None


def numbered(size: Size, number: int) -> Size:
    """Sets a size that `same_named_size` gave apart from all others."""
    if not isinstance(size, Symbolic) or not (alone := size.alone):
        return size
    (is_named, name), own = alone
    return symbol(name, True, number) if is_named and not own else size


def capped(size: Symbolic, limit: int) -> Symbolic:
    """The smaller of the two."""
    return symbol(f"min({size.terms}, {limit})", False)


def is_capped(size: Size, original: Size) -> bool:
    if not isinstance(size, Symbolic) or not isinstance(original, Symbolic) or size.is_named:
        return False
    return size.is_plain and str(size).startswith(f"min({original.terms}, ")


def _terms(size: int | Symbolic) -> _Terms:
    return dict(size.terms) if isinstance(size, Symbolic) else {(): size}


def _size(terms: _Terms) -> Size:
    kept = sorted((symbols, factor) for symbols, factor in terms.items() if factor)
    if not kept or not kept[-1][0]:
        return kept[0][1] if kept else 0
    too_large = len(kept) > _MAX_TERMS or any(len(s) > _MAX_DEGREE or abs(factor) >= 2**62 for s, factor in kept)
    return None if too_large else Symbolic(tuple(kept))


def add(left: Size, right: Size) -> Size:
    if left is None or right is None:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    terms = _terms(left)
    for symbols, factor in _terms(right).items():
        terms[symbols] = terms.get(symbols, 0) + factor
    return _size(terms)


def subtract(left: Size, right: Size) -> Size:
    return add(left, multiply(right, -1))


def multiply(left: Size, right: Size) -> Size:
    if left is None or right is None:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    terms: _Terms = {}
    for left_symbols, left_factor in _terms(left).items():
        for right_symbols, right_factor in _terms(right).items():
            symbols = tuple(sorted(left_symbols + right_symbols))
            terms[symbols] = terms.get(symbols, 0) + left_factor * right_factor
    return _size(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = multiply(result, size)
    return result


def divide(left: Size, right: Size) -> Size:
    """The quotient, where it is sure to leave no remainder."""
    if left is None or right is None or right == 0:
        return None
    if left == right:
        return 1
    (divisor_symbols, divisor), *others = _terms(right).items()
    if others:
        return None
    terms: _Terms = {}
    for symbols, factor in _terms(left).items():
        rest = list(symbols)
        for one in divisor_symbols:
            if one not in rest:
                return None
            rest.remove(one)
        if factor % divisor:
            return None
        terms[tuple(rest)] = factor // divisor
    return _size(terms)


def at_least(size: Size, bound: int) -> bool:
    """Whether `size >= bound` for every input. Symbols are never negative."""
    if not isinstance(size, Symbolic):
        return size is not None and size >= bound
    terms = _terms(size)
    return terms.pop((), 0) >= bound and all(factor > 0 for factor in terms.values())
