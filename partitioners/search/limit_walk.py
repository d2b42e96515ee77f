"""The last resort under tight limits: simulated annealing on whole layouts, judged by the exact checks.

The compiled annealer only estimates live tensors, so it can pass over the few layouts that fit. This walk misjudges
none, but takes O(N + E) of Python a step.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from partita.partitioners.search.ranking import Ranking, ScoredLayout
from partita.planning.clock import Clock
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.problem import Problem

_WORK = 3e5
"""Steps times nodes, at the default effort. More finds a plan under tighter limits, and delays the error otherwise."""
_STEPS_A_COOLING = 60
"""The steps of one cooling, for each node. Slower coolings find more, but leave time for fewer restarts."""
_HOT, _COLD = 0.05, 0.003
"""The first and last temperature. A step that breaks one more limit is common at the first, and rare at the last."""
_BROKEN = 0.02
"""The energy of any broken limit, on top of the share by which it is broken."""


class _NodeOrder(NamedTuple):
    """A layout as one order of the nodes. A subgraph ends where the instance changes, or before one of `cuts`."""

    order: list[int]
    where: list[int]
    cuts: frozenset[int]

    def layout(self) -> Layout:
        subgraphs: list[tuple[int, list[int]]] = []
        for node in self.order:
            if not subgraphs or node in self.cuts or subgraphs[-1][0] != self.where[node]:
                subgraphs.append((self.where[node], []))
            subgraphs[-1][1].append(node)
        return [Subgraph(*each) for each in subgraphs]


def walk_into_limits(ranking: Ranking, start: Layout, effort: float, clock: Clock) -> None:
    """Cool again and again, until one cooling has found a valid layout. The rest of that one makes it faster."""
    problem, rng = ranking.problem, random.Random(0)
    units = {node: unit for unit in problem.units for node in unit}
    current = _NodeOrder([node for _, nodes in start for node in nodes], assignment_of(start), frozenset())
    steps = round(_WORK * effort / len(current.order))
    cooling, energy = min(steps, _STEPS_A_COOLING * len(current.order)), math.inf
    for step in range(steps):
        if clock.is_out or (ranking.best and step % cooling == 0):
            return
        changed = _changed(problem, current, units, rng)
        if changed == current:
            continue
        candidate = ranking.offer(changed.layout())
        temperature = _HOT * (_COLD / _HOT) ** (step % cooling / cooling)
        if (new := _energy(ranking, candidate)) <= energy + temperature * rng.expovariate(1):
            current, energy = changed, new


def _energy(ranking: Ranking, candidate: ScoredLayout) -> float:
    best = ranking.best
    energy = math.log(candidate.score / best.score) if best else 0.0
    # Once a valid layout is known, straying from the limits costs five times as much.
    for violation in candidate.broken:
        limit = getattr(ranking.problem.instances[violation.instance].device, violation.limit, None) or 1
        energy += (_BROKEN + violation.excess / (violation.excess + limit)) * (5 if best else 1)
    return energy


def _changed(problem: Problem, current: _NodeOrder, units: dict[int, Sequence[int]], rng: random.Random) -> _NodeOrder:
    """A random neighbour: a cut made or removed, a node run at another time, or some nodes sent elsewhere."""
    order, where, kind = current.order.copy(), current.where.copy(), rng.random()
    position = rng.randrange(len(order))
    node = order[position]
    # Of 100 steps, 15 change a cut, 20 only reorder, 20 reorder and send, 25 send one node and 20 send several.
    if kind < 0.15:
        return current._replace(cuts=current.cuts ^ {node})
    if kind < 0.55:
        order.remove(node)
        first = max([order.index(each) + 1 for each in problem.topology.predecessors[node]], default=0)
        last = min(map(order.index, problem.topology.successors[node]), default=len(order))
        order.insert(position := rng.randint(first, last), node)
    if kind > 0.35:
        target = rng.choice(problem.allowed[node])
        length = 1 if kind < 0.8 else round(len(order) ** rng.random() ** 2) + 1
        for other in order[position : position + length]:
            for member in units[other] if target in problem.allowed[other] else ():
                where[member] = target
    return _NodeOrder(order, where, current.cuts)
