"""A model as one flat graph of values, with its control-flow bodies and called functions laid open.

What a body takes and gives is tied to the graph around it by merges, so a Loop makes a cycle. Building the graph and
walking it are linear in the nodes that shape inference visited.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx import TensorProto

from partita.accuracy.hazards.operators import CAPTURE, MERGE, READ_NO_VALUES, SIZES
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.formal_parameters import formals_of
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.symbolic import Size
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, Array, TensorInfo

_INDEX_TYPES = frozenset({"tensor(int32)", "tensor(int64)"})


@dataclass(slots=True, eq=False)
class Value:
    """A tensor of the main graph, of a body or of one call of a function."""

    name: str
    info: TensorInfo
    read_weight: Callable[[], Array | None] | None = None
    """Reads its elements, if it is a weight."""
    writer: "Operation | None" = None
    readers: list["Operation"] = field(default_factory=list)

    @property
    def is_float(self) -> bool:
        return self.info.dtype in FLOATS

    @property
    def is_weight(self) -> bool:
        return self.read_weight is not None

    @property
    def known_sizes(self) -> list[Size]:
        """Its elements, if shape inference knows each of them as a formula of open sizes. Otherwise it is empty."""
        sizes = [] if self.info.value is None or self.info.numbers is not None else self.info.value.ravel().tolist()
        return [] if None in sizes else sizes

    @property
    def is_computed_float(self) -> bool:
        return self.is_float and not self.is_weight


@dataclass(slots=True, eq=False)
class Operation:
    """A node at any depth, or a merge."""

    op: str
    node: ir.Node
    owner: str
    """The name of the main graph's node that it is, or is inside."""
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    size_positions: Sequence[int] = ()
    """The positions of the inputs that hold a size, an index or the condition of a branch."""

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def reads(self) -> list[Value]:
        """The inputs whose elements it reads."""
        count = 0 if self.op in READ_NO_VALUES else 1 if self.op == "CastLike" else len(self.inputs)
        return list(filter(None, self.inputs[:count]))

    @property
    def writes(self) -> list[Value]:
        return list(filter(None, self.outputs))

    @property
    def sizes(self) -> list[Value]:
        return list(filter(None, map(self.input, self.size_positions)))

    @property
    def float_reads(self) -> list[Value]:
        """The floats that it reads, other than weights."""
        return [value for value in self.reads if value.is_computed_float]


Flag: TypeAlias = tuple[Operation, Value]
"""An operation that must stay off the device, and the tensor that is the reason."""


def reach(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> dict[Value, Value]:
    """Return each value that steps lead to, with the first of `starts` that leads there."""
    reached: dict[Value, Value] = {}
    for start in starts:
        pending = [start]
        while pending:
            if (value := pending.pop()) not in reached:
                reached[value] = start
                pending += step(value)
    return reached


class Dataflow:
    """The operations of a model in running order, without those that compute weights."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self.operations: list[Operation] = []
        scope = model.ir.shapes
        values = self._add_graph(scope, {}, owner=None)
        self.inputs = [values[name] for name in scope.graph.inputs]
        self.outputs = [values[name] for name in scope.graph.outputs]
        for operation in self.operations:
            for value in dict.fromkeys(operation.reads):
                value.readers.append(operation)
            for value in operation.writes:
                value.writer = operation

    def _add_graph(self, scope: Scope, outer: Mapping[str, Value], owner: str | None) -> dict[str, Value]:
        """Add a graph's nodes, and return its values. `outer` has those that come from the graph around it."""
        values = {name: outer.get(name) or self._new_value(name, scope) for name in scope.infos}
        for node in scope.graph.nodes:
            if node in scope.weight_nodes:
                continue
            inputs = [values[name] if name else None for name in node.inputs]
            outputs = [values[name] if name else None for name in node.outputs]
            operation = Operation(node.op, node, owner or node.name, inputs, outputs, _size_positions(node, scope))
            if node in scope.inner:
                self._add_inner(operation, scope.inner[node], {name: values[name] for name in node.reads})
            else:
                self.operations.append(operation)
        return values

    def _new_value(self, name: str, scope: Scope) -> Value:
        info = scope.infos[name]
        if not info.constant:
            return Value(name, info)
        if scope.depth == 0:
            return Value(name, info, lambda: self._model.value_of(name))
        stored = scope.graph.constants.get(name)
        return Value(
            name, info, lambda: self._model.ir.store.array(stored) if isinstance(stored, TensorProto) else None
        )

    def _add_inner(self, call: Operation, scopes: Sequence[Scope], outer: Mapping[str, Value]) -> None:
        """Add a node that holds or calls graphs."""
        if self._model.ir.function_of(call.node):
            self._add_function(call, scopes[0])
        elif call.op == "If":
            self._add_part(call, "If", call.inputs, [])
            branches = [self._add_body(call, scope, outer, []) for scope in scopes]
            self._merge(call, call.outputs, *branches)
        elif call.op == "Loop" and len(call.inputs) >= 2:
            self._add_loop(call, scopes[0], outer)
        elif call.op == "Scan" and scopes[0].opsets.get("", 0) >= 9:
            self._add_scan(call, scopes[0], outer)
        else:
            self._add_opaque(call, scopes, outer)

    def _add_body(
        self, call: Operation, scope: Scope, outer: Mapping[str, Value], inputs: Sequence[Value]
    ) -> list[Value]:
        """Add a control-flow body, and return its outputs."""
        known = {name: outer[name] for name in scope.graph.captures}
        for name, value in known.items():
            if not value.is_weight:
                known[name] = Value(name, value.info)
                self._add_part(call, CAPTURE, [value], [known[name]])
        known |= {value.name: value for value in inputs}
        values = self._add_graph(scope, known, call.owner)
        return [values[name] for name in scope.graph.outputs]

    def _add_function(self, call: Operation, scope: Scope) -> None:
        given = {name: value for name, value in zip(scope.graph.inputs, call.inputs, strict=False) if value}
        values = self._add_graph(scope, given, call.owner)
        self._merge(call, call.outputs, [values[name] for name in scope.graph.outputs])

    def _add_loop(self, call: Operation, scope: Scope, outer: Mapping[str, Value]) -> None:
        """The body's first input counts the iterations, and its first output is the next condition."""
        inputs = _inputs_of(scope)
        loop = self._add_part(call, "Loop", call.inputs[:2], inputs[:1])
        carried = self._merge(call, inputs[1:], call.inputs[1:])
        outputs = self._add_body(call, scope, outer, inputs)
        loop.inputs = [*loop.inputs, *outputs[:1]]
        _feed_back(carried, outputs)
        self._merge(call, call.outputs, outputs[1:], call.inputs[2:])

    def _add_scan(self, call: Operation, scope: Scope, outer: Mapping[str, Value]) -> None:
        inputs = _inputs_of(scope)
        states = len(call.inputs) - call.node.attribute("num_scan_inputs", 0)
        taken = self._merge(call, inputs, call.inputs)
        outputs = self._add_body(call, scope, outer, inputs)
        _feed_back(taken[:states], outputs)
        self._merge(call, call.outputs, outputs, call.inputs[:states])

    def _add_opaque(self, call: Operation, scopes: Sequence[Scope], outer: Mapping[str, Value]) -> None:
        """Add any other node with bodies. Whatever it or a body takes may depend on all that it has by then."""
        known = list(call.inputs)
        for scope in scopes:
            inputs = _inputs_of(scope)
            self._add_part(call, call.op, call.inputs, inputs)
            known += self._add_body(call, scope, outer, inputs)
        self._add_part(call, call.op, known, call.outputs)

    def _merge(
        self, call: Operation, results: Sequence[Value | None], *sources: Sequence[Value | None]
    ) -> list[Operation]:
        """Make each result one of the sources' values at its position."""
        return [
            self._add_part(call, MERGE, [each[position] for each in sources if position < len(each)], [result])
            for position, result in enumerate(results)
        ]

    def _add_part(
        self, call: Operation, op: str, inputs: Sequence[Value | None], outputs: Sequence[Value | None]
    ) -> Operation:
        self.operations.append(Operation(op, call.node, call.owner, inputs, outputs, SIZES.get(op, ())))
        return self.operations[-1]


def _inputs_of(scope: Scope) -> list[Value]:
    return [Value(name, scope.infos.get(name, UNKNOWN)) for name in scope.graph.inputs]


def _feed_back(merges: Sequence[Operation], outputs: Sequence[Value]) -> None:
    """Let the next iteration take a body's outputs."""
    for merge, output in zip(merges, outputs, strict=False):
        merge.inputs = [*merge.inputs, output]


def _size_positions(node: ir.Node, scope: Scope) -> Sequence[int]:
    """Find the inputs that the schema allows only the types of indices. One of int32 alone may be a quantized bias."""
    if node.op in SIZES:
        return SIZES[node.op]
    formals = formals_of(node, scope.opsets)
    return [
        position
        for position, (name, types) in enumerate(formals.inputs if formals else ())
        if types <= _INDEX_TYPES and name not in ("b", "c", "bias")
    ]


def is_constant(value: Value | None, number: int) -> bool:
    """Whether each of its elements is known to be that number."""
    return value is not None and value.info.numbers is not None and bool((value.info.numbers == number).all())


def results_of(value: Value, ops: frozenset[str]) -> Iterator[Value]:
    """Yield the results of the operators among `ops` that read the value as data."""
    for reader in value.readers:
        if reader.op in ops and value not in reader.sizes:
            yield from reader.writes
