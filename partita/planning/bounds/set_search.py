"""Finds the cheapest sets of units for one instance, by a dynamic program along the units.

This is the pricing problem of the bounds' column generation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import or_

import numpy as np

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.relaxation import Flags, Floats, Integers, Relaxation, used_devices
from partita.planning.inputs.indexed_problem import IndexedProblem

# Bit masks over the terms: those that may yet be due, and of these, those that wait for a unit taken or one left.
_State = tuple[int, int, int]
# With more units, too few passes would fit any budget.
_MOST_UNITS = 3000
# The states kept at each unit. More keep more terms of a wide graph, and slow every pass.
_FEWEST_STATES, _MOST_STATES = 32, 96
_STATE_WORK = 300
"""The budget that it takes to keep one more state at one unit, through all passes."""
# This limits a table to 64 MB.
_MOST_CELLS = 8_000_000
# The sets that one pass gives the linear program. More need fewer passes, and make each program slower.
_MOST_SETS = 60
# What a step of each kind takes, in the budget's microseconds.
_BUILD_STEP, _BUILD_MOVE, _PASS_STEP, _PASS_CELL = 20, 3, 40, 0.0025


def most_units(problem: IndexedProblem, work: float) -> float:
    """How many units one table for each device can have, for that much work."""
    return min(_MOST_UNITS, work / (_PASS_STEP * len(used_devices(problem))))


@dataclass(frozen=True, slots=True)
class SetTable:
    """The result of one pass. A move is a transition from one state, which leaves or takes one unit."""

    cells: Floats
    """The least cost up to each move, for each size of set."""
    rests: Floats
    """What is added after each move, if it takes a set's last unit. Infinite for a move that leaves its unit."""
    shifts: Integers
    """Each unit's size, in columns of `cells`."""
    least: Floats
    """The least cost of any set, for each size."""


class SetSearch:
    """Finds the cheapest set of units for one instance, by a dynamic program that leaves or takes each unit in turn.

    A state tells which cost terms are still undecided, and a model's graph has few at any point. Where there would be
    too many states, it forgets the cheapest undecided terms, which only lowers the costs. It omits sets with a term
    above 1, the time of a plan in hand. O(units x states x sizes).
    """

    def __init__(self, relaxed: Relaxation, device: int, budget: Budget) -> None:
        self._budget = budget
        self._most_states = np.clip(budget.left / relaxed.may_run.shape[1] / _STATE_WORK, _FEWEST_STATES, _MOST_STATES)
        self.times = np.minimum(relaxed.times[device], 2)
        """Each term's time on the device, or 0 if the term was forgotten."""
        # Moves are numbered through: for each unit, from each state, first those that leave it and then the others.
        self._starts = [0]
        self._sources: list[Integers] = []
        """For each unit and each state after it, the moves that lead there, with repeats to fill the row."""
        due = [(move, term) for move, mask in enumerate(self._build(relaxed, device)) for term in _bits(mask)]
        self._due_moves, self._due_terms = np.array(due, int).reshape(-1, 2).T
        starts = np.array(self._starts)
        self._units = np.repeat(np.arange(len(self._sources)), np.diff(starts))
        self._takes, self._states = np.divmod(
            np.arange(starts[-1]) - starts[self._units], np.diff(starts)[self._units] // 2
        )
        # For each move, the one that then leaves the next unit. Past the last unit, that one costs nothing.
        self._next = np.full(starts[-1] + 1, -1)
        for start, sources in zip(starts[1:], self._sources, strict=True):
            self._next[sources] = start + np.arange(len(sources))[:, None]
        self._rows = 2 * self._starts[-1] + sum(sources.size for sources in self._sources)

    def _build(self, relaxed: Relaxation, device: int) -> Iterator[int]:
        """Fill in the moves. Yields a mask of the terms that each move makes due."""
        units = relaxed.may_run.shape[1]
        # For each unit, masks of the terms that name it in each part, and of those whose part it is the last of.
        has_any, lacks_any, has_all, lacks_all, last_has, last_lacks, last_all = [[0] * units for _ in range(7)]
        every = lacking = too_slow = 0
        for term in np.flatnonzero(self.times).tolist():
            condition, bit = relaxed.conditions[term], 1 << term
            for masks, part in zip((has_any, lacks_any, has_all, lacks_all), condition, strict=True):
                for unit in part:
                    masks[unit] |= bit
            last_has[max(condition.has_any)] |= bit
            last_all[max([0, *condition.has_all, *condition.lacks_all])] |= bit
            if condition.lacks_any:
                last_lacks[max(condition.lacks_any)] |= bit
                lacking |= bit
            every |= bit
            too_slow |= bit if self.times[term] > 1 else 0
        states: list[_State] = [(every, every, lacking)]
        for unit, decided in enumerate(accumulate(last_all, or_)):
            moves = [(live & ~has_all[unit], has, lacks & ~lacks_any[unit]) for live, has, lacks in states]
            moves += [(live & ~lacks_all[unit], has & ~has_any[unit], lacks) for live, has, lacks in states]
            allowed = len(moves) if relaxed.may_run[device, unit] else len(states)
            reached: dict[_State, list[int]] = {}
            for move, (live, has, lacks) in enumerate(moves):
                yield (due := live & decided & ~(has | lacks))
                live &= ~(due | has & last_has[unit] | lacks & last_lacks[unit])
                if move < allowed and not due & too_slow:
                    reached.setdefault((live, has & live, lacks & live), []).append(self._starts[-1] + move)
            self._budget.spend(_BUILD_STEP + _BUILD_MOVE * len(moves))
            while len(reached) > (1 if self._budget.is_spent else self._most_states):
                reached = self._fewer(reached)
            width = max(map(len, reached.values()))
            self._sources.append(np.array([each + each[:1] * (width - len(each)) for each in reached.values()]))
            self._starts.append(self._starts[-1] + len(moves))
            states = list(reached)

    def _fewer(self, reached: dict[_State, list[int]]) -> dict[_State, list[int]]:
        """Forget the cheapest term in which the states differ, and merge those that then agree."""
        first, differing = next(iter(reached)), 0
        for live, has, lacks in reached:
            differing |= live ^ first[0] | has ^ first[1] | lacks ^ first[2]
        term = next(_bits(differing))
        self.times[term], rest = 0, ~(1 << term)
        fewer: dict[_State, list[int]] = {}
        for (live, has, lacks), moves in reached.items():
            fewer.setdefault((live & rest, has & rest, lacks & rest), []).extend(moves)
        self._budget.spend(len(reached))
        return fewer

    def widest(self, work: float) -> int:
        """How many sizes a table may tell apart, for that much work on its cells."""
        return int(min(max(64, work / (_PASS_CELL * self._rows)), 1024, _MOST_CELLS / self._starts[-1]))

    def table(self, empty: Floats, sizes: Integers, rates: Floats | float, gains: Floats | float) -> SetTable:
        """One pass. A set costs its terms, each at its rate, less its units' gains. An infinite gain forces a unit.

        `empty` is the cost of the empty set, by size. Taking a unit moves such a row right, repeating its first cell.
        So [0, inf, inf, ...] asks for sets of at least each size, and [inf, 0, 0, ...] for sets below each size.
        """
        costs = np.bincount(self._due_moves, (self.times * rates)[self._due_terms], len(self._next)).astype(float)
        gains = np.broadcast_to(gains, len(sizes))[self._units]
        is_needed = np.isinf(gains)
        costs[:-1] -= self._takes * np.where(is_needed, 0, gains)
        costs[:-1][(self._next[:-1] < 0) | is_needed & (self._takes == 0)] = np.inf
        width, column = len(empty), costs[:, None]
        cells, best = np.empty((len(self._units), width)), empty[None]
        shifts = np.minimum(sizes, width - 1)
        for (start, end), sources, shift in zip(pairwise(self._starts), self._sources, shifts.tolist(), strict=True):
            middle = start + len(best)
            np.add(best, column[start:middle], out=cells[start:middle])
            np.add(best[:, : width - shift], column[middle:end], out=cells[middle:end, shift:])
            if shift:
                cells[middle:end, :shift] = cells[middle:end, shift : shift + 1]
            best = np.minimum.reduce(cells[sources], axis=1)
        # The cost of leaving all later units, added up by pointer jumping.
        rests, ahead = costs[self._next], self._next
        for _ in range(len(sizes).bit_length()):
            rests, ahead = rests + rests[ahead], ahead[ahead]
        self._budget.spend(_PASS_STEP * (10 + len(sizes)) + _PASS_CELL * self._rows * width)
        return SetTable(cells, np.where(self._takes, rests[:-1], np.inf), shifts, best.min(axis=0))

    def cheapest(self, rate: float, gains: Floats) -> Flags:
        """The cheapest set of any size, as a flag for each unit."""
        table = self.table(np.zeros(1), np.zeros(len(gains), int), rate, gains)
        costs = table.cells[:, 0] + table.rests
        ends = np.flatnonzero((costs == costs.min()) & (costs < (np.inf if np.isinf(gains).any() else 0)))[:1]
        return np.asarray(self.sets(table, ends, 0 * ends).any(axis=0))

    def ends(self, worth: Floats, turn: int) -> Integers:
        """The moves to trace sets back from: the one of most `worth`, and the best of some units, which take turns."""
        moves = np.flatnonzero(worth > 0)
        moves = moves[np.lexsort((-worth[moves], self._units[moves]))]
        moves = moves[np.diff(self._units[moves], prepend=-1) > 0]
        stride = 1 + len(moves) // _MOST_SETS
        return np.extract((np.arange(len(moves)) % stride == turn % stride) | (moves == worth.argmax()), moves)

    def sets(self, table: SetTable, ends: Integers, sizes: Integers) -> Flags:
        """The sets that end with these moves, at these sizes. Each is a row with a flag for each unit."""
        has = np.zeros((len(self._sources), len(ends)), bool)
        moves, sizes, every = ends.copy(), sizes.copy(), np.arange(len(ends))
        shifts = self._takes * table.shifts[self._units]
        begun = np.searchsorted(self._units[ends], np.arange(len(has))).tolist()
        for unit in reversed(range(self._units[ends].max(initial=-1) + 1)):
            own, at = moves[begun[unit] :], sizes[begun[unit] :]
            has[unit, begun[unit] :] = self._takes[own]
            if unit:
                np.maximum(at - shifts[own], 0, out=at)
                options = self._sources[unit - 1][self._states[own]]
                own[:] = options[every[: len(own)], table.cells[options, at[:, None]].argmin(axis=1)]
        return has.T


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
