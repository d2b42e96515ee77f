"""Results that cover several variants."""

from collections.abc import Mapping
from typing import TypeVar

from partita.basics.errors import printable

_Plan = TypeVar("_Plan")


def under_headings(texts: Mapping[str, str]) -> str:
    """Joins texts, given by variant, each under a heading that names its variant."""
    return "\n".join(f"Variant {printable(name)}\n\n{text}" for name, text in texts.items())


def paired(before: Mapping[str, _Plan], after: Mapping[str, _Plan]) -> dict[str, tuple[_Plan, _Plan]]:
    """Pairs the variants of two plans by name. One that the other plan lacks is paired with that plan's first."""
    first_before, first_after = next(iter(before.values())), next(iter(after.values()))
    names = [name for name in {**after, **before} if name] or [""]
    return {name: (before.get(name, first_before), after.get(name, first_after)) for name in names}
