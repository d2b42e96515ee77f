"""How a plan differs from an earlier one: in its sizes, and in the nodes that fall back, whatever their names."""

import difflib
from collections import Counter
from typing import NamedTuple

from partita.basics.errors import quoted
from partita.planning.plan import Plan, PlannedSubgraph

# Aligning two lists takes quadratic time at worst. Longer ones are only compared by counts of contexts, which finds the
# same number of new nodes but may blame the wrong ones among look-alikes.
_MAX_ALIGNED = 2000


class PlacedNode(NamedTuple):
    name: str
    op: str
    context: str
    """Hashes of what is before and after the node, joined by "-". If the plan has none, it is the operator."""


def added_fallback_nodes(old: Plan, new: Plan, factor: float) -> dict[str, str]:
    """The nodes to blame where an operator falls back over `factor` times as often in `new`, each with its operator.

    Only the counts decide whether the gate fails. Names may have changed, so the nodes to blame are found by aligning
    the two plans' fallback nodes by their contexts, as a diff aligns lines.
    """
    before, after = _fallback_nodes(old), _fallback_nodes(new)
    counts = Counter(node.op for node in before)
    blamed = {}
    for op, count in Counter(node.op for node in after).items():
        if count > counts[op] * factor:
            removed, added = _unmatched(
                [node for node in before if node.op == op], [node for node in after if node.op == op]
            )
            # A neighbour of an inserted node keeps the half of its context that faces away from it.
            halves = {half for node in removed for half in enumerate(node.context.split("-"))}
            added.sort(key=lambda node: len(halves.intersection(enumerate(node.context.split("-")))))
            blamed.update({node.name: op for node in added[: count - counts[op]]})
    return blamed


def placed_nodes(subgraph: PlannedSubgraph) -> list[PlacedNode]:
    """A subgraph's nodes, without the copies that compute its weights. Those only follow their readers."""
    copies = set(subgraph.weight_nodes)
    nodes = map(PlacedNode, subgraph.nodes, subgraph.ops, subgraph.contexts or subgraph.ops)
    return [node for node in nodes if node.name not in copies]


def other_sizes(old: Plan, new: Plan) -> list[str]:
    """A clause for each input that the plans were priced at different sizes of."""
    before, after = _input_sizes(old), _input_sizes(new)
    return [
        f"{quoted(name)} is {sizes} here and {before[name]} there"
        for name, sizes in after.items()
        if before.get(name, sizes) != sizes
    ]


def _input_sizes(plan: Plan) -> dict[str, list[int | None]]:
    assumed = plan.assumptions.dimensions
    return {
        tensor.name: [
            size if isinstance(size, int) else assumed.get(size or f"{tensor.name}[{axis}]")
            for axis, size in enumerate(tensor.shape)
        ]
        for tensor in plan.tensors
        if tensor.role == "input" and tensor.shape is not None
    }


def _fallback_nodes(plan: Plan) -> list[PlacedNode]:
    fallbacks = {instance.name for instance in plan.instances if instance.fallback}
    return [node for subgraph in plan.subgraphs if subgraph.device in fallbacks for node in placed_nodes(subgraph)]


def _unmatched(before: list[PlacedNode], after: list[PlacedNode]) -> tuple[list[PlacedNode], list[PlacedNode]]:
    """The nodes of each list that have no counterpart, by context and then by position, in the other."""
    # Drop the common start, and then, with the lists reversed, the common end.
    for _ in range(2):
        pairs = zip(before, after, strict=False)
        same = next(
            (at for at, (old, new) in enumerate(pairs) if old.context != new.context), min(len(before), len(after))
        )
        before, after = before[same:][::-1], after[same:][::-1]
    if max(len(before), len(after)) <= _MAX_ALIGNED:
        matcher = difflib.SequenceMatcher(None, [n.context for n in before], [n.context for n in after], autojunk=False)
        changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
        before = [node for _, first, last, _, _ in changes for node in before[first:last]]
        after = [node for _, _, _, first, last in changes for node in after[first:last]]
    # What is left may only have changed its place in the order.
    spare = Counter(node.context for node in before)
    added = []
    for node in after:
        if spare[node.context] > 0:
            spare[node.context] -= 1
        else:
            added.append(node)
    return [node for node in before if spare[node.context] > 0], added
