"""Finds the tensors whose measured range means more, or less, than another's. Each walk is linear in the edges."""

from collections.abc import Mapping

from partita.modelgraph.graph import Graph, Node
from partita.rewrites.rescaling.homogeneity import OPAQUE, Homogeneity
from partita.rewrites.rescaling.ranges import LARGEST, LOW_PEAK, Range


def divisors(graph: Graph, homogeneities: Mapping[str, Homogeneity]) -> set[str]:
    """The tensors that something is divided by, or by whose roots."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if homogeneities[node.name] is OPAQUE or node.op not in ("Div", "Pow", "Reciprocal", "Sqrt"):
            continue
        is_inverse = node.op == "Div" or homogeneities[node.name].of_result(0).a < 0
        if (is_inverse or node.outputs[0] in found) and (operand := node.operands[node.op == "Div"]):
            found.add(operand.name)
    return found


def variances(graph: Graph, homogeneities: Mapping[str, Homogeneity], divided_by: set[str]) -> set[str]:
    """The squares and sums of squares that lead to one of the tensors in `divided_by`, as those of a norm do."""
    squares: set[str] = set()
    for node in graph.nodes:
        own = homogeneities[node.name]
        if _is_square(node, own) or (_is_linear(node, own) and not squares.isdisjoint(node.inputs)):
            squares.update(node.outputs)
    found = squares & divided_by
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs) and _is_linear(node, homogeneities[node.name]):
            found |= squares.intersection(node.inputs)
    return found


def _is_square(node: Node, own: Homogeneity) -> bool:
    if node.op == "Mul":
        return node.operands[0] == node.operands[-1]
    return own.of_result(0).a == 2 * own.of_input(0).a != 0


def _is_linear(node: Node, own: Homogeneity) -> bool:
    return own.is_transparent or node.op == "ReduceSum" or (node.op in ("Div", "Mul") and bool(node.weights))


def unavoidable_peaks(
    graph: Graph, homogeneities: Mapping[str, Homogeneity], ranges: Mapping[str, Range]
) -> dict[str, float]:
    """By tensor: a high peak that it would be useless to lower.

    One kind comes from a huge constant, as in a mask, and the small values beside it are the ones that matter. The
    other goes on to an output, or to a node that needs true values, and would overflow there anyway.
    """
    high = {name: seen.largest for name, seen in ranges.items() if seen.largest > LOW_PEAK}
    peaks = {name: high[name] for node in graph.nodes for name in node.weights if high.get(name, 0) > LARGEST}
    for node in graph.nodes:
        if not peaks.keys().isdisjoint((*node.inputs, *node.weights)):
            peaks |= {name: high[name] for name in node.outputs if name in high}
    peaks |= {name: high[name] for name in graph.outputs if name in high}
    for node in reversed(graph.nodes):
        is_opaque = homogeneities[node.name] is OPAQUE
        passed_on = max((peaks.get(name, 0) for name in node.outputs), default=0)
        for name in filter(high.__contains__, node.inputs) if is_opaque or passed_on else ():
            peaks[name] = max(peaks.get(name, 0), high[name] if is_opaque else min(high[name], passed_on))
    return peaks
