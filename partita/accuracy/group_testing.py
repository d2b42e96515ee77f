"""Finds the few items that matter among many, by testing them in groups."""

from collections.abc import Callable, Iterator, Sequence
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


def failing_alone(items: tuple[_Item, ...], fails: Callable[[tuple[_Item, ...]], bool]) -> Iterator[_Item]:
    """The items that fail by themselves, in their order. Halving the groups that fail takes O(k log n) tests."""
    if not items or not fails(items):
        return
    if len(items) == 1:
        yield items[0]
        return
    for half in _halves(items):
        yield from failing_alone(half, fails)


def heaviest(items: tuple[_Item, ...], weight: Callable[[tuple[_Item, ...]], float]) -> _Item:
    """The item that is left after taking the heavier half, again and again. That takes 2 log2(n) tests."""
    while len(items) > 1:
        items = max(_halves(items), key=weight)
    return items[0]


def _halves(items: tuple[_Item, ...]) -> tuple[tuple[_Item, ...], tuple[_Item, ...]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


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
