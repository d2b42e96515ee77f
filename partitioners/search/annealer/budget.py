"""How much searching a problem gets, from its size and `--effort`."""

import math
from dataclasses import dataclass

import numpy as np

from partita.planning.objective import Objective
from partita.planning.problem import Problem

# The work of one run at effort 1, in the loop's units of about 10 ns, by the number of nodes. Between these points it
# is interpolated. Longer runs cool more slowly and end lower, but leave time for fewer starting points.
_NODES = (0, 170, 1000, 4000)
_WORK = (0, 2e6, 2e6, 8e6)
# The rounds over which fresh starts give way to the best results. More finds other basins, and polishes less.
_EXPLORING_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Budget:
    work: float
    """The work of a run from scratch. It also decides how fine a level a run can afford."""
    run_work: float
    """The work that each run gets."""
    round_factor: float
    """It multiplies the most rounds, and the stalled rounds that end the search."""
    exploring_rounds: float
    temperature_factor: float


def budget_of(problem: Problem) -> Budget:
    effort = problem.options["effort"]
    # Effort goes into both longer runs and more rounds. Hard problems need the long runs most.
    work = float(np.interp(len(problem.nodes), _NODES, _WORK)) * max(effort, math.sqrt(effort))
    if not problem.known_layouts:
        round_factor = math.sqrt(effort)
        return Budget(work, work, round_factor, _EXPLORING_ROUNDS * max(1.0, round_factor), temperature_factor=1.0)
    # The good layouts of similar problems need only polishing: fewer rounds of shorter, cooler runs.
    round_factor = math.sqrt(effort) * (0.35 if problem.objective is Objective.LATENCY else 0.6)
    exploring_rounds = _EXPLORING_ROUNDS * 0.34 * max(1.0, round_factor)
    return Budget(work, work * 0.4, round_factor, exploring_rounds, temperature_factor=0.6)
