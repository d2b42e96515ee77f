"""The strategy that searches for the best plan under the cost model.

It starts from the other strategies' plans, and stops at once if one of them meets the lower bound. A small graph then
gets an exact search. Any other, or one whose exact search ran out of steps, gets simulated annealing, while a better
lower bound is proved beside it. All plans that turn up go to one `Ranking`, which picks the result.
"""

from concurrent.futures import ThreadPoolExecutor

from partita.basics.errors import NoPlanError
from partita.partitioners.branch_parallel import rank_branches
from partita.partitioners.search.exact import MOST_NODES, solve_exactly
from partita.partitioners.search.limit_walk import walk_into_limits
from partita.partitioners.search.ranking import Ranking
from partita.planning.bounds.search_bounds import first_bound, proved_bound
from partita.planning.clock import Clock
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import Layout
from partita.planning.limits.violations import is_supported
from partita.planning.placement import BoundedPlacement, Placement
from partita.planning.problem import Problem
from partita.planning.subgraph_groups import group

# For annealing runs and the proof of the bound. More would speed a lone search, and take cores from a server's others.
_THREADS = 2
# The round at which the proof starts, and that at which the search waits for it. A later start gives the proof a better
# plan to aim at. An earlier wait can end the search sooner, but may leave a thread idle.
_PROOF_STARTS, _PROOF_DUE = 1, 3
# The exact search's steps at effort 1. More proves more small plans optimal, and delays the annealer where it fails.
_EXACT_STEPS = 200_000
# Up to this many nodes the exact search nearly always ends, so it gets all those steps. Above, it gets a fifth.
_SMALL_GRAPH = 8
# On up to this many instances a step is cheap, so a small graph gets five times as many, as tight memory limits need.
_FEW_INSTANCES = 4
# The most devices that get a baseline in which they run all that they may. Each costs a grouping and a simulation.
_MOST_DEVICES_ALONE = 8


class CostBased(ModelPartitioner):
    """Searches over support, speed, memory, launches and transfers for the least latency or period."""

    name = "cost-based"
    moves_state = True

    def place(self, problem: Problem) -> Placement:
        if not problem.nodes:
            return Placement({})
        ranking, clock = Ranking(problem), Clock(problem.options["deadline_s"])
        baselines = _baselines(ranking)
        starts = _known_layouts(ranking) or baselines
        bound = first_bound(problem)
        proved = solve_exactly(ranking, _exact_steps(problem), clock) if len(problem.nodes) <= MOST_NODES else None
        if proved is not None:
            if not ranking.fastest:
                raise NoPlanError("no-plan-exists", "Each way to place and group the nodes breaks a limit.", "devices")
            bound = max(bound, proved)
        elif not (ranking.is_settled(bound) or (clock.is_out and ranking.best)):
            bound = _search(ranking, starts, bound, clock)
        if not ranking.best:
            raise NoPlanError("no-plan-found", "Each placement that it tried breaks a limit.", "devices")
        placement = problem.placement_of(ranking.best.layout)
        return BoundedPlacement(placement.instances, placement.subgraphs, bound)


def _exact_steps(problem: Problem) -> float:
    effort = problem.options["effort"]
    if len(problem.nodes) > _SMALL_GRAPH:
        return _EXACT_STEPS * effort / 5
    return _EXACT_STEPS * max(1.0, effort) * (5 if len(problem.instances) <= _FEW_INSTANCES else 1)


def _baselines(ranking: Ranking) -> list[Layout]:
    """The other strategies' layouts, and each device doing all that it may. The result is no slower than these."""
    problem = ranking.problem
    greedy = rank_branches(ranking)
    layouts = [greedy] if greedy else []
    if ranking.best:
        ranking.keep(ranking.best, is_baseline=True)
        layouts.append(ranking.best.layout)
    firsts = {each.device_index: index for index, each in reversed(list(enumerate(problem.instances)))}
    for instance in list(firsts.values())[:_MOST_DEVICES_ALONE]:
        assignment = [instance if instance in allowed else allowed[0] for allowed in problem.allowed]
        layouts.append(ranking.offer(group(problem, assignment), is_baseline=True).layout)
    return layouts


def _known_layouts(ranking: Ranking) -> list[Layout]:
    """The layouts that the problem came with. The result is no slower than those of them that are valid here."""
    problem = ranking.problem
    for layout in problem.known_layouts:
        if is_supported(problem, layout):
            ranking.offer(layout, is_baseline=True)
    return list(problem.known_layouts)


def _search(ranking: Ranking, starts: list[Layout], bound: float, clock: Clock) -> float:
    """Anneal from `starts`, and offer the ranking what is found. Gives a lower bound that is at least `bound`."""
    # Easy problems are spared the import of NumPy.
    from partita.partitioners.search.annealer.budget import budget_of
    from partita.partitioners.search.annealer.population import Population
    from partita.partitioners.search.annealer.rounds import Rounds

    problem = ranking.problem
    threads = ThreadPoolExecutor(_THREADS, "search")
    try:
        if not ranking.best:
            # No baseline fits, so a solver packs the weights. On a thread, it leaves this one free for Ctrl-C.
            from partita.partitioners.search.weight_packer import packed

            if assignment := threads.submit(packed, problem, clock).result():
                starts = [*starts, ranking.offer(group(problem, assignment)).layout]
        budget, proof = budget_of(problem), None
        population, rounds = Population(ranking, budget, starts, threads, clock), Rounds(ranking, budget)
        # Sweeps and other loops over similar problems want times, and not bounds.
        prove = (lambda *_: bound) if problem.known_layouts else proved_bound
        for number, done in enumerate(rounds.run(population)):
            problem.progress("searching", done)
            # The bound is taken up at a fixed round, so that the plan doesn't depend on how fast the proof is.
            if proof and number >= _PROOF_DUE:
                bound = proof.result()
            rounds.bound_ms = bound
            if (done and ranking.is_settled(bound)) or clock.is_out:
                break
            if not proof and number >= _PROOF_STARTS and ranking.fastest:
                proof = threads.submit(prove, problem, bound, ranking.fastest.ms, clock)
        if not ranking.best:
            walk_into_limits(ranking, population.best_layout, problem.options["effort"], clock)
        if not proof and ranking.fastest and not (ranking.is_settled(bound) or clock.is_out):
            return prove(problem, bound, ranking.fastest.ms, clock)
        return proof.result() if proof else bound
    finally:
        clock.stop()
        threads.shutdown(cancel_futures=True)
