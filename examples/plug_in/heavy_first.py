"""An example strategy: partita partition MODEL --devices FILE --partitioner heavy_first.py:HeavyFirst --out DIR"""

from partita import ModelPartitioner, Placement, Problem


class HeavyFirst(ModelPartitioner):
    """Offloads the nodes with the most FLOPs, as many of them as make the plan fastest."""

    name = "heavy-first"

    def __init__(self, steps: int = 8) -> None:
        self._steps = max(1, steps)

    def place(self, problem: Problem) -> Placement:
        heaviest_first = sorted(problem.nodes, key=lambda node: -node.flops)

        def offloading(step: int) -> Placement:
            count = len(heaviest_first) * step // self._steps
            # Candidates are in priority order: an accelerator first, the fallback last.
            return Placement(
                {
                    node.name: problem.candidates(node)[0 if rank < count else -1]
                    for rank, node in enumerate(heaviest_first)
                }
            )

        def time(placement: Placement) -> float:
            price = problem.price(placement)
            return price.latency_ms if problem.objective == "latency" else price.period_ms

        return min(map(offloading, range(self._steps + 1)), key=time)
