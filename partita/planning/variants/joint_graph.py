"""The one graph that strategies plan in place of a model's variants.

The variants have the same nodes, but for the few that one of them folds away, takes from another branch of an `If`
or rewrites in another way. So the joint graph has each node once, with the sum of its times and of its tensors' bytes,
and a strategy works on it as on any other. Its placement holds for every variant, which keeps each weight on one
instance.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from partita.basics.topological_order import topological_order
from partita.devices.costs import DeviceCosts
from partita.devices.spec import DeviceList
from partita.devices.support import Support, variant_obstacle
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.modelgraph.model import Model
from partita.planning.inputs.variant_weights import SMALLEST_SHARED_BYTES
from partita.planning.problem import Problem
from partita.planning.variants.variant import Variant

_Named = TypeVar("_Named", Node, Tensor)


def with_common_support(variants: Sequence[Variant[Model]], devices: DeviceList) -> list[Graph]:
    """Each variant's graph, in which a node is kept off the devices that refuse it in another variant."""
    graphs = {variant.name: variant.model.graph for variant in variants}
    if len(graphs) == 1:
        return list(graphs.values())
    obstacles: dict[str, dict[str, str]] = {}
    for device in devices.devices:
        support, refused, taken = Support(device), dict[str, str](), set[str]()
        for variant, graph in graphs.items():
            for node in graph.nodes:
                if refusal := support.refusal(node):
                    refused.setdefault(node.name, f"in the variant {variant}, {refusal.message}")
                else:
                    taken.add(node.name)
        for name in taken & refused.keys():
            obstacles.setdefault(name, {})[variant_obstacle(device)] = refused[name]

    def barred(node: Node) -> Node:
        return replace(node, obstacles={**node.obstacles, **obstacles[node.name]}) if node.name in obstacles else node

    return [replace(graph, nodes=tuple(map(barred, graph.nodes))) for graph in graphs.values()]


def joint_graph(problems: Sequence[Problem]) -> tuple[Graph, list[list[int]]]:
    """The union of the problems' graphs, by name, and for each problem its nodes' positions in that union.

    It takes O(N log N + E) in all their nodes and edges together.
    """
    own_graphs = _without_joint_cycles([problem.graph for problem in problems])
    graphs = _with_distinct_tensors(own_graphs)
    tensors = {
        name: _joint_tensor(forms)
        for name, forms in _by_name(chain.from_iterable(graph.tensors.values() for graph in graphs)).items()
    }
    nodes = [_joint_node(forms) for forms in _by_name(node for graph in graphs for node in graph.nodes).values()]
    if any(len(graph.nodes) < len(nodes) for graph in graphs):
        groups = _groups(problems, own_graphs)
        nodes = [replace(node, group=groups.get(node.name)) for node in nodes]
    joint = replace(
        graphs[0],
        nodes=_in_running_order(nodes),
        tensors=tensors,
        outputs=_union(graph.outputs for graph in graphs),
        weight_nodes=tuple({node.name: node for graph in graphs for node in graph.weight_nodes}.values()),
        variant_counts=Counter(name for graph in graphs for name, each in graph.tensors.items() if each.constant),
    )
    positions = {node.name: position for position, node in enumerate(joint.nodes)}
    return joint, [[positions[node.name] for node in graph.nodes] for graph in graphs]


def joint_costs(problems: Sequence[Problem], graph: Graph, positions: Sequence[Sequence[int]]) -> list[DeviceCosts]:
    """Each device's costs, summed over the variants: each pays for a launch, a wake-up and a link's latency."""
    joint = []
    for costs in zip(*(problem.costs for problem in problems), strict=True):
        node_ms = [0.0] * len(graph.nodes)
        for own, cost in zip(positions, costs, strict=True):
            for position, ms in zip(own, cost.node_ms, strict=True):
                node_ms[position] += ms
        first, count = costs[0], len(costs)
        link = first.link and first.link.model_copy(update={"latency_ms": count * first.link.latency_ms})
        times = tuple(node_ms)
        launch_ms, wake_ms = count * first.launch_ms, count * first.wake_ms
        joint.append(replace(first, node_ms=times, launch_ms=launch_ms, wake_ms=wake_ms, link=link, measured=()))
    return joint


def _without_joint_cycles(graphs: Sequence[Graph]) -> list[Graph]:
    """Renames the nodes that would lie on a cycle of the union, so that each variant keeps its own.

    Two branches of an `If` may use the same node names in another order. A node that can be sorted neither from the
    inputs nor from the outputs is on such a cycle, or between two.
    """
    numbers = {name: at for at, name in enumerate(_union((node.name for node in graph.nodes) for graph in graphs))}
    successors: list[set[int]] = [set() for _ in numbers]
    predecessors: list[set[int]] = [set() for _ in numbers]
    for graph in graphs:
        writers = {name: numbers[node.name] for node in graph.nodes for name in node.outputs}
        for node in graph.nodes:
            for name in filter(writers.__contains__, node.inputs):
                successors[writers[name]].add(numbers[node.name])
                predecessors[numbers[node.name]].add(writers[name])
    keys = {at: at for at in numbers.values()}
    sortable = {*topological_order(keys, successors), *topological_order(keys, predecessors)}

    def apart(node: Node, variant: int) -> Node:
        if numbers[node.name] in sortable:
            return node
        return replace(node, name=f"{node.name} (variant {variant})", origins=node.user_names)

    return [replace(graph, nodes=tuple(apart(node, at) for node in graph.nodes)) for at, graph in enumerate(graphs)]


def _with_distinct_tensors(graphs: Sequence[Graph]) -> list[Graph]:
    """Renames the tensors that aren't the same in all: a mask of another size, or the result of another branch."""
    versions: dict[str, dict[Hashable, str]] = {}
    apart = []
    for number, graph in enumerate(graphs):
        writers = {name: node.name for node in graph.nodes + graph.weight_nodes for name in node.outputs}
        names = {}
        for name, tensor in graph.tensors.items():
            known = versions.setdefault(name, {})
            version = (writers.get(name), tensor if tensor.constant else None)
            if (own := known.setdefault(version, f"{name} (variant {number})" if known else name)) != name:
                names[name] = own
        apart.append(_renamed(graph, names, number))
    return apart


def _renamed(graph: Graph, names: Mapping[str, str], number: int) -> Graph:
    def texts(tensors: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in tensors)

    def tensor(each: Tensor) -> Tensor:
        return replace(each, name=names[each.name]) if each.name in names else each

    def node(each: Node) -> Node:
        if names.keys().isdisjoint(each.inputs + each.outputs + each.weights):
            return each
        changed = replace(each, inputs=texts(each.inputs), outputs=texts(each.outputs), weights=texts(each.weights))
        return replace(changed, operands=tuple(operand and tensor(operand) for operand in each.operands))

    def weight_node(each: Node) -> Node:
        if names.keys().isdisjoint(each.outputs):
            return node(each)
        return replace(node(each), name=f"{each.name} (variant {number})", origins=each.user_names)

    return replace(
        graph,
        nodes=tuple(map(node, graph.nodes)),
        weight_nodes=tuple(map(weight_node, graph.weight_nodes)),
        tensors={each.name: each for each in map(tensor, graph.tensors.values())},
        outputs=texts(graph.outputs),
    )


def _by_name(items: Iterable[_Named]) -> dict[str, list[_Named]]:
    found: dict[str, list[_Named]] = {}
    for item in items:
        found.setdefault(item.name, []).append(item)
    return found


def _union(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(lists)))


def _joint_tensor(forms: Sequence[Tensor]) -> Tensor:
    """Every variant moves the tensor, so those bytes add up. Only one at a time holds it in memory."""
    if forms[0].constant:
        return forms[0]
    return replace(forms[0], bytes=sum(t.bytes for t in forms), largest_bytes=max(t.memory_bytes for t in forms))


def _joint_node(forms: Sequence[Node]) -> Node:
    return replace(
        forms[0],
        inputs=_union(node.inputs for node in forms),
        outputs=_union(node.outputs for node in forms),
        weights=_union(node.weights for node in forms),
        weight_bytes=max(node.weight_bytes for node in forms),
        flops=sum(node.flops for node in forms),
        accessed_bytes=sum(node.accessed_bytes for node in forms),
    )


def _groups(problems: Sequence[Problem], graphs: Sequence[Graph]) -> dict[str, str]:
    """Each node's group. Nodes that read one weight or state in different variants must share an instance."""
    presence = Counter(node.name for graph in graphs for node in graph.nodes)
    users: dict[str, set[str]] = {}
    for problem, graph in zip(problems, graphs, strict=True):
        for node in graph.nodes:
            for name in node.weights:
                if graph.tensors[name].bytes >= SMALLEST_SHARED_BYTES:
                    users.setdefault(name, set()).add(node.name)
        for pair, positions in problem.state.items():
            if pair not in problem.split_state:
                users.setdefault(pair.input, set()).update(graph.nodes[at].name for at in positions)
    members: dict[str, tuple[str, set[str]]] = {}
    for name, nodes in users.items():
        if any(presence[node] < len(problems) for node in nodes):
            tied = nodes.union(*(members[node][1] for node in nodes if node in members))
            members |= dict.fromkeys(tied, (f"users of {name}", tied))
    return {node: title for node, (title, _) in members.items()}


def _in_running_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    writers = {name: position for position, node in enumerate(nodes) for name in node.outputs}
    successors: list[list[int]] = [[] for _ in nodes]
    for position, node in enumerate(nodes):
        for name in filter(writers.__contains__, node.inputs):
            successors[writers[name]].append(position)
    return tuple(nodes[at] for at in topological_order({at: at for at in range(len(nodes))}, successors))
