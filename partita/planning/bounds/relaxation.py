"""A problem in which an instance's time depends only on the set of nodes that it has, and not on their order.

The time is a sum of cost terms, each with a condition on that set. A unit is a node, or a group that can't be divided.
The work, period and latency bounds all start from this form.
"""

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

# Moves that add up to this share of the plan's time are left out, the cheapest first. More would make the
# dynamic program faster, and the bound lower by as much.
_NEGLIGIBLE = 0.002
TIME_CAP = 1e3
"""Longer times are lowered to this multiple of the plan's, so that they don't round the others away."""


class Condition(NamedTuple):
    """The nodes, or units, that an instance must have and lack. All four parts must hold."""

    has_any: Collection[int]
    lacks_any: Collection[int] = ()
    """It must lack at least one of these, unless there are none."""
    has_all: Collection[int] = ()
    lacks_all: Collection[int] = ()


class CostTerm(NamedTuple):
    """Each instance that meets the condition spends this time."""

    condition: Condition
    ms: Sequence[float]
    """The time on each device."""
    sum_index: int = 0
    """Which sum the term belongs to, where there are several."""


@dataclass(frozen=True)
class Relaxation:
    """The units to place, and the cost terms over them, the cheapest first. Times are shares of a plan's time."""

    conditions: list[Condition]
    sum_indexes: Integers
    times: Floats
    """The time of each term on each device, indexed by device first."""
    may_run: Flags
    """Whether each device may run each unit."""
    room_shares: Floats
    """The share of each device's room that each unit takes. Those of an instance's units add up to less than 1."""
    counts: list[int]
    """How many instances each device has."""

    def own_times(self, rates: Floats | float = 1.0) -> Floats:
        """For each device and unit, the largest term that needs no cut, times its rate. Infinite if it can't run."""
        own = np.where(self.may_run, 0.0, np.inf)
        for (has_any, lacks_any, _, _), times in zip(self.conditions, (self.times * rates).T, strict=True):
            if len(has_any) == 1 and not lacks_any:
                own[:, min(has_any)] = np.maximum(own[:, min(has_any)], times)
        return own

    def room_uses(self) -> Floats:
        """For each device, two measures of the room that each unit takes. Each adds up to at most 1 on an instance.

        Where only n of the largest unit fit, the second counts the (n + 1)ths that a unit fills, as nths. Shares that
        add up to less than 1 fill at most n of those. In bin packing, this is a dual feasible function.
        """
        shares = self.room_shares * (self.room_shares.sum(axis=1, keepdims=True) >= 1)
        fitting = np.floor(1 / np.where(self.may_run, shares, 0).max(axis=1, keepdims=True, initial=1e-6))
        return np.stack([shares, np.floor(shares * (fitting + 1)) / fitting], axis=1)

    def lone_times(self) -> Floats:
        """For each device and unit, about the time of an instance that has only that unit."""
        lone = self.own_times()
        for condition, times in zip(self.conditions, self.times.T, strict=True):
            if condition.lacks_any:
                lone[:, list(condition.has_any)] += times[:, None]
        return lone

    def terms_met(self, sets: Flags) -> Flags:
        """Whether each set meets each term's condition. A set is a row with a flag for each unit."""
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


def relaxation_of(
    problem: IndexedProblem, terms: Iterable[CostTerm], plan_ms: float, early: Mapping[int, int] | None = None
) -> Relaxation:
    """The relaxation with these terms over nodes.

    Its units are in running order, except that the unit of each key of `early` comes right after the node that is the
    key's value. Leaving out a term, or a unit that no term names, can only make an instance cheaper.
    """
    units = problem.units
    unit_of = {node: position for position, unit in enumerate(units) for node in unit}
    merged = _merged(terms, unit_of, _NEGLIGIBLE * plan_ms)
    places: list[float] = [max(unit) for unit in units]
    for node, before in (early or {}).items():
        places[unit_of[node]] = min(places[unit_of[node]], max(units[unit_of[before]]) + 0.5)
    named = sorted({unit for term in merged for part in term.condition for unit in part})
    named.sort(key=places.__getitem__)
    number = {unit: position for position, unit in enumerate(named)}
    devices = [instance.device_index for instance in used_devices(problem)]
    choices = [problem.allowed_devices[units[unit][0]] for unit in named]
    may_run = np.array([[device in allowed for allowed in choices] for device in devices], bool)
    room = {each.device_index: limit for each, limit in zip(problem.instances, problem.weight_room, strict=True)}
    sizes = _weight_bytes(problem, [units[unit] for unit in named])
    shares = np.outer([(1 - 1e-9) / (room[device] + 0.5) for device in devices], sizes)
    counts = Counter(problem.instances[index].device_index for index in set().union(*set(problem.allowed)))
    return Relaxation(
        [Condition(*[[number[unit] for unit in part] for part in term.condition]) for term in merged],
        np.array([term.sum_index for term in merged], int),
        np.minimum([term.ms for term in merged], TIME_CAP * plan_ms).reshape(-1, len(devices)).T / plan_ms,
        may_run & (shares < 1),
        np.minimum(shares, 1),
        [counts[device] for device in devices],
    )


def _merged(terms: Iterable[CostTerm], unit_of: Mapping[int, int], negligible_ms: float) -> list[CostTerm]:
    """The terms over units, the cheapest first, with each condition once in a sum."""
    sums: dict[tuple[Condition, int], Sequence[float]] = {}
    for of_nodes, ms, sum_index in terms:
        if any(ms):
            condition = Condition(*[frozenset([unit_of[node] for node in part]) for part in of_nodes])
            if condition.has_any and (len(condition.has_any) > 1 or condition.has_any != condition.lacks_any):
                before = sums.get((condition, sum_index))
                sums[condition, sum_index] = [a + b for a, b in zip(before, ms, strict=True)] if before else ms
    kept = []
    for (condition, sum_index), ms in sorted(sums.items(), key=lambda item: max(item[1])):
        if condition.lacks_any and max(ms) <= negligible_ms:
            negligible_ms -= max(ms)
        else:
            kept.append(CostTerm(condition, ms, sum_index))
    return kept


def _weight_bytes(problem: IndexedProblem, units: Sequence[Sequence[int]]) -> list[float]:
    """Each unit's weights. A shared weight is divided among its users, so no set counts it more than once."""
    weights = [sorted(problem.topology.weights_of(unit)) for unit in units]
    users = Counter(weight for own in weights for weight in own)
    return [sum([problem.topology.weight_bytes[weight] / users[weight] for weight in own]) for own in weights]
