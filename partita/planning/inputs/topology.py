"""A planning graph's connections and sizes, under integer indexes. Every count of memory starts from these sizes."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace

from partita.modelgraph.graph import Graph
from partita.planning.inputs.plan_options import StatePair

NO_WRITER = -1


@dataclass(frozen=True, slots=True)
class Topology:
    """Nodes are positions in `Graph.nodes`, so a lower index never depends on a higher one.

    Tensors (those that flow) and weights are numbered apart.
    """

    tensor_names: list[str]
    tensor_bytes: list[int]
    """Each tensor's size at the dimensions that times are predicted for."""
    memory_bytes: list[int]
    """Each tensor's size at the largest dimensions allowed, which is what counts against a memory limit."""
    writer: list[int]
    """The node that writes each tensor, or `NO_WRITER` for a model input."""
    readers: list[list[int]]
    is_output: list[bool]
    reads: list[list[int]]
    """The tensors that each node reads."""
    writes: list[list[int]]
    predecessors: list[list[int]]
    successors: list[list[int]]
    weights: list[list[int]]
    """The weights that each node reads. Nodes may share one."""
    weight_bytes: list[int]
    groups: list[list[int]]
    """Each set of two or more nodes that must share an instance."""
    passed_inputs: list[int]
    """Model inputs that are model outputs too."""
    constant_outputs: list[str]
    state: dict[int, list[int]] = field(default_factory=dict)
    """The old and new values of each kept state, under its last node. They take memory there, and never move."""
    state_readers: dict[int, list[int]] = field(default_factory=dict)
    """The old values of kept states that each node reads. They are not among its `reads`."""
    has_stored_forms: bool = False
    """Whether `weights` are the forms that some devices store, and not the nodes' own."""

    @classmethod
    def of(cls, graph: Graph) -> "Topology":
        # One pass of plain loops: this takes longer than grouping does.
        index = {name: position for position, name in enumerate(graph.inputs)}
        writer = [NO_WRITER] * len(index)
        readers: list[list[int]] = [[] for _ in index]
        reads, writes, predecessors = [], [], []
        successors: list[list[int]] = []
        for position, node in enumerate(graph.nodes):
            read, written, before = [], [], []
            for name in node.inputs:
                tensor = index[name]
                read.append(tensor)
                readers[tensor].append(position)
                source = writer[tensor]
                if source != NO_WRITER and (not (after := successors[source]) or after[-1] != position):
                    after.append(position)
                    before.append(source)
            for name in node.outputs:
                index[name] = tensor = len(writer)
                written.append(tensor)
                writer.append(position)
                readers.append([])
            reads.append(read)
            writes.append(written)
            predecessors.append(before)
            successors.append([])
        names = list(index)
        outputs = dict.fromkeys(graph.outputs)
        weights, weight_bytes = _number_weights(graph, [node.weights for node in graph.nodes])
        return cls(
            tensor_names=names,
            tensor_bytes=[graph.tensors[name].bytes for name in names],
            memory_bytes=[graph.tensors[name].memory_bytes for name in names],
            writer=writer,
            readers=readers,
            is_output=[name in outputs for name in names],
            reads=reads,
            writes=writes,
            predecessors=predecessors,
            successors=successors,
            weights=weights,
            weight_bytes=weight_bytes,
            groups=_groups(graph),
            passed_inputs=[index[name] for name in outputs if name in index and writer[index[name]] == NO_WRITER],
            constant_outputs=[name for name in outputs if name not in index],
        )

    def nodes_of(self, pairs: Iterable[StatePair]) -> dict[StatePair, list[int]]:
        """Each state's readers, and then its writer."""
        number = {name: tensor for tensor, name in enumerate(self.tensor_names)}
        found = {}
        for pair in pairs:
            writer = self.writer[number[pair.output]] if pair.output in number else NO_WRITER
            found[pair] = self.readers[number[pair.input]] + [writer] * (writer != NO_WRITER)
        return found

    def with_state_kept(self, kept: dict[StatePair, list[int]], groups: list[list[int]]) -> "Topology":
        """The same graph without the edges of these states, so that nothing which prices a move has to know of them."""
        number = {name: tensor for tensor, name in enumerate(self.tensor_names)}
        readers, is_output = list(self.readers), list(self.is_output)
        state: dict[int, list[int]] = {}
        state_readers: dict[int, list[int]] = {}
        for (output, name), nodes in kept.items():
            old, held = number[name], state.setdefault(nodes[-1], [])
            for reader in readers[old]:
                state_readers.setdefault(reader, []).append(old)
            readers[old] = []
            held.append(old)
            if output is not None and is_output[number[output]]:
                is_output[number[output]] = False
                held.append(number[output])
        reads = [[tensor for tensor in own if readers[tensor]] for own in self.reads]
        changed = replace(self, readers=readers, reads=reads, is_output=is_output, groups=groups)
        return replace(changed, state=state, state_readers=state_readers)

    def weights_of(self, nodes: Iterable[int]) -> set[int]:
        return {weight for node in nodes for weight in self.weights[node]}

    def bytes_of_weights(self, weights: Iterable[int]) -> int:
        return sum([self.weight_bytes[weight] for weight in weights])

    def weight_bytes_of(self, nodes: Iterable[int]) -> int:
        """The size of the weights that these nodes read. A shared one counts once."""
        return self.bytes_of_weights(self.weights_of(nodes))

    def working_bytes(self, node: int, but: Container[int] = ()) -> int:
        """The size of the tensors that `node` reads and writes, which are live while it runs in any plan."""
        return sum([self.memory_bytes[tensor] for tensor in self.reads[node] + self.writes[node] if tensor not in but])

    def lasting_bytes(self) -> dict[int, int]:
        """The sizes of the model's inputs and outputs, which a subgraph holds from its start or to its end."""
        return {
            tensor: size
            for tensor, size in enumerate(self.memory_bytes)
            if self.is_output[tensor] or self.writer[tensor] == NO_WRITER
        }

    def state_bytes(self, nodes: Iterable[int]) -> int:
        """The size of the state that one sequence holds during a step, on the instance of these nodes."""
        return sum([self.memory_bytes[tensor] for node in nodes for tensor in self.state.get(node, ())])

    def with_weights(self, graph: Graph, names: Sequence[Iterable[str]]) -> "Topology":
        """The same connections, with these weights for each node."""
        weights, weight_bytes = _number_weights(graph, names)
        return replace(self, weights=weights, weight_bytes=weight_bytes, has_stored_forms=True)


def _number_weights(graph: Graph, names: Sequence[Iterable[str]]) -> tuple[list[list[int]], list[int]]:
    index: dict[str, int] = {}
    by_node: list[list[int]] = [[] for _ in graph.nodes]
    for own, weights in zip(names, by_node, strict=True):
        for name in own:
            weights.append(index.setdefault(name, len(index)))
    sizes = [graph.tensors[name].bytes for name in index]
    for node, weights in zip(graph.nodes, by_node, strict=True):
        if node.weight_bytes:
            weights.append(len(sizes))
            sizes.append(node.weight_bytes)
    return by_node, sizes


def _groups(graph: Graph) -> list[list[int]]:
    members: dict[str, list[int]] = {}
    for position, node in enumerate(graph.nodes):
        if node.group is not None:
            members.setdefault(node.group, []).append(position)
    return [group for group in members.values() if len(group) > 1]
