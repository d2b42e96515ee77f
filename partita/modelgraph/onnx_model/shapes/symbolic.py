"""Sizes that depend on the inputs, as polynomials with integer coefficients over symbols.

A symbol stands for one open size, and is never negative. A polynomial is kept in a canonical form, its terms sorted and
the zero ones dropped, so `==` proves that two sizes are equal for every input. That is enough to follow what exporters
compute, such as `batch * length` or `past + 1`. An operation that can't be exact gives None, so a size is either right
or unknown. Each operation takes constant time, since the number of terms is bounded.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Label: TypeAlias = tuple[bool, str]
"""Whether a symbol's name comes from the model's inputs, and that name."""
Symbol: TypeAlias = tuple[Label, int]
"""A label, and a number that tells apart the sizes that share it. The number is 0 until inference gives one.

A name that two axes share doesn't make them equal: exporters use one name for the lengths of the ids and the mask,
though these differ.
"""
_Terms: TypeAlias = dict[tuple[Symbol, ...], int]
"""A polynomial's coefficients, by the sorted symbols that each term multiplies."""

POSITIVE = 2**62
"""The number of a symbol that is taken to be at least 1. Only the search for relations between sizes makes such."""

_MAX_TERMS = 8
_MAX_DEGREE = 8
"""A polynomial with more terms, or of a higher degree, becomes unknown.

Higher limits would follow longer arithmetic, but repeated products could then take exponential time.
"""


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A polynomial that is not a plain number. Equal objects are equal sizes for every input."""

    terms: tuple[tuple[tuple[Symbol, ...], int], ...]

    @property
    def is_named(self) -> bool:
        """Whether its text means something to the user: it has only the inputs' names, each for one size."""
        symbols = self.symbols
        return all(named for (named, _), _ in symbols) and len(symbols) == len(self.labels)

    @property
    def symbols(self) -> set[Symbol]:
        return {one for symbols, _ in self.terms for one in symbols}

    @property
    def labels(self) -> set[Label]:
        return {label for symbols, _ in self.terms for label, _ in symbols}

    @property
    def single_symbol(self) -> Symbol | None:
        """The symbol, if the polynomial is nothing but one symbol."""
        symbols, factor = self.terms[0]
        return symbols[0] if len(self.terms) == len(symbols) == factor == 1 else None

    @property
    def is_plain(self) -> bool:
        return self.single_symbol is not None

    def __str__(self) -> str:
        if single_symbol := self.single_symbol:
            (_, name), _ = single_symbol
            return name
        parts = (
            "*".join([*([str(factor)] if factor != 1 or not symbols else []), *(name for (_, name), _ in symbols)])
            for symbols, factor in reversed(self.terms)
        )
        return " + ".join(parts).replace("+ -", "- ")

    def evaluate(self, sizes: Mapping[Label, int]) -> int | None:
        """Return the value at these sizes, or None if one of them is missing."""
        try:
            return sum(factor * math.prod(sizes[label] for label, _ in symbols) for symbols, factor in self.terms)
        except KeyError:
            return None


Size: TypeAlias = int | Symbolic | None
"""The size of an axis. None is unknown, and so is any arithmetic on it."""


def symbol(name: str, named: bool, number: int = 0) -> Symbolic:
    """Return a size that is one symbol. `named` says whether the name comes from the model's inputs."""
    one: Symbol = ((named, name), number)
    return Symbolic((((one,), 1),))


def same_named_size(left: Size, right: Size) -> Size:
    """Return a size that may be either of the two. It has their name if they share one, and is else unknown."""
    if not isinstance(left, Symbolic) or not isinstance(right, Symbolic) or left.labels != right.labels:
        return None
    return symbol(str(left), True) if left.is_plain and right.is_plain and left.is_named else None


def numbered(size: Size, number: int) -> Size:
    """Give a size from `same_named_size` a number, so that it equals no other size of that name."""
    if not isinstance(size, Symbolic) or not (single_symbol := size.single_symbol):
        return size
    (is_named, name), own = single_symbol
    return symbol(name, True, number) if is_named and not own else size


def capped(size: Symbolic, limit: int) -> Symbolic:
    """Return a symbol for the smaller of the two."""
    return symbol(f"min({size.terms}, {limit})", False)


def is_capped(size: Size, original: Size) -> bool:
    """Whether `capped` made `size` from `original`."""
    if not isinstance(size, Symbolic) or not isinstance(original, Symbolic) or size.is_named:
        return False
    return size.is_plain and str(size).startswith(f"min({original.terms}, ")


def _terms(size: int | Symbolic) -> _Terms:
    return dict(size.terms) if isinstance(size, Symbolic) else {(): size}


def _size(terms: _Terms) -> Size:
    """Put a polynomial into its canonical form."""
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
    """Return the quotient if it is sure to leave no remainder. The divisor must be one term, or equal the dividend."""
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
    """Whether `size >= bound` is sure for every input, given that symbols are never negative."""
    if not isinstance(size, Symbolic):
        return size is not None and size >= bound
    terms = _terms(size)
    least = terms.pop((), 0)
    for symbols, factor in terms.items():
        if factor < 0:
            return False
        if least < bound and all(number == POSITIVE for _, number in symbols):
            least += factor
    return least >= bound
