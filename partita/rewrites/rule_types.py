"""What a rule gives, and what it raises."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from partita.modelgraph.graph import Tensor

Value: TypeAlias = Tensor | NDArray[Any] | float
"""An operand. An array becomes a weight; a number becomes one of the type of the node's first input."""


class NotCoveredError(Exception):
    """A rule leaves a node as it is. The message says why, as a clause."""
