"""What a strategy is."""

from abc import ABC, abstractmethod
from typing import ClassVar

from partita.planning.placement import Placement
from partita.planning.problem import Problem


class ModelPartitioner(ABC):
    """A strategy. It only places nodes: the framework checks, wires, prices and writes.

    Its options are its constructor's keyword arguments, each with a default.
    The same problem must always get the same placement, since plans are cached by their inputs.
    """

    name: ClassVar[str]
    moves_state = False
    """Whether it is also asked for plans in which state passes through the host, of which the fastest is taken."""

    @abstractmethod
    def place(self, problem: Problem) -> Placement:
        """Choose an instance for each of `problem.nodes`."""
