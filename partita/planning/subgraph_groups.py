"""Groups any assignment of nodes to instances into few subgraphs with no cycle between them."""

import heapq
from collections.abc import Sequence

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import Topology
from partita.planning.layout import Layout, Subgraph, homes_of


def group(problem: IndexedProblem, assignment: Sequence[int]) -> Layout:
    """Let the instances take turns, each running all that it can: O(N + E).

    A turn is a subgraph, so their order runs. With two instances, after k turns each has run a superset of what any
    other grouping has run in k, so it is enough to choose who starts to get the fewest subgraphs on the
    accelerator. With more, the problem is NP-hard (it holds shortest common supersequence), and the
    turn goes to the instance with the most changes of instance still ahead of it.
    """
    used = set(assignment)
    if len(used) <= 1:
        return [Subgraph(instance, range(len(assignment))) for instance in used]
    topology = problem.topology
    ahead = _changes_ahead(topology, assignment)
    if len(used) == 2:
        return _with_constants_sunk(topology, _alternate(topology, assignment, ahead, *sorted(used)))
    fallbacks = {instance for instance in used if problem.instances[instance].is_fallback} or {max(used)}
    options = [_take_turns(topology, assignment, ahead, set())]
    if len(fallbacks) < len(used):
        options.append(_take_turns(topology, assignment, ahead, fallbacks))
    best = min(options, key=lambda option: (sum(instance not in fallbacks for instance, _ in option), len(option)))
    return _with_constants_sunk(topology, best)


def _alternate(topology: Topology, assignment: Sequence[int], ahead: list[int], one: int, other: int) -> list[Subgraph]:
    """Two instances' turns, with the fewest on `one`, and then the fewest in all."""
    most = max(ahead)
    urgent = {instance for instance, changes in zip(assignment, ahead, strict=True) if changes == most}
    # If both have the most changes ahead, there is a turn to spare. Where turns are odd in number, the starter gets it.
    order = (other, one) if one not in urgent or (other in urgent and most % 2) else (one, other)
    members: list[list[int]] = [[] for _ in range(most + len(urgent))]
    turns: list[int] = []
    for node, predecessors in enumerate(topology.predecessors):
        turn = 0
        for before in predecessors:
            if turns[before] > turn:
                turn = turns[before]
        if order[turn & 1] != assignment[node]:
            turn += 1
        turns.append(turn)
        members[turn].append(node)
    return [Subgraph(order[turn & 1], nodes) for turn, nodes in enumerate(members)]


def _changes_ahead(topology: Topology, assignment: Sequence[int]) -> list[int]:
    """For each node, the most changes of instance on a path from it."""
    ahead = [0] * len(assignment)
    for node in reversed(range(len(assignment))):
        instance, changes = assignment[node], ahead[node]
        for before in topology.predecessors[node]:
            through = changes if assignment[before] == instance else changes + 1
            if through > ahead[before]:
                ahead[before] = through
    return ahead


def _take_turns(topology: Topology, assignment: Sequence[int], ahead: list[int], eager: set[int]) -> list[Subgraph]:
    """The turns of any number of instances, the most urgent first. `eager` ones take a turn whenever they can."""
    successors = topology.successors
    waiting = [len(before) for before in topology.predecessors]
    ready: dict[int, list[int]] = {}
    urgent: list[tuple[bool, int, int, int]] = []
    taken = [False] * len(assignment)

    def offer(node: int) -> None:
        instance = assignment[node]
        ready.setdefault(instance, []).append(node)
        heapq.heappush(urgent, (instance not in eager, -ahead[node], instance, node))

    for node, count in enumerate(waiting):
        if not count:
            offer(node)
    layout = []
    while ready:
        *_, instance, first = heapq.heappop(urgent)
        if taken[first]:
            continue
        nodes = ready.pop(instance)
        for node in nodes:  # grows as nodes become ready
            taken[node] = True
            for after in successors[node]:
                waiting[after] -= 1
                if not waiting[after]:
                    if assignment[after] == instance:
                        nodes.append(after)
                    else:
                        offer(after)
        layout.append(Subgraph(instance, sorted(nodes)))
    return layout


def _with_constants_sunk(topology: Topology, layout: list[Subgraph]) -> Layout:
    """Move nodes that no input leads to, as in a JSON graph or after a random operator, to their first reader."""
    if all(topology.reads):
        return layout
    constant: dict[int, None] = {}
    for node, tensors in enumerate(topology.reads):
        if not tensors or (
            topology.writer[tensors[0]] in constant and all(topology.writer[t] in constant for t in tensors)
        ):
            constant[node] = None
    home = homes_of(layout)
    for node in reversed(constant):
        first_reader = min((home[after] for after in topology.successors[node]), default=home[node])
        if layout[first_reader].instance == layout[home[node]].instance:
            home[node] = first_reader
    members: list[list[int]] = [[] for _ in layout]
    for node, position in enumerate(home):
        members[position].append(node)
    sunk: list[Subgraph] = []
    for (instance, _), kept in zip(layout, members, strict=True):
        if kept and sunk and sunk[-1].instance == instance:
            sunk[-1] = Subgraph(instance, sorted([*sunk[-1].nodes, *kept]))
        elif kept:
            sunk.append(Subgraph(instance, kept))
    return sunk
