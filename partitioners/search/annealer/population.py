"""The heuristic for graphs of any size: many short annealing runs, from pipelines and from each other's results."""

import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from partita.partitioners.search.annealer.chain import Aim
from partita.partitioners.search.annealer.levels import Level
from partita.partitioners.search.annealer.network import MEMORY, room_of
from partita.partitioners.search.annealer.pipelines import depth_first_order, pipeline
from partita.partitioners.search.annealer.runs import Run
from partita.partitioners.search.coarse_graphs import coarsened
from partita.partitioners.search.ranking import OTHER_OBJECTIVE, Ranking
from partita.planning.clock import Clock
from partita.planning.layout import Layout

# A run's work by the graph's nodes, in the kernel's steps of about 10 ns each.
_NODES, _WORK = (0, 170, 1000, 4000), (0, 2e6, 2e6, 8e6)
_WORK_A_CHECKED_NODE = 3e4
_RUNS_A_ROUND = 6
_MOST_ROUNDS = 18
_GAIN = 2e-4
"""The share of its cost that a round must take off the best draft, or it has stalled. More on a real model."""
_PATIENCE, _WIDE_GAP = {"latency": 6, "throughput": 4.5}, 0.3
"""The stalled rounds in a row that end a search, where the plan is that far above the bound. Nearer, fewer do."""
_EXPLORING_ROUNDS = 3
_FOCUSED, _REFINED = 0.85, 0.6
_ELITE, _RUNNERS_UP = 8, 4
_ORDERS = 4
_MOST_ORDERS = 24
_MOST_CELLS = 4e6
"""Clusters x instances, in a level."""


class _Pace(NamedTuple):
    """Shares of what a search from scratch has."""

    rounds: float = 1.0
    work: float = 1.0
    heat: float = 1.0
    exploring: float = 1.0


_POLISHING = {
    "latency": _Pace(rounds=0.35, work=0.4, heat=0.6, exploring=0.34),
    "throughput": _Pace(rounds=0.6, work=0.4, heat=0.6, exploring=0.34),
}
"""For the good layouts of similar problems, which coarse levels and high temperatures would only spoil."""


class Population:
    """Each round starts some runs afresh and reheats the best so far, often at a finer level. Then it keeps the best.

    Rounds that price only loads come first, and rounds that price whole schedules follow, each until they stall.
    """

    def __init__(self, ranking: Ranking, threads: Executor, clock: Clock) -> None:
        self._ranking, self._threads, self._clock = ranking, threads, clock
        self._problem = problem = ranking.problem
        self._is_latency = not problem.objective.is_streamed
        self._dice = random.Random(0)
        self._room = room_of(problem)
        self._lasting_bytes = sum(problem.topology.lasting_bytes().values())
        count, effort = len(problem.nodes), problem.options["effort"]
        # Effort goes into both longer runs and more rounds. Hard problems need the long runs most.
        self._work = float(np.interp(count, _NODES, _WORK)) * max(effort, math.sqrt(effort))
        self._pace = _POLISHING[problem.objective] if problem.known_layouts else _Pace()
        self._stamina = math.sqrt(effort) * self._pace.rounds
        self._can_focus = 50 < count < self._work / 500
        every = coarsened(problem)
        small = [
            clusters for clusters in every if len(clusters) <= min(self._work / 600, _MOST_CELLS / len(self._room))
        ]
        self._most_scheduled = math.sqrt(self._work / 2)
        """The most clusters of which a run that prices schedules can still try each."""
        if problem.known_layouts:
            small = small[: 1 + sum(len(clusters) > self._most_scheduled for clusters in small)]
        self._levels = [Level(ranking, clusters) for clusters in small or every[-1:]]
        self.bound_ms = 0.0
        """No plan is faster. The nearer it is, the sooner the search gives up."""
        self._seeds: list[Run] = []
        self._elite: list[Run] = []

    def search(self, starts: Sequence[Layout]) -> Iterator[float]:
        """Offer the ranking what is found, and give the share that is done before each round.

        `starts` may break limits.
        """
        self._sow(starts)
        counts_subgraphs = self._problem.graph.runnable or any(
            each.launch_ms or each.min_subgraph_size > 1 or each.device.max_subgraphs is not None
            for each in self._problem.instances
        )
        most = max(2, round(_MOST_ROUNDS * self._stamina))
        if self._is_latency:
            phases = [(False, 1), (True, most)]
        else:
            phases = [(False, most * 2 // 3), (True, most - most * 2 // 3)] if counts_subgraphs else [(False, most)]
        turn, gain = 0, max(_GAIN, self._ranking.handover_penalty / 20)
        exploring = _EXPLORING_ROUNDS * self._pace.exploring * max(1.0, self._stamina)
        for is_scheduled, rounds in phases:
            aim, stalled = self._change_aim(is_scheduled), 0
            for _ in range(rounds):
                yield turn / (most + 1)
                before = (self._elite or self._seeds)[0].cost
                self._play(aim, min(1.0, turn / exploring))
                if self._elite[0].cost < before or not stalled:
                    self._offer(self._elite[0], aim)
                turn, stalled = turn + 1, 0 if self._elite[0].cost < before * (1 - gain) else stalled + 1
                if stalled and stalled >= self._patience():
                    break
            # The kernel prices hand-overs only roughly, so the ranking may prefer a runner-up.
            for run in self._elite[1:_RUNNERS_UP]:
                self._offer(run, aim)

    @property
    def nearest(self) -> Layout:
        """What the kernel holds to be best. It may break limits."""
        return (self._elite or self._seeds)[0].layout(self._aim(is_scheduled=True))

    def _patience(self) -> float:
        best = self._ranking.best
        if not best:
            return math.inf
        gap = max(0.0, 1 - self.bound_ms / best.ms) if best.ms else 0.0
        most = _PATIENCE[self._problem.objective] * self._stamina
        return most * math.sqrt(min(1.0, gap * max(1.0, self._stamina**2) / _WIDE_GAP))

    def _aim(self, is_scheduled: bool) -> Aim:
        best, thrift = self._ranking.best, self._ranking.handover_penalty
        scale = (best.ms if best else float(self._levels[-1].fastest_ms.sum())) or 1.0
        # The score's slope at the best plan, or a little beyond it, since a faster one tends to hand over more.
        handover = thrift * scale / (6 + (best.handovers if best else 0))
        return Aim(
            self._is_latency, is_scheduled, scale, handover, thrift * OTHER_OBJECTIVE, 0.0 if self._is_latency else 4.0
        )

    def _levels_for(self, aim: Aim) -> list[Level]:
        most = self._most_scheduled if aim.is_scheduled else math.inf
        return [level for level in self._levels if len(level.clusters) <= most] or self._levels[-1:]

    def _sow(self, starts: Sequence[Layout]) -> None:
        aim = self._aim(is_scheduled=True)
        adopted = [Run(level, level.adopt(layout), self._room) for level in self._levels for layout in starts]

        def plant(level: Level, order: int) -> Run | None:
            if order and self._clock.is_out:
                return None
            price = aim.handover_ms / (1 if self._is_latency else len(self._room))
            draft = pipeline(
                level, depth_first_order(level, order), self._room, self._is_latency, price * (order % 2 == 0)
            )
            return Run(level, draft, self._room) if draft else None

        orders = max(1, min(_MOST_ORDERS, round(_ORDERS * self._stamina**2)))
        planted = [plant(level, order) for level in self._levels for order in range(orders)]
        self._seeds = _distinct([run.priced(aim) for run in planted if run])
        for run in self._seeds[:2]:
            self._offer(run, aim)
        self._seeds += adopted

    def _change_aim(self, is_scheduled: bool) -> Aim:
        """What was found so far joins the seeds, and all are priced anew."""
        aim = self._aim(is_scheduled)
        levels, best = self._levels_for(aim), self._ranking.best
        seeds = [run for run in self._seeds if run.level in levels] + self._elite
        seeds += [Run(level, level.adopt(best.layout), self._room) for level in levels if best]
        self._seeds, self._elite = _distinct([run.priced(aim) for run in seeds]), []
        return aim

    def _play(self, aim: Aim, progress: float) -> None:
        dice, best = self._dice, self._ranking.best
        # The more subgraphs a plan has, the less each change to it is worth.
        grain = self._pace.heat * min(1.0, 40 / len(best.layout)) if best else 1.0
        seeds = [dice.getrandbits(62) for _ in range(_RUNS_A_ROUND)]
        found = _distinct(list(self._threads.map(lambda seed: self._run(aim, progress, grain, seed), seeds)))
        if np.isfinite(self._room[:, MEMORY]).any():
            count = max(1, int(self._work * _RUNS_A_ROUND / _WORK_A_CHECKED_NODE / len(self._problem.nodes)))
            schedule = (0.003 * grain, 1e-4 * grain, self._work / 4, dice.getrandbits(62), self._clock)
            found = list(self._threads.map(lambda run: run.within_memory(self._ranking, aim, *schedule), found[:count]))
        self._elite = _distinct(self._elite + found)[:_ELITE]

    def _run(self, aim: Aim, progress: float, grain: float, seed: int) -> Run:
        dice, levels = random.Random(seed), self._levels_for(aim)
        aim = aim._replace(
            guidance=dice.choice((0.0, 0.02, 0.1)) if aim.is_latency else _between(dice, 2, 12),
            reordering=dice.choice((0.1, 0.4)),
            most_added_ms=dice.choice((0.07, 0.07, math.inf)) * aim.scale_ms if aim.is_latency else math.inf,
        )
        if not self._elite or dice.random() > 0.35 + 0.45 * progress:
            start, hot = self._afresh(aim, dice)
        else:
            start = self._elite[int(len(self._elite) * dice.random() ** (1 + 2 * progress))]
            hot = _between(dice, 5e-4, 0.02)
            if aim.is_latency and aim.is_scheduled and self._can_focus and dice.random() < _FOCUSED:
                detail = dice.choice(self._levels[:2])
                start = start.focused(self._ranking, aim, detail, dice.random(), round(_between(dice, 15, 80)))
                hot = _between(dice, 0.005, 0.06)
            elif start.level in levels:
                start = start.refined(levels[max(0, levels.index(start.level) - dice.choice((0, 1, 1, 9)))])
            elif len(levels[0].clusters) == len(self._problem.nodes):
                start = start.refined(levels[0])
        if dice.random() < 0.3:
            # Room that one placement's tensors took may be free in another, and cuts can free inputs and outputs.
            start = replace(start, room=self._room + np.array([0, dice.choice((0, self._lasting_bytes))]))
        cold, work = min(hot / 4, 3e-4), self._work * self._pace.work
        return start.annealed(aim, hot * grain, cold * grain, work, seed, self._clock)

    def _afresh(self, aim: Aim, dice: random.Random) -> tuple[Run, float]:
        """A seed and a temperature. Loads are best balanced from anywhere in large pieces, and schedules in detail."""
        if not aim.is_scheduled:
            return self._seeds[int(len(self._seeds) * dice.random() ** 1.5)], _between(dice, 0.008, 0.05)
        start, hot = self._seeds[int(len(self._seeds) * dice.random() ** 4)], _between(dice, 0.003, 0.02)
        levels = self._levels_for(aim)
        return start.refined(levels[0]) if start.level in levels and dice.random() < _REFINED else start, hot

    def _offer(self, run: Run, aim: Aim) -> None:
        for candidate in run.candidates(self._ranking, aim):
            self._ranking.keep(candidate)


def _between(dice: random.Random, least: float, most: float) -> float:
    return float(least * (most / least) ** dice.random())


def _distinct(runs: list[Run]) -> list[Run]:
    """Cheapest first. Of those that cost about the same, and so are likely the same, only the cheapest."""
    kept: list[Run] = []
    for run in sorted(runs, key=lambda each: each.cost):
        if not kept or run.cost > kept[-1].cost * (1 + 5e-5):
            kept.append(run)
    return kept
