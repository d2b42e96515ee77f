"""What a plan becomes on a changed problem: by its own strategy, or by *screening*, which only moves nodes."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from partita.analysis.relocation import Relocator, connected_runs, on_devices
from partita.basics.errors import PartitaError
from partita.bundles.opened_plan import OpenedPlan
from partita.devices.number_types import narrowed_types
from partita.partitioners.registry import find_strategy
from partita.partitioners.search.ranking import Ranking
from partita.partitioners.search.timetable import joined
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import Layout, Subgraph
from partita.planning.limits.repair import fit
from partita.planning.limits.violations import is_supported
from partita.planning.planner import solve
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import completed

GREEDY, BRANCH_PARALLEL, COST_BASED = "greedy-first-support", "branch-parallel", "cost-based"

# Work is counted in nodes that greedy-first-support plans, so that advice is the same on any machine.
_WORK_A_NODE = {GREEDY: 1, BRANCH_PARALLEL: 12}
_PLUG_IN_WORK_A_NODE = 12
_DEVICES_A_UNIT_OF_WORK = 3
_SCREEN_WORK_A_NODE = 4
# On up to this many nodes, cost-based needs only its exact search, and so is spared the annealer's fixed work.
_SOLVED_WITHOUT_SEARCH = 8
_SEARCH_WORK_A_NODE = 600
_LEAST_SEARCH_WORK = 100_000
# A short search's share of the work of a full one. More finds gains that screening misses, for fewer suggestions.
_SHORT_SEARCH = 0.1
# The screen makes the moves that save this share of what the best one does. Each share costs two simulations.
_SHARES = (0.3, 0.0)


class Outcome(NamedTuple):
    ms: float
    layout: Layout
    basis: Literal["replanned", "screened"]
    fallback_nodes: int
    narrowed: frozenset[tuple[str, ...]]


def fallback_nodes(problem: Problem, layout: Layout) -> int:
    return sum(len(nodes) for instance, nodes in layout if problem.instances[instance].is_fallback)


def narrowed_nodes(problem: Problem, layout: Layout) -> frozenset[tuple[str, ...]]:
    """Each node on a device that narrows, as its name and then the types."""
    return frozenset(
        (problem.nodes[node].name, *types)
        for instance, nodes in layout
        if (types := narrowed_types(problem.instances[instance].device.computes_in or ()))
        for node in nodes
    )


def _outcome(problem: Problem, ms: float, layout: Layout, basis: Literal["replanned", "screened"]) -> Outcome:
    return Outcome(ms, layout, basis, fallback_nodes(problem, layout), narrowed_nodes(problem, layout))


class _Move(NamedTuple):
    change_ms: float
    nodes: list[int]
    target: int


def work_to_plan(problem: Problem, strategy: str) -> float:
    """About how long the strategy takes, in nodes that greedy-first-support could plan in that time."""
    count = max(1, len(problem.nodes))
    if strategy == BRANCH_PARALLEL:
        # It prices each branch on every device.
        return count * (_WORK_A_NODE[strategy] + len(problem.devices.devices) // _DEVICES_A_UNIT_OF_WORK)
    if strategy != COST_BASED:
        return count * _WORK_A_NODE.get(strategy, _PLUG_IN_WORK_A_NODE)
    if count <= _SOLVED_WITHOUT_SEARCH:
        return count * _SEARCH_WORK_A_NODE
    return _LEAST_SEARCH_WORK + count * (
        _SEARCH_WORK_A_NODE * problem.options["effort"] + _WORK_A_NODE[BRANCH_PARALLEL]
    )


def replanned(problem: Problem, partitioner: ModelPartitioner) -> Outcome | None:
    """What the partitioner makes of `problem`, or None if it finds no plan."""
    try:
        solution = solve(problem, partitioner, with_remedies=False)
    except PartitaError:
        return None
    # A search against the clock may end elsewhere next time.
    is_timed = problem.options["deadline_s"] is not None and partitioner.name == COST_BASED
    return _outcome(
        problem,
        solution.timing.of(problem.objective),
        solution.layout,
        "screened" if is_timed or problem.known_layouts else "replanned",
    )


def best_of(problem: Problem, layouts: Sequence[Layout], baselines: Sequence[Layout]) -> Outcome | None:
    """The valid layout that a search would pick: it weighs handovers, but is never slower than a baseline."""
    ranking = Ranking(problem)
    for position, layout in enumerate([*baselines, *layouts]):
        if is_supported(problem, layout):
            ranking.offer(layout, is_baseline=position < len(baselines))
    best = ranking.best
    return _outcome(problem, best.ms, completed(problem, best.layout), "screened") if best else None


class Replanner:
    """Prices changed problems at three levels of effort: a screen, a short search, and in full."""

    def __init__(self, opened: OpenedPlan) -> None:
        self._opened = opened
        options = opened.problem.options
        self.partitioner: ModelPartitioner | None
        try:
            # Never from a file: a bundle may come from anyone.
            self.partitioner = find_strategy(options["partitioner"]).create(options["partitioner_option"])
        except PartitaError:
            self.partitioner = None
        self.full_work = work_to_plan(opened.problem, options["partitioner"])
        self.is_search = bool(self.partitioner) and options["partitioner"] == COST_BASED
        self.short_search_work = self.full_work * (_SHORT_SEARCH if self.is_search else 1)
        self.screen_work: float = _SCREEN_WORK_A_NODE * max(1, len(opened.problem.nodes))
        self._is_cheap = False

    def choose_screen(self, trials: int, budget: float) -> None:
        """Let the strategy itself do the screening, if it can do `trials` within `budget` or is no slower."""
        if self.partitioner and (self.full_work <= self.screen_work or trials * self.full_work <= budget):
            self._is_cheap, self.screen_work = True, self.full_work

    def in_full(self, problem: Problem) -> Outcome | None:
        return replanned(problem, self.partitioner) if self.partitioner else None

    def short_search(self, problem: Problem, screened: Layout) -> Outcome | None:
        """Plan with the strategy itself. A search is cut short, by starting from the screen's layout."""
        return self.in_full(problem.starting_from([screened]) if self.is_search else problem)

    def screened(self, problem: Problem) -> Outcome | None:
        """A cheap estimate, which moves the nodes that gain from the change and leaves the rest where they are.

        `problem` has the plan's instances or more, and its nodes or some of them.
        """
        if self._is_cheap:
            return self.in_full(problem)
        old = self._opened.problem
        index = [problem.node_index.get(node.name) for node in old.nodes]
        kept = [
            Subgraph(instance, [position for node in nodes if (position := index[node]) is not None])
            for instance, nodes in on_devices(self._opened.layout, old.devices, problem.devices)
        ]
        relocator = Relocator(problem, kept)
        before = [allowed for allowed, position in zip(old.allowed, index, strict=True) if position is not None]
        layouts: list[Layout] = [relocator.layout]
        moves = sorted(self._moves(relocator, before)) if len(problem.instances) == len(old.instances) else []
        # Each cut has a price of its own, so the runs that save the most are also tried without the rest.
        for count in sorted({sum(move.change_ms <= share * moves[0].change_ms for move in moves) for share in _SHARES}):
            if count:
                cut, regrouped = relocator.layouts({node: move.target for move in moves[:count] for node in move.nodes})
                layouts += [joined(problem, cut), regrouped]
        return best_of(problem, layouts, self._greedy(problem))

    def _greedy(self, problem: Problem) -> list[Layout]:
        """Greedy's layout, as a baseline for the built-in searches, which are never slower. A plug-in may be."""
        if problem.options["partitioner"] not in (BRANCH_PARALLEL, COST_BASED):
            return []
        try:
            return [fit(problem, [allowed[0] for allowed in problem.allowed]).layout]
        except PartitaError:
            return []

    def _moves(self, relocator: Relocator, before: list[tuple[int, ...]]) -> Iterator[_Move]:
        """A move for each connected run of nodes that a device may take more of after the change, if it saves time."""
        problem = relocator.problem
        gained: dict[int, set[int]] = {}
        for node, (was, now) in enumerate(zip(before, problem.allowed, strict=True)):
            for instance in set(now).difference(was) if was != now else ():
                gained.setdefault(problem.instances[instance].device_index, set()).add(node)
        for device, new in gained.items():
            own = {index for index, each in enumerate(problem.instances) if each.device_index == device}
            outside = [
                node
                for node, at in enumerate(relocator.assignment)
                if at not in own and not own.isdisjoint(problem.allowed[node])
            ]
            for run in connected_runs(problem.topology, outside):
                instances = sorted(own.intersection(*{problem.allowed[node] for node in run}))
                if instances and (core := sorted(new.intersection(run))):
                    target = relocator.nearest(run, instances)
                    options = [
                        _Move(sum(relocator.time_changes(each, target).values()), each, target) for each in (run, core)
                    ]
                    if min(options).change_ms <= 0:
                        yield min(options)
