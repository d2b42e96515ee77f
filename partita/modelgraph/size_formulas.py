"""Dimension names that are arithmetic on other names, such as `2*s0`, `(s0//2)` or `past + new`.

A name is the user's text. It is parsed and never run, and its length and every number on the way are limited.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NamedTuple

from partita.modelgraph.input_options import LARGEST_DIMENSION

_ARITHMETIC = re.compile(r"(?!.*\b\d+[a-z_])[\w +\-*/%(),]{1,200}", re.ASCII | re.IGNORECASE)
_LARGEST_EXPONENT = 8
_PAST_PLUS_ONE = re.compile(r"(past\w*) *\+ *1")


class Formula(NamedTuple):
    """A size that follows from others."""

    names: frozenset[str]
    evaluate: Callable[[Mapping[str, int]], int | None]
    """The value, given a size for each of `names`. None where it is no whole number."""
    is_bounded: bool
    """Whether the size is at most its value at the largest sizes of `names`."""


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent not in range(_LARGEST_EXPONENT + 1):
        raise ArithmeticError
    return base ** int(exponent)


_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
# SymPy's and PyTorch's names, in lower case. Each result grows with its arguments.
_INCREASING: dict[str, Callable[..., Any]] = {
    "max": max,
    "min": min,
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), math.ceil),
    "trunctoint": math.trunc,
}
_FUNCTIONS = _INCREASING | {
    **dict.fromkeys(("mod", "pythonmod"), operator.mod),
    "floordiv": operator.floordiv,
    "inttruediv": operator.truediv,
}


@lru_cache(maxsize=1024)
def named_formula(name: str) -> Formula | None:
    """Return what a dimension's name says of its size, or None if it is a plain name."""
    if not _ARITHMETIC.fullmatch(name) or name.isidentifier():
        return None
    try:
        tree = ast.parse(name.strip().replace(" x ", " * ") if _has_times_sign(name) else name.strip(), mode="eval")
        names = _names(tree.body)
    except SyntaxError:
        return None
    if not names or isinstance(tree.body, ast.Name):
        return None
    return Formula(names, partial(_whole_value, tree.body), _is_increasing(tree.body))


def exact_formula(name: str) -> Formula | None:
    """Return the name's formula, unless exporters are known to write that name for other sizes too."""
    return None if past_of_mask(name) else named_formula(name)


def past_of_mask(name: str) -> str | None:
    """Return `past` for the name "past + 1", which exporters give a mask's length however many tokens are new."""
    match = _PAST_PLUS_ONE.fullmatch(name)
    return match[1] if match else None


def exact_size(name: str, sizes: Mapping[str, int]) -> int | None:
    """Return the size that the name's exact formula gives, if `sizes` has all that it needs. It may be negative."""
    formula = exact_formula(name)
    return formula.evaluate(sizes) if formula and sizes.keys() >= formula.names else None


def names_in(name: str) -> list[str]:
    """Return the name itself, and those that its formula has."""
    formula = named_formula(name)
    return [name, *sorted(formula.names if formula else ())]


def _has_times_sign(name: str) -> bool:
    return bool(re.search(r"[\w)] x [\w(]", name))


def _names(tree: ast.expr) -> frozenset[str]:
    """Return the variables. Raises SyntaxError for anything but arithmetic."""
    match tree:
        case ast.Name(name):
            return frozenset({name})
        case ast.Constant(value) if type(value) is int:
            return frozenset()
        case ast.UnaryOp(ast.USub(), operand):
            return _names(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _names(left) | _names(right)
        case ast.Call(ast.Name(function), arguments, []) if function.lower() in _FUNCTIONS:
            return frozenset().union(*map(_names, arguments))
    raise SyntaxError


def _whole_value(tree: ast.expr, sizes: Mapping[str, int]) -> int | None:
    try:
        value = _value(tree, sizes)
    except (ArithmeticError, TypeError):
        return None  # Too large, a division by 0, or a function with the wrong number of arguments.
    return int(value) if value.denominator == 1 else None


def _value(tree: ast.expr, sizes: Mapping[str, int]) -> Fraction:
    match tree:
        case ast.Name(name):
            value = sizes[name]
        case ast.UnaryOp(_, operand):
            return -_value(operand, sizes)
        case ast.BinOp(left, sign, right):
            value = _OPERATORS[type(sign)](_value(left, sizes), _value(right, sizes))
        case ast.Call(ast.Name(function), arguments):
            value = _FUNCTIONS[function.lower()](*(_value(argument, sizes) for argument in arguments))
        case _:
            value = ast.literal_eval(tree)
    if max(abs(value.numerator), value.denominator) > LARGEST_DIMENSION:
        raise OverflowError
    return Fraction(value)


def _is_increasing(tree: ast.expr) -> bool:
    """Whether the form shows that no larger variable gives a smaller value."""
    match tree:
        case ast.BinOp(left, ast.Add() | ast.Mult(), right):
            return _is_increasing(left) and _is_increasing(right)
        case ast.BinOp(left, ast.Sub() | ast.Div() | ast.FloorDiv() | ast.Pow(), ast.Constant()):
            return _is_increasing(left)
        case ast.Call(ast.Name(function), arguments):
            return function.lower() in _INCREASING and all(map(_is_increasing, arguments))
    return isinstance(tree, ast.Name | ast.Constant)
