"""Finds the few items that a test needs among many."""

from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def needed_items(items: Sequence[_Item], is_enough: Callable[[list[_Item]], bool]) -> list[_Item]:
    """Some of `items` that are enough, and of which none can be spared. All of them together must be enough.

    It prefers early items. The last one that is needed ends the shortest prefix that is enough, and the search repeats
    among those before it. For k needed among the first n, that takes O(k log(n / k)) tests. The result was tested, or
    is the whole list, so a test that gives up and says no only makes it larger.
    """
    needed: list[_Item] = []
    left = list(items)
    while left and not is_enough(needed):
        *left, last = _shortest_prefix(left, needed, is_enough)
        needed = [last, *needed]
    return needed


def _shortest_prefix(items: list[_Item], needed: list[_Item], is_enough: Callable[[list[_Item]], bool]) -> list[_Item]:
    """The fewest first items that are enough with `needed`, by steps that double until they would pass the middle."""
    too_few, enough, step = 0, len(items), 1
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        # The first item to be found is likely near the start, and each further one near the one before.
        count = max(enough - step, middle) if needed else min(too_few + step, middle)
        if is_enough([*items[:count], *needed]):
            enough = count
        else:
            too_few = count
        step *= 2
    return items[:enough]
