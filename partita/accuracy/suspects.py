"""Turns a survey into suspects: sets of nodes that may have to leave their device together."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from partita.accuracy.emulation.survey import Survey
from partita.accuracy.narrowed_plan import Names, NarrowedPlan, NarrowTypes, names_of
from partita.devices.findings import Finding
from partita.modelgraph.graph import Graph, Node
from partita.rewrites.rescaling.ranges import LARGEST, Range

PLAIN_NOISE = 1e-5
"""Noise up to this share of the signal is plain rounding."""
HEADROOM = 2.0
"""How many times larger than on the samples values may get. More is safer on other inputs, and keeps more nodes off."""
# The same where a similar tensor overflows, as in another layer: that shows how far such values go.
_HEADROOM_IF_SIMILAR = 16.0
# A node with more arithmetic for each element, such as a MatMul, costs too much to be given that much room.
_COSTLY_FLOPS_PER_ELEMENT = 32
# Below this, float16 has fewer than half its digits.
_TINY = 2.0**-19
# The share of a node's suspicion that falls on the nodes before it, whose rounding it may amplify.
_UPSTREAM_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Suspect:
    findings: Mapping[str, Finding]
    """Its nodes by the user's names, each with what would be said of it."""
    suspicion: float
    parts: Sequence["Suspect"] = ()
    """Those of its subsets that may stay or leave by themselves."""

    @staticmethod
    def of(parts: Sequence["Suspect"], is_divisible: bool) -> "Suspect":
        if len(parts) == 1:
            return parts[0]
        findings = {name: finding for part in reversed(parts) for name, finding in part.findings.items()}
        return Suspect(findings, sum(part.suspicion for part in parts), parts if is_divisible else ())


@dataclass(frozen=True)
class Surveyed:
    """One variant's plan, with the worst that its surveys showed."""

    plan: NarrowedPlan
    survey: Survey


def out_of_range(variants: Sequence[Surveyed]) -> list[Suspect]:
    """The nodes around the tensors that overflow, or nearly do. A cut would overflow too, so writer and readers leave.

    Similar tensors make one part, and parts that share a node make one suspect.
    """
    alike: dict[Hashable, list[Suspect]] = {}
    for surveyed in variants:
        for likeness, suspect in _large_tensors(surveyed):
            alike.setdefault(likeness, []).append(suspect)
    parts = [
        Suspect.of(sorted(tensors, key=lambda each: each.suspicion, reverse=True), is_divisible=False)
        for tensors in alike.values()
        if any(each.suspicion > 1 / HEADROOM for each in tensors)
    ]
    sharing = nx.Graph([(number, name) for number, part in enumerate(parts) for name in part.findings])
    regions = sorted(sorted(at for at in each if isinstance(at, int)) for each in nx.connected_components(sharing))
    return [Suspect.of([parts[at] for at in region], is_divisible=True) for region in regions]


def by_own_error(variants: Sequence[Surveyed], cleared: Names) -> list[Suspect]:
    """Every node that can leave, in sets of similar ones. Those that stand out by their error stay or leave together.

    The errors of the `cleared` nodes are known to be harmless, and so are their ranges.
    """
    alike: dict[tuple[Hashable, bool], dict[Hashable, Suspect]] = {}
    for surveyed in variants:
        graph = surveyed.plan.model.graph
        writers, readers = _writers(graph), _readers(graph)
        harmless = {node.name for node in graph.nodes if not cleared.isdisjoint(node.user_names)}
        errors = {name: error for name, error in surveyed.survey.errors.items() if name not in harmless}
        suspicion = _with_upstream_shares(graph, errors, writers)
        for node, types in surveyed.plan.movable():
            before = [writers[name].op if name in writers else "" for name in node.inputs]
            after = sorted(reader.op for name in node.outputs for reader in readers.get(name, ()))
            likeness = (node.op, tuple(before), tuple(after), tuple(graph.tensors[name].shape for name in node.weights))
            finding = _finding(node, types, {} if node.name in harmless else surveyed.survey.ranges)
            findings = dict.fromkeys(sorted(names_of(node)), finding)
            stands_out = errors.get(node.name, 0.0) > PLAIN_NOISE
            members = alike.setdefault((likeness, stands_out), {})
            members.setdefault(node.name, Suspect(findings, suspicion[node.name]))
    return [Suspect.of(list(members.values()), not stands_out) for (_, stands_out), members in alike.items()]


def _large_tensors(surveyed: Surveyed) -> Iterator[tuple[Hashable, Suspect]]:
    """Each tensor that comes near overflow, with what it has in common with similar ones in other layers."""
    graph, movable = surveyed.plan.model.graph, {node.name: types for node, types in surveyed.plan.movable()}
    writers, readers = _writers(graph), _readers(graph)
    for name, seen in surveyed.survey.ranges.items():
        writer, users = writers.get(name), readers.get(name, [])
        nodes = [node for node in (writer, *users) if node and "float16" in movable.get(node.name, ())]
        headroom = HEADROOM if any(_is_costly(node, graph) for node in nodes) else _HEADROOM_IF_SIMILAR
        if nodes and seen.largest > LARGEST / headroom:
            names = sorted(each for node in nodes for each in names_of(node))
            likeness = (writer and writer.op, tuple(sorted(node.op for node in users)), graph.tensors[name].shape)
            findings = dict.fromkeys(names, Finding(cause="overflow", tensor=name))
            yield likeness, Suspect(findings, seen.largest / LARGEST)


def _is_costly(node: Node, graph: Graph) -> bool:
    shapes = (graph.tensors[name].assumed_shape or () for name in (*node.inputs, *node.outputs))
    return node.flops > _COSTLY_FLOPS_PER_ELEMENT * max(map(math.prod, shapes), default=1)


def _with_upstream_shares(graph: Graph, errors: Mapping[str, float], writers: Mapping[str, Node]) -> dict[str, float]:
    # Beyond 1 the result is lost, and more says nothing.
    own = {node.name: errors.get(node.name, 0.0) for node in graph.nodes}
    suspicion = {name: 1.0 if math.isnan(error) else min(error, 1.0) for name, error in own.items()}
    for node in reversed(graph.nodes):
        for writer in filter(None, map(writers.get, node.inputs)):
            suspicion[writer.name] = max(suspicion[writer.name], _UPSTREAM_SHARE * suspicion[node.name])
    return suspicion


def _finding(node: Node, types: NarrowTypes, ranges: Mapping[str, Range]) -> Finding:
    tensors = {name: ranges[name].largest for name in (*node.outputs, *node.inputs) if name in ranges}
    for name, largest in tensors.items() if "float16" in types else ():
        if largest > LARGEST / HEADROOM:
            return Finding(cause="overflow", tensor=name)
        if 0 < largest < _TINY:
            return Finding(cause="underflow", tensor=name)
    return Finding(cause="rounding", tensor=next(iter(node.outputs), node.name))


def _writers(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.outputs}


def _readers(graph: Graph) -> dict[str, list[Node]]:
    readers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        for name in node.inputs:
            readers.setdefault(name, []).append(node)
    return readers
