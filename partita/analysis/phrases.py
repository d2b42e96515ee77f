"""Words that the reasons, the advice and the report share."""

from collections.abc import Mapping, Sequence

from partita.analysis.results import Cause
from partita.basics.quantities import duration
from partita.modelgraph.graph import Node

ONE_VARIANT = (
    "The variants share one placement, chosen for their sum. Costs and advice here are for this variant alone."
)
ASSUMED_TIMES = "These times rest on assumed speeds. They rank the alternatives, and say nothing of a real device."
UNCHECKED = "Its plan was not checked for accuracy, so it may gain less."
CAUSE_LABELS: Mapping[Cause, str] = {
    "unsupported": "unsupported",
    "accuracy": "for accuracy",
    "rule": "partition config",
    "pinned": "pinned",
    "group": "grouped",
    "state": "kept with its state",
    "last-resort": "last resort",
    "shape-arithmetic": "shape arithmetic",
    "out-of-memory": "out of memory",
    "below-minimum-size": "below the minimum size",
    "too-many-subgraphs": "too many subgraphs",
    "cost": "lost on cost",
    "priority": "later in priority",
    "choice": "partitioner's choice",
}


def user_name(node: Node) -> str:
    """The name in the user's model of a planning node. If the node stands for several, it is the first of them."""
    return node.name if node.name in node.user_names else node.user_names[0]


def some(items: Sequence[str], most: int = 6) -> str:
    """Joins items as in "A, B and C", or "A, B and 5 more"."""
    shown = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else list(items)
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"


def op_counts(ops: Mapping[str, int], most: int = 4) -> str:
    return some([f"{count:,} {op}" if len(ops) > 1 else op for op, count in ops.items()], most)


def signed(milliseconds: float) -> str:
    return f"{'+' if milliseconds > 0 else ''}{duration(milliseconds)}"
