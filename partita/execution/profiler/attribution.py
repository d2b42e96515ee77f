"""Shares kernels' times among the nodes that they were made from.

onnxruntime keeps no record of what it fused, but a fused kernel still makes the tensor that its last node made. That
node is its anchor, as is a node that the kernel is named after. The nodes without a kernel that lead to an anchor were
fused too, back to the tensors that survived. Each kernel's time is then split among its nodes in proportion to their
roofline times. All of it takes O(N + E).
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from partita.devices.node_prices import FALLBACK_SPEEDS, roofline_ms
from partita.execution.profiler.kernels import Kernel
from partita.modelgraph.graph import Graph
from partita.planning.inputs.topology import Topology

_WORD_END = re.compile(r"[/_ ]")
# Optimizers add a few words to a name. The limit keeps a long name from taking quadratic time.
_MOST_ADDED_WORDS = 8
# A node whose sizes are unknown or tiny weighs this much, so that it still gets a share of its kernel's time.
_LEAST_WEIGHT_MS = 1e-5
# These take in the normalization and the activation that follow them, and keep their name.
_ABSORBING = ("Conv", "Gemm")


@dataclass(frozen=True, slots=True)
class Attribution:
    node_ms: list[float]
    """Each node's time, in the graph's order. A node that was optimized away takes no time."""
    providers: list[str]
    """The provider that ran each node."""
    traced: list[bool]
    """Whether each kernel has an anchor. A wait has none."""


def attribute(graph: Graph, kernels: Sequence[Kernel]) -> Attribution:
    """The nodes' times, which add up to the kernels'."""
    members = _anchors(graph, kernels)
    traced = list(map(bool, members))
    owner = _absorb(graph, kernels, members)
    _charge_inserted(kernels, members)
    # What a provider compiled has a name of its own. All that is known is that it holds nodes which no other does.
    untraced = [position for position, nodes in enumerate(members) if not (nodes or kernels[position].is_wait)]
    unowned = [node for node, kernel in enumerate(owner) if kernel is None]
    time_by_provider = Counter[str]()
    for position in untraced or range(len(kernels)):
        time_by_provider[kernels[position].provider] += round(1e6 * kernels[position].ms)
    host = max(time_by_provider, key=time_by_provider.__getitem__)
    providers = [host if kernel is None else kernels[kernel].provider for kernel in owner]
    shares = [(kernel.ms, nodes) for kernel, nodes in zip(kernels, members, strict=True) if nodes]
    for provider in time_by_provider if untraced else ():
        ran = [node for node, name in enumerate(providers) if name == provider]
        untraced_ms = sum(kernels[position].ms for position in untraced if kernels[position].provider == provider)
        shares.append((untraced_ms, (provider == host and unowned) or ran))
    waits = [kernel for kernel in kernels if kernel.is_wait]
    shares += [(wait.ms, [node for node, name in enumerate(providers) if name == wait.provider]) for wait in waits]
    weights = [max(roofline_ms(node, **FALLBACK_SPEEDS), _LEAST_WEIGHT_MS) for node in graph.nodes]
    node_ms = [0.0] * len(graph.nodes)
    for ms, nodes in shares:
        total = sum(weights[node] for node in nodes)
        for node in nodes:
            node_ms[node] += ms * weights[node] / total
    return Attribution(node_ms, providers, traced)


def _anchors(graph: Graph, kernels: Sequence[Kernel]) -> list[list[int]]:
    writers = {name: position for position, node in enumerate(graph.nodes) for name in node.outputs}
    named = {member.name: position for position, node in enumerate(graph.nodes) for member in node.members}
    named |= {node.name: position for position, node in enumerate(graph.nodes)}
    names = writers | named
    anchors = []
    for kernel in kernels:
        found = [writers[name] for name in kernel.outputs if name in writers]
        if kernel.name in named:
            found.append(named[kernel.name])
        elif not (found or kernel.is_compiled):
            # The blocked layout renames every tensor, and another provider's fusions are in no optimized graph here.
            found = [node for name in kernel.listed_nodes or [kernel.name] for node in _named_after(name, names)]
        anchors.append(list(dict.fromkeys(found)))
    return anchors


def _named_after(name: str, names: Mapping[str, int]) -> list[int]:
    """The node, if any, whose name or tensor is the longest start of `name`. Optimizers name by appending words."""
    ends = [*(match.start() for match in _WORD_END.finditer(name)), len(name)]
    starts = (name[:end] for end in reversed(ends[-1 - _MOST_ADDED_WORDS :]))
    return next(([names[start]] for start in starts if start in names), [])


def _absorb(graph: Graph, kernels: Sequence[Kernel], members: list[list[int]]) -> list[int | None]:
    """Adds the fused nodes to each kernel's `members`. Gives each node's main kernel, or None if it has none."""
    topology = Topology.of(graph)
    owner: list[int | None] = [None] * len(graph.nodes)
    fused = [False] * len(kernels)
    for position in sorted(range(len(kernels)), key=lambda position: kernels[position].ms):
        kernel = kernels[position]
        for node in members[position]:
            owner[node] = position
            same = (kernel.name, kernel.op) == (graph.nodes[node].name, graph.nodes[node].op.rpartition(":")[2])
            fused[position] |= not (same or kernel.listed_nodes)

    surviving = {name for kernel in kernels for name in (*kernel.inputs, *kernel.outputs)}

    def join(node: int, candidates: list[int]) -> None:
        if candidates:
            owner[node] = candidates[0]
            members[candidates[0]].append(node)

    def kernels_of(nodes: list[int]) -> list[int]:
        return [kernel for node in nodes if (kernel := owner[node]) is not None]

    def absorbs_followers(kernel: int) -> bool:
        return kernels[kernel].op.endswith(_ABSORBING) and not any(
            name in graph.tensors for name in kernels[kernel].outputs
        )

    for node in range(len(graph.nodes)):
        before = topology.predecessors[node]
        if owner[node] is None and _is_elementwise(graph, node):
            only_here = [earlier for earlier in before if topology.successors[earlier] == [node]]
            join(node, [kernel for kernel in kernels_of(only_here) if absorbs_followers(kernel)])
    for node in reversed(range(len(graph.nodes))):
        if owner[node] is None and surviving.isdisjoint(graph.nodes[node].outputs):
            join(node, [kernel for kernel in kernels_of(topology.successors[node]) if fused[kernel]])
    return owner


def _is_elementwise(graph: Graph, node: int) -> bool:
    """Whether it works element by element, as all that can follow in a convolution's kernel does."""
    subject = graph.nodes[node]
    first = next((tensor for tensor in subject.operands if tensor and not tensor.constant), None)
    result = subject.results[0] if subject.results else None
    return bool(first and result and first.assumed_shape == result.assumed_shape) and not subject.op.endswith(
        (*_ABSORBING, "MatMul", "Pool")
    )


def _charge_inserted(kernels: Sequence[Kernel], members: list[list[int]]) -> None:
    """A kernel that onnxruntime added, such as a cast or a layout change, is charged to the nodes that it feeds."""
    fed: dict[str, list[int]] = {}
    for position in reversed(range(len(kernels))):
        if not members[position]:
            members[position] = next((fed[name] for name in kernels[position].outputs if name in fed), [])
        if members[position]:
            fed.update(dict.fromkeys(kernels[position].inputs, members[position]))
    # Without the optimized graph, the running order is the best guide.
    for order in (reversed(range(len(kernels))), range(len(kernels))):
        nearest: dict[str, list[int]] = {}
        for position in order:
            kernel = kernels[position]
            if members[position]:
                nearest[kernel.provider] = members[position]
            elif kernel.may_be_inserted:
                members[position] = nearest.get(kernel.provider, [])
