"""Reads an Einsum's equation."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

_Size = TypeVar("_Size")


def result_sizes(equation: str, shapes: Iterable[Sequence[_Size]]) -> list[list[list[_Size]]]:
    """For each letter of the result, the sizes that it has in the operands. An ellipsis has any number in each.

    Raises LookupError if the shapes don't fit the equation.
    """
    written, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    by_letter: dict[str, list[list[_Size]]] = {}
    for term, shape in zip(written.split(","), shapes, strict=False):
        sizes = list(shape)
        extra = len(sizes) - len(term)
        for letter in term:
            by_letter.setdefault(letter, []).append([sizes.pop(0) for _ in range(extra + 1 if letter == "." else 1)])
    if not arrow:
        result = "".join(sorted(letter for letter in by_letter if letter == "." or written.count(letter) == 1))
    return [by_letter[letter] for letter in result]
