"""The strategy that runtimes use."""

from partita.planning.contract import ModelPartitioner
from partita.planning.placement import Placement
from partita.planning.problem import Problem


class GreedyFirstSupport(ModelPartitioner):
    """Gives each node to the first instance that supports it and has room."""

    name = "greedy-first-support"

    def place(self, problem: Problem) -> Placement:
        first = (problem.instances[allowed[0]].name for allowed in problem.allowed)
        return Placement({node.name: instance for node, instance in zip(problem.nodes, first, strict=True)})
