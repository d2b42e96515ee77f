"""Finds which of many errors make a model's outputs fail, by trying them in groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from partita.accuracy.group_testing import failing_alone, heaviest, needed_items

# How far trials may be from the device. With more, a fused node is blamed for an error that it makes only by itself.
_LEEWAY_DB = 10.0
# Below this margin, outputs are noise, and one wrong result can't be told from another.
_GARBAGE_DB = -20.0
# Each error that fails only together with others costs 2 log2(errors) trials.
_MOST_SHARING = 16
_LOWEST_DB = -1000.0


@dataclass(frozen=True)
class Blame:
    faults: list[str]
    """Those that fail alone, in running order, and then those that fail together, from the worst."""
    harmless: list[str]
    """The other errors that the device is taken to make."""
    is_complete: bool
    """Whether the outputs pass without the faults."""


def blame(errors: Sequence[str], margin: Callable[[Sequence[str]], float], observed: float, limit: int | None) -> Blame:
    """`margin` says by how many dB the outputs pass with some of the errors, and `observed` how they did on the device.

    Halving the groups that fail finds the errors that fail alone. If the others still fail together, the one whose
    removal gains most is taken out, again and again. It is adaptive group testing, in O(faults x log(errors)) trials.
    An error that alone does far more harm than the device did is one that the device doesn't make: its node is fused.
    """
    tried = cache(margin)
    floor = observed - _LEEWAY_DB if observed > _GARBAGE_DB else float("-inf")
    faults: list[str] = []
    rest = tuple(errors)
    for name in failing_alone(rest, lambda group: tried(group) < 0):
        if len(faults) == limit:
            return Blame(faults, [], is_complete=False)
        rest = _without(rest, [name])
        if tried((name,)) >= floor:
            faults.append(name)
    goal = 0.0
    if not faults and 0 <= tried(rest) <= observed + _LEEWAY_DB:
        # The device rounds a little worse than its nodes do one by one, so the same shortfall must be made up.
        goal = tried(rest) - observed
    others, sharing = rest, list[str]()
    while rest and tried(rest) < goal and len(sharing) < _MOST_SHARING and len(faults) + len(sharing) != limit:
        before = tried(rest)
        sharing.append(heaviest(rest, lambda group: tried(_without(others, [*sharing, *group]))))
        rest = _without(rest, sharing)
        if limit and not _may_reach(goal, before, tried(rest), limit - len(faults) - len(sharing)):
            break
    is_complete = tried(rest) >= goal
    if is_complete:
        sharing = needed_items(sharing, lambda some: tried(_without(others, some)) >= goal)
    return Blame([*faults, *sharing], list(_without(others, sharing)), is_complete)


def _may_reach(goal: float, before: float, after: float, steps: int) -> bool:
    """Whether the margin may reach the goal, if no further step takes away more noise than the last did."""
    allowed, earlier, left = (10 ** (-max(each, _LOWEST_DB) / 10) for each in (goal, before, after))
    return bool(left - steps * (earlier - left) <= allowed)


def _without(group: tuple[str, ...], names: Sequence[str]) -> tuple[str, ...]:
    removed = set(names)
    return tuple(name for name in group if name not in removed)
