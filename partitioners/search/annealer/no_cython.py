"""Stands in for the `cython` module while `loop.py` runs as Python, so that only a build needs Cython."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

_T = TypeVar("_T")


def _unchanged(definition: _T) -> _T:
    return definition


class _NoGil(nullcontext[None]):
    """Cython's `nogil` is both a decorator and a context manager."""

    __call__ = staticmethod(_unchanged)


def cast(kind: Callable[[float], _T], value: float) -> _T:
    return kind(value)


def exceptval(*, check: bool) -> Callable[[_T], _T]:
    return _unchanged


bint = bool
compiled = False
cclass = cfunc = final = _unchanged
declare = cast
nogil = _NoGil()
