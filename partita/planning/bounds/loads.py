"""What is left of a problem when each instance is priced by itself, from nothing but the nodes that it has."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.instances import Instance

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]

# Moves that add up to this share of the plan's time are left out, the cheapest first.
_NEGLIGIBLE = 0.002
NEVER = 1e3
"""Longer times are lowered to this multiple of the plan's, so that they don't round the others away."""


class Condition(NamedTuple):
    """What an instance must have and lack, of nodes or of units."""

    has_any: Collection[int]
    lacks_any: Collection[int] = ()
    """Empty if that doesn't matter."""
    has_all: Collection[int] = ()
    lacks_all: Collection[int] = ()


class Charge(NamedTuple):
    """Each instance that meets the condition spends this time."""

    condition: Condition
    ms: Sequence[float]
    """By device."""
    account: int = 0
    """The sum that it counts towards."""


@dataclass(frozen=True)
class Loads:
    """Units to deal out, and charges over them, the cheapest first. Times are shares of a plan's time."""

    conditions: list[Condition]
    accounts: Integers
    times: Floats
    """By device and charge."""
    may_run: Flags
    """By device and unit."""
    room_shares: Floats
    """By device and unit. Those of an instance's units add up to less than 1."""
    counts: list[int]

    def own_times(self, rates: Floats | float = 1.0) -> Floats:
        """By device and unit: its dearest charge that needs no cut, at these rates. Infinite where it may not run."""
        own = np.where(self.may_run, 0.0, np.inf)
        for (has_any, lacks_any, _, _), times in zip(self.conditions, (self.times * rates).T, strict=True):
            if len(has_any) == 1 and not lacks_any:
                own[:, min(has_any)] = np.maximum(own[:, min(has_any)], times)
        return own

    def room_uses(self) -> Floats:
        """By device, measure and unit: two shares of room, each of which adds up to at most 1 on an instance.

        Where only n of the largest unit fit, the second counts the (n + 1)ths that a unit fills, as nths. Shares that
        add up to less than 1 fill at most n of those.
        """
        shares = self.room_shares * (self.room_shares.sum(axis=1, keepdims=True) >= 1)
        fitting = np.floor(1 / np.where(self.may_run, shares, 0).max(axis=1, keepdims=True, initial=1e-6))
        return np.stack([shares, np.floor(shares * (fitting + 1)) / fitting], axis=1)

    def lone_times(self) -> Floats:
        """By device and unit: about what it would cost an instance that has no other unit."""
        lone = self.own_times()
        for condition, times in zip(self.conditions, self.times.T, strict=True):
            if condition.lacks_any:
                lone[:, list(condition.has_any)] += times[:, None]
        return lone

    def charged(self, sets: Flags) -> Flags:
        """By set and charge: whether the set, which is by unit, meets the condition."""
        units, ends = self._parts
        sums = np.pad(sets[:, units].cumsum(axis=1, dtype=np.int32), ((0, 0), (1, 0)))
        has, sizes = np.diff(sums[:, ends]).reshape(len(sets), 4, len(self.conditions)), np.diff(ends).reshape(4, -1)
        lacks_some = (has[:, 1] < sizes[1]) | (sizes[1] == 0)
        return np.asarray((has[:, 0] > 0) & lacks_some & (has[:, 2] == sizes[2]) & (has[:, 3] == 0))

    @cached_property
    def _parts(self) -> tuple[Integers, Integers]:
        parts = [part for same in zip(*self.conditions, strict=True) for part in same]
        return np.array([unit for part in parts for unit in part]), np.cumsum([0, *map(len, parts)])


def used_devices(problem: IndexedProblem) -> list[Instance]:
    """One instance of each device that some node may run on."""
    used = [problem.instances[index] for index in sorted(set().union(*set(problem.allowed)))]
    return list({instance.device_index: instance for instance in used}.values())


def loads_of(
    problem: IndexedProblem, charges: Iterable[Charge], plan_ms: float, early: Mapping[int, int] | None = None
) -> Loads:
    """Units are in running order, but that of a key of `early` comes right after the node that is its value.

    Leaving out a charge, or a unit that no charge names, can only make an instance cheaper.
    """
    units = problem.units
    unit_of = {node: position for position, unit in enumerate(units) for node in unit}
    merged = _merged(charges, unit_of, _NEGLIGIBLE * plan_ms)
    places: list[float] = [max(unit) for unit in units]
    for node, before in (early or {}).items():
        places[unit_of[node]] = min(places[unit_of[node]], max(units[unit_of[before]]) + 0.5)
    named = sorted({unit for charge in merged for part in charge.condition for unit in part})
    named.sort(key=places.__getitem__)
    number = {unit: position for position, unit in enumerate(named)}
    devices = [instance.device_index for instance in used_devices(problem)]
    may_run = np.array(
        [[device in problem.allowed_devices[units[unit][0]] for unit in named] for device in devices], bool
    )
    room = {each.device_index: limit for each, limit in zip(problem.instances, problem.weight_room, strict=True)}
    sizes = _weight_bytes(problem, [units[unit] for unit in named])
    shares = np.outer([(1 - 1e-9) / (room[device] + 0.5) for device in devices], sizes)
    counts = Counter(problem.instances[index].device_index for index in set().union(*set(problem.allowed)))
    return Loads(
        [Condition(*[[number[unit] for unit in part] for part in charge.condition]) for charge in merged],
        np.array([charge.account for charge in merged], int),
        np.minimum([charge.ms for charge in merged], NEVER * plan_ms).reshape(-1, len(devices)).T / plan_ms,
        may_run & (shares < 1),
        np.minimum(shares, 1),
        [counts[device] for device in devices],
    )


def _merged(charges: Iterable[Charge], unit_of: Mapping[int, int], negligible_ms: float) -> list[Charge]:
    """The charges over units, the cheapest first, each condition once in an account."""
    sums: dict[tuple[Condition, int], Sequence[float]] = {}
    for of_nodes, ms, account in charges:
        if any(ms):
            condition = Condition(*[frozenset([unit_of[node] for node in part]) for part in of_nodes])
            if condition.has_any and (len(condition.has_any) > 1 or condition.has_any != condition.lacks_any):
                before = sums.get((condition, account))
                sums[condition, account] = [a + b for a, b in zip(before, ms, strict=True)] if before else ms
    kept = []
    for (condition, account), ms in sorted(sums.items(), key=lambda item: max(item[1])):
        if condition.lacks_any and max(ms) <= negligible_ms:
            negligible_ms -= max(ms)
        else:
            kept.append(Charge(condition, ms, account))
    return kept


def _weight_bytes(problem: IndexedProblem, units: Sequence[Sequence[int]]) -> list[float]:
    """By unit. A shared weight is divided among its users, so no set of units counts it more than once."""
    weights = [sorted(problem.topology.weights_of(unit)) for unit in units]
    users = Counter(weight for own in weights for weight in own)
    return [sum([problem.topology.weight_bytes[weight] / users[weight] for weight in own]) for own in weights]
