"""What a plan's instances hold for a request of any size, counted as the planner counts it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from partita.bundles.opened_plan import OpenedPlan
from partita.execution.limits.tensor_sizes import TensorSizes
from partita.planning.plan import PlannedInstance
from partita.planning.simulation.memory import Slots, plan_memory


class Need(NamedTuple):
    instance: PlannedInstance
    peak_bytes: int
    """With one request in flight."""
    resting_bytes: int
    """What each further request in flight adds."""


class MemoryNeed:
    """In each slot of an instance, the live bytes are a weighted sum of a few sizes, such as batch * length.

    The weights are found once, in O(tensors + slots x sizes). A request then costs a small matrix times a vector.
    """

    def __init__(self, opened: OpenedPlan, labels: Iterable[str]) -> None:
        """`labels` name the numbers that `at` is given."""
        plan, problem = opened.plan, opened.problem
        sizes = TensorSizes(problem.graph, labels)
        self._table, one = sizes.table, sizes.table.product(())
        self.reads_values = sizes.reads_values
        factors: dict[int, list[tuple[int, int]]] = defaultdict(list, {one: []})
        for tensor, name in enumerate(problem.topology.tensor_names):
            factor, size = sizes.bytes[name]
            # In bits, since an element may be less than a byte.
            factors[size].append((tensor, round(8 * factor)))
        slots = Slots(problem, opened.layout, opened.timing)
        computed = slots.live_bytes(())
        slots.add_computed_weights(computed)
        live = [slots.live_bytes(own) for own in factors.values()]
        self._sizes = list(factors)
        planned = plan_memory(problem, opened.layout, opened.timing, plan.in_flight).tensor_bytes
        self._limited = []
        for at, instance in enumerate(plan.instances):
            if instance.max_memory_bytes is not None and instance.subgraphs:
                rows = np.array([own[at] for own in live], float).T / 8
                rows[:, 0] += computed[at]
                # The rest of the plan's peak is weights, with those of the other variants.
                weights = instance.peak_bytes - planned[at]
                self._limited.append((instance, weights, np.unique(rows, axis=0), rows[slots.rests[at]]))

    def at(self, dimensions: Sequence[int]) -> Iterator[Need]:
        """The need of each instance that has a limit, for these values of the open dimensions."""
        values = self._table.at(dimensions)
        sizes = np.array([max(0, values[each]) for each in self._sizes], float)
        for instance, weights, rows, resting_rows in self._limited:
            yield Need(instance, weights + int((rows @ sizes).max()), int((resting_rows @ sizes).max()))
