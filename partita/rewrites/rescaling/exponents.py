"""Chooses every tensor's exponent, the same in all variants.

Each node has two integer variables, of which its `Homogeneity` makes the exponents of its inputs and results. Nodes
that only pass values on to each other, as those of a residual stream do, share one. The program pays for each bit by
which a tensor misses its bounds, and a little for each bit by which a weight or a Mul has to scale something. Its size
is linear in the edges.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from networkx.utils import UnionFind

from partita.modelgraph.graph import Graph, Node, Tensor
from partita.rewrites.rescaling.homogeneity import OPAQUE, Degree, Homogeneity, homogeneity_of, is_float
from partita.rewrites.rescaling.program import ExponentProgram, Sum, difference, summed, value_of
from partita.rewrites.rescaling.ranges import (
    FACTOR_BOUNDS,
    SAFE_PEAK,
    Range,
    activation_bounds,
    square_headroom,
    weight_bounds,
)
from partita.rewrites.rescaling.roles import divisors, unavoidable_peaks, variances

# What a bit of scale costs. A weight is scaled once. A Mul runs with the model, and costs up to half more by its size.
_MUL, _LARGE_WEIGHT, _SMALL_WEIGHT = 1, 0.04, 0.01
_LARGE_BYTES = 1 << 16
"""A weight of this size is never copied for one of its readers, and is read only if something needs rescaling."""
# In a narrower type, scaling would itself overflow or lose digits, on the CPU too.
_SCALABLE = ("float32", "float64")


@dataclass(frozen=True, slots=True)
class NodeExponents:
    """The exponents at which a node reads its inputs and writes its results, by position."""

    inputs: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Freedom:
    """What the device and the user allow."""

    fixed_nodes: Collection[str]
    """The nodes that must see true values."""
    can_multiply: Callable[[Tensor], bool]
    decomposed_nodes: Collection[str]
    """The nodes that may yet be rewritten, so that what they compute inside becomes tensors."""


def choose_exponents(
    graphs: Sequence[Graph], ranges: Mapping[str, Range], measure: Callable[[str], Range], freedom: Freedom
) -> dict[str, NodeExponents]:
    """The exponents of each node that has one other than 0. `measure` gives a weight's range."""
    weights = {name: graph.tensors[name] for graph in graphs for node in graph.nodes for name in node.weights}
    small = (name for name, tensor in weights.items() if is_float(tensor) and tensor.bytes < _LARGE_BYTES)
    ranges = {**ranges, **{name: measure(name) for name in small}}
    variables, program = _Variables(graphs, ranges, freedom.fixed_nodes), ExponentProgram()
    parts = [_Constraints(graph, variables, ranges, freedom, program) for graph in graphs]
    for part in parts:
        part.add_activations()
    if not program.is_needed:
        return {}
    for part in parts:
        part.add_weights(measure)
    values, chosen = program.solve(), {}
    for node in (node for graph in graphs for node in graph.nodes) if values else ():
        inputs, results = (tuple(value_of(each, values) for each in side) for side in variables.exponents(node))
        if any((*inputs, *results)):
            chosen[node.name] = NodeExponents(inputs, results)
    return chosen


class _Variables:
    """The program's variables, which nodes of one name share among the variants."""

    def __init__(self, graphs: Sequence[Graph], ranges: Mapping[str, Range], fixed: Collection[str]) -> None:
        self.homogeneities: dict[str, Homogeneity] = {}
        for node in (node for graph in graphs for node in graph.nodes):
            own = homogeneity_of(node)
            is_free = node.name not in fixed and _is_scalable(node, own, ranges)
            self.homogeneities[node.name] = own if is_free and self.homogeneities.get(node.name, own) == own else OPAQUE
        numbers = {name: 2 * position for position, name in enumerate(self.homogeneities)}
        shared: UnionFind[int] = UnionFind()
        for graph in graphs:
            nodes = [node for node in graph.nodes if self.homogeneities[node.name].is_transparent]
            writers = {tensor.name: node for node in nodes for tensor in node.results if tensor and is_float(tensor)}
            for node in nodes:
                shared.union(numbers[node.name], *(numbers[writers[t].name] for t in node.inputs if t in writers))
        firsts: dict[int, int] = {}
        for group in shared.to_sets():
            firsts |= dict.fromkeys(group, min(group))
        self._numbers = {name: firsts.get(number, number) for name, number in numbers.items()}

    def exponents(self, node: Node) -> tuple[list[Sum], list[Sum]]:
        """The exponents of the node's inputs, and those of its results."""
        own, first = self.homogeneities[node.name], self._numbers[node.name]

        def exponent(tensor: Tensor | None, degree: Degree) -> Sum:
            return summed(((first, degree.a), (first + 1, degree.b))) if tensor else ()

        return (
            [exponent(tensor, own.of_input(position)) for position, tensor in enumerate(node.operands)],
            [exponent(tensor, own.of_result(position)) for position, tensor in enumerate(node.results)],
        )


def _is_scalable(node: Node, own: Homogeneity, ranges: Mapping[str, Range]) -> bool:
    """Whether each tensor that would be scaled has a wide type, and values that are known to have room."""
    has_run = any(name in ranges for name in node.outputs)
    pairs = (*zip(node.operands, own.inputs, strict=False), *zip(node.results, own.results, strict=False))
    for tensor, degree in pairs:
        if tensor is None or not any(degree):
            continue
        if tensor.dtype not in _SCALABLE or tensor.kind != "tensor":
            return False
        is_measured = tensor.name in ranges and ranges[tensor.name].largest > 0
        # A result that was left out of the measurements, beside one that wasn't, has no reader.
        is_unread = tensor.name in node.outputs and tensor.name not in ranges and has_run
        if not (tensor.constant or is_measured or is_unread):
            return False
    return True


class _Constraints:
    """Adds one variant's bounds and costs to the program."""

    def __init__(
        self,
        graph: Graph,
        variables: _Variables,
        ranges: Mapping[str, Range],
        freedom: Freedom,
        program: ExponentProgram,
    ) -> None:
        self._graph, self._variables, self._ranges = graph, variables, ranges
        self._freedom, self._program = freedom, program
        self._unavoidable = unavoidable_peaks(graph, variables.homogeneities, ranges)
        self._divisors = divisors(graph, variables.homogeneities)
        self._variances = variances(graph, variables.homogeneities, self._divisors)
        self._most_bytes = max([1, *(tensor.bytes for tensor in graph.tensors.values() if not tensor.constant)])
        self._written: dict[str, Sum] = {}

    def add_activations(self) -> None:
        squares: list[tuple[Sum, Range]] = []
        for node in self._graph.nodes:
            own = self._variables.homogeneities[node.name]
            inputs, results = self._variables.exponents(node)
            for tensor, exponent in zip(node.operands, inputs, strict=True):
                if tensor and not tensor.constant:
                    self._read(tensor, exponent)
            for name in node.inputs if own is OPAQUE else ():
                self._read(self._graph.tensors[name], ())
            for tensor, exponent in zip(node.results, results, strict=True):
                if tensor:
                    self._written[tensor.name] = exponent
                    self._bound(tensor.name, exponent)
            for exponent, seen in self._squared_inside(node, own, inputs, results):
                self._program.bound(exponent, activation_bounds(seen))
                squares.append((exponent, seen))
        for name in self._graph.outputs:
            self._read(self._graph.tensors[name], ())
        squares += ((self._written[name], self._ranges[name]) for name in sorted(self._variances & self._ranges.keys()))
        self._bound_squares([(exponent, seen) for exponent, seen in squares if exponent])

    def add_weights(self, measure: Callable[[str], Range]) -> None:
        private = _private_weights(self._graph)
        for node in self._graph.nodes:
            is_added = self._variables.homogeneities[node.name].is_transparent
            for weight, exponent in zip(node.operands, self._variables.exponents(node)[0], strict=True):
                if not (weight and weight.constant and exponent):
                    continue
                is_large = weight.bytes >= _LARGE_BYTES
                if is_large and weight.name not in private:
                    self._program.require_zero(exponent)
                else:
                    self._program.charge(exponent, _LARGE_WEIGHT if is_large else _SMALL_WEIGHT, weight.name)
                    self._program.bound(exponent, weight_bounds(measure(weight.name), is_added))

    def _read(self, tensor: Tensor, exponent: Sum) -> None:
        if not (step := difference(exponent, self._written.get(tensor.name, ()))):
            return
        # A Mul on the way from the squares to their root would seem to mend an underflow whose digits are lost already.
        if self._freedom.can_multiply(tensor) and not (exponent and tensor.name in self._variances):
            self._program.charge(step, _MUL * (1 + tensor.bytes / self._most_bytes / 2), tensor.name)
            self._program.bound(step, FACTOR_BOUNDS)
            self._bound(tensor.name, exponent)
        else:
            self._program.require_zero(step)

    def _bound(self, name: str, exponent: Sum) -> None:
        if exponent and name in self._ranges:
            bounds = activation_bounds(self._ranges[name], self._unavoidable.get(name, 0), name in self._divisors)
            self._program.bound(exponent, bounds)

    def _bound_squares(self, squares: Sequence[tuple[Sum, Range]]) -> None:
        """More headroom costs a norm its epsilon, so the norms get it only if one of them comes near the limit."""
        is_near = any(seen.largest > SAFE_PEAK for _, seen in squares)
        for exponent, seen in squares if is_near else ():
            self._program.bound(exponent, [square_headroom(seen)])

    def _squared_inside(
        self, node: Node, own: Homogeneity, inputs: Sequence[Sum], results: Sequence[Sum]
    ) -> Iterator[tuple[Sum, Range]]:
        """The exponents and ranges of the squares that the node computes on the way."""
        pairs: list[tuple[Tensor | None, Sum]] = []
        if node.op == "ReduceL2":
            pairs = [(node.results[0], results[0])]
        elif (
            own.epsilon is not None and node.op != "BatchNormalization" and node.name in self._freedom.decomposed_nodes
        ):
            pairs = [pair for pair in zip(node.operands[:2], inputs, strict=False) if pair[1] == inputs[0]]
        for tensor, exponent in pairs:
            if tensor and exponent and not tensor.constant:
                yield summed((*exponent, *exponent)), self._ranges[tensor.name].squared(plus=own.epsilon or 0)


def _private_weights(graph: Graph) -> set[str]:
    """The stored weights that one node reads. Any other would be stored twice if it were scaled, or is quantized."""
    readers = Counter(name for node in (*graph.nodes, *graph.weight_nodes) for name in node.weights)
    readers.update(graph.outputs)
    computed = {name for node in graph.weight_nodes for name in node.outputs}
    return {name for name, count in readers.items() if count == 1} - computed
