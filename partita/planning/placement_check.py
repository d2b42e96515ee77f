"""Checks a strategy's placement, and turns it into a layout."""

from collections.abc import Mapping, Sequence

from partita.basics.errors import InputError, did_you_mean, listed, printable, quoted
from partita.devices.support import Support
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout, Subgraph
from partita.planning.limits.repair import Fitted, fit
from partita.planning.limits.violations import violations
from partita.planning.placement import Placement


class PlacementError(InputError):
    """A strategy's mistake. The message continues a sentence that starts with the strategy's name."""


def _mistake(message: str) -> PlacementError:
    return PlacementError("bad-partitioner", message, "partitioner")


def resolve(problem: IndexedProblem, placement: object) -> Fitted:
    if not isinstance(placement, Placement) or not isinstance(placement.instances, Mapping):
        given = placement.instances if isinstance(placement, Placement) else placement
        raise _mistake(f"gave a {type(given).__name__}. Return Placement({{node name: instance name}}).")
    assignment = _assignment(problem, placement.instances)
    if placement.subgraphs is None:
        return fit(problem, assignment)
    layout = _layout(problem, assignment, placement.subgraphs)
    for violation in violations(problem, layout):
        raise _mistake(f"gave subgraphs where {violation.describe(problem)}. Leave them out to have nodes moved.")
    return Fitted(layout)


def _assignment(problem: IndexedProblem, chosen: Mapping[str, str]) -> list[int]:
    missing = [node.name for node in problem.nodes if node.name not in chosen]
    if missing:
        raise _mistake(f"left out {listed(missing)}. Place every node of problem.nodes, by its name.")
    if len(chosen) > len(problem.nodes):
        unknown = [str(name) for name in chosen if name not in problem.node_index]
        raise _mistake(f"placed {listed(unknown)}, which the graph doesn't have. Place only problem.nodes.")
    index = {instance.name: position for position, instance in enumerate(problem.instances)}
    assignment = []
    for node, allowed in zip(problem.nodes, problem.allowed, strict=True):
        name = chosen[node.name]
        instance = index.get(name) if isinstance(name, str) else None
        if instance is None or instance not in allowed:
            if instance is None:
                cause = f"which is no instance.{did_you_mean(str(name), index)}"
            elif refusal := Support(problem.instances[instance].device).refusal(node):
                cause = f"which doesn't support it: {refusal.message.rstrip('.')}."
            else:
                cause = "which a pin, a rule, a group or last_resort rules out."
            where = f"node {quoted(node.name)} ({printable(node.op)}) on {quoted(str(name))}"
            raise _mistake(f"put {where}, {cause} Choose from problem.candidates(node).")
        assignment.append(instance)
    return assignment


def _layout(problem: IndexedProblem, assignment: list[int], subgraphs: object) -> Layout:
    if not _is_list(subgraphs):
        raise _mistake(f"gave a {type(subgraphs).__name__} as subgraphs. Give a list of lists of node names.")
    assert isinstance(subgraphs, Sequence)
    done = [False] * len(assignment)
    layout = []
    for position, names in enumerate(subgraphs):
        if not _is_list(names) or not names:
            raise _mistake(f"gave subgraph {position} no list of node names. Each needs at least one.")
        nodes = [_next_node(problem, name, position, done) for name in names]
        if any(assignment[node] != assignment[nodes[0]] for node in nodes):
            raise _mistake(f"put nodes of several instances in subgraph {position}. Split it.")
        layout.append(Subgraph(assignment[nodes[0]], nodes))
    if not all(done):
        missing = [node.name for node, is_done in zip(problem.nodes, done, strict=True) if not is_done]
        raise _mistake(f"left {listed(missing)} out of its subgraphs. List every node once.")
    return layout


def _next_node(problem: IndexedProblem, name: object, position: int, done: list[bool]) -> int:
    node = problem.node_index.get(name) if isinstance(name, str) else None
    if node is None:
        raise _mistake(f"listed {quoted(str(name))} in subgraph {position}, which is no node's name.")
    if done[node]:
        raise _mistake(f"listed node {quoted(str(name))} twice. List every node once.")
    for before in problem.topology.predecessors[node]:
        if not done[before]:
            needed = quoted(problem.nodes[before].name)
            raise _mistake(f"listed node {quoted(str(name))} before {needed}, which it reads. Use an order that runs.")
    done[node] = True
    return node


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
