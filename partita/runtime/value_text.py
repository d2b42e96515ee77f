"""Describes the types and shapes of values, for messages and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from partita.basics.errors import printable


def shape_text(shape: Sequence[int | str | None]) -> str:
    return printable(f"[{', '.join('?' if size is None else str(size) for size in shape)}]")


def dtype_text(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUST" else dtype.name


def form_of(value: Any) -> str:
    """A value's type and shape, such as `float32 [1, 8]`."""
    if isinstance(value, np.ndarray):
        return f"{dtype_text(value.dtype)} {shape_text(value.shape)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "empty" if value is None else "a map"


def named_forms(forms: Mapping[str, str], limit: int = 4) -> str:
    shown = ", ".join(f"{printable(name)} {form}" for name, form in list(forms.items())[:limit])
    return f"{shown} and {len(forms) - limit} more" if len(forms) > limit else shown or "none"
