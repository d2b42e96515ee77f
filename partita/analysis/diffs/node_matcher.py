"""Finds the same nodes in two graphs, whatever they are called and in whatever order they are listed."""

from collections.abc import Hashable, Iterable, Sequence

from partita.planning.inputs.topology import NO_WRITER
from partita.planning.problem import Problem

_RADII = (16, 8, 4, 2, 1)
_MOST_SKIPPED = 4
_MOST_NEARBY = 64


def match_nodes(old: Problem, new: Problem) -> dict[int, int]:
    """For each node of `new` that `old` has too: its position there.

    Nodes get signatures by colour refinement (Weisfeiler and Leman, 1968): of all that is before them, all that is
    after them, and ever smaller neighbourhoods. One that is unique in both graphs makes a pair, and pairs spread along
    edges, stepping over inserted and removed nodes. That is O(N + E) for each signature. Names seed a second try,
    which wins unless it keeps fewer edges: a renumbered graph has the same names on other nodes.
    """
    labels: dict[Hashable, int] = {}
    sides = (_Side(old, labels), _Side(new, labels))
    by_name, by_structure = _Matcher(*sides), _Matcher(*sides)
    by_name.pair_namesakes()
    by_name.complete()
    by_structure.complete()
    return max(by_name, by_structure, key=_Matcher.kept).old_of


class _Side:
    def __init__(self, problem: Problem, labels: dict[Hashable, int]) -> None:
        topology = problem.topology
        self.names = [node.name for node in problem.nodes]
        self.neighbours = (topology.predecessors, topology.successors)

        def label(value: Hashable) -> int:
            return labels.setdefault(value, len(labels))

        self.ops = [label(node.op) for node in problem.nodes]
        self.forms = [
            label(
                (
                    node.op,
                    node.weight_bytes,
                    repr(sorted(node.attributes.items())),
                    *[tensor.shape if tensor and tensor.constant else None for tensor in node.operands],
                )
            )
            for node in problem.nodes
        ]
        outputs = {name: index for index, name in enumerate(problem.graph.outputs)}
        before: list[int] = []
        for node, tensors in enumerate(topology.reads):
            # A model input's number is its index.
            sources = [
                each if topology.writer[each] == NO_WRITER else before[topology.writer[each]] for each in tensors
            ]
            before.append(hash((self.forms[node], *sources)))
        after = [0] * len(before)
        slots: list[list[int]] = [[] for _ in before]
        uses = [[outputs[name] for name in node.outputs if name in outputs] for node in problem.nodes]
        for node in reversed(range(len(before))):
            after[node] = hash((self.forms[node], *sorted(uses[node])))
            for slot, tensor in enumerate(topology.reads[node]):
                if topology.writer[tensor] != NO_WRITER:
                    uses[topology.writer[tensor]].append(hash((after[node], slot)))
                    slots[topology.writer[tensor]].append(slot)
        # Which operand a node feeds tells a query from a key.
        roles = [hash((form, *sorted(fed))) for form, fed in zip(self.forms, slots, strict=True)]
        both = [hash(pair) for pair in zip(before, after, strict=True)]
        self.signatures = [both, before, after, *self._neighbourhoods(roles)]
        """The most telling first."""

    def _neighbourhoods(self, colours: list[int]) -> list[list[int]]:
        found = [colours]
        for radius in range(1, max(_RADII) + 1):
            colours = [
                hash((own, *sorted([colours[each] for each in before]), 0, *sorted([colours[each] for each in after])))
                for own, before, after in zip(colours, *self.neighbours, strict=True)
            ]
            if radius in _RADII:
                found.append(colours)
        return found[::-1]


class _Matcher:
    def __init__(self, old: _Side, new: _Side) -> None:
        self._old, self._new = old, new
        self.old_of: dict[int, int] = {}
        self._new_of: dict[int, int] = {}
        self._pairs: list[tuple[int, int]] = []
        self._spread_to = [0] * (_MOST_SKIPPED + 1)
        self._wide = list(zip(old.signatures, new.signatures, strict=True))
        self._all = [*self._wide, (old.forms, new.forms), (old.ops, new.ops)]

    def kept(self) -> tuple[int, int]:
        """How many edges both graphs have between pairs, and how many pairs are alike in form."""
        edges = 0
        for old, new in self._pairs:
            sources = {self.old_of[each] for each in _paired_before(new, self._new, self.old_of)}
            edges += len(sources & _paired_before(old, self._old, self._new_of))
        return edges, sum(self._old.forms[old] == self._new.forms[new] for old, new in self._pairs)

    def pair_namesakes(self) -> None:
        positions = {name: position for position, name in enumerate(self._old.names)}
        for new, name in enumerate(self._new.names):
            if name in positions and self._old.ops[positions[name]] == self._new.ops[new]:
                self._pair(positions[name], new)

    def complete(self) -> None:
        olds, news = range(len(self._old.names)), range(len(self._new.names))
        for level in self._wide[:3]:
            self._pair_among(olds, news, [level], ties=False)
        # What neighbours say counts for more than a likeness far away.
        for ties in (False, True):
            for level in self._wide[:-2] if self._pairs else self._all[:-1]:
                self._spread()
                self._pair_among(olds, news, [level], ties=ties)
        self._spread()

    def _pair(self, old: int, new: int) -> None:
        self.old_of[new], self._new_of[old] = old, new
        self._pairs.append((old, new))

    def _pair_among(
        self, olds: Iterable[int], news: Iterable[int], levels: Sequence[tuple[list[int], list[int]]], ties: bool
    ) -> None:
        """With `ties`, nodes that nothing tells apart pair in running order."""
        for old_signatures, new_signatures in levels:
            alike: dict[int, tuple[list[int], list[int]]] = {}
            for old in olds:
                if old not in self._new_of:
                    alike.setdefault(old_signatures[old], ([], []))[0].append(old)
            for new in news if alike else ():
                if new not in self.old_of and new_signatures[new] in alike:
                    alike[new_signatures[new]][1].append(new)
            for left, right in alike.values():
                if ties or len(left) == len(right) == 1:
                    for old, new in zip(sorted(left), sorted(right), strict=False):
                        self._pair(old, new)

    def _spread(self) -> None:
        """Pair the unpaired neighbours of each pair. Look further only when nothing nearer is left."""
        while len(self._pairs) < min(len(self._old.names), len(self._new.names)):
            skipped = next((at for at, done in enumerate(self._spread_to) if done < len(self._pairs)), None)
            if skipped is None:
                return
            old, new = self._pairs[self._spread_to[skipped]]
            self._spread_to[skipped] += 1
            for old_edges, new_edges in zip(self._old.neighbours, self._new.neighbours, strict=True):
                olds = _nearby(old, old_edges, self._new_of, skipped)
                if olds and (news := _nearby(new, new_edges, self.old_of, skipped)):
                    self._pair_among(olds, news, self._all, ties=False)
                    self._pair_among(olds, news, self._all if skipped else self._all[:1], ties=True)


def _paired_before(node: int, side: _Side, paired: dict[int, int]) -> set[int]:
    """The paired nodes that feed it, directly or through a few unpaired ones."""
    edges = side.neighbours[0]
    between = _nearby(node, edges, paired, _MOST_SKIPPED)[:_MOST_NEARBY]
    return {each for near in (node, *between) for each in edges[near] if each in paired}


def _nearby(node: int, edges: list[list[int]], paired: dict[int, int], skipped: int) -> list[int]:
    """The unpaired nodes in one direction, with at most `skipped` others, unpaired too, on the way."""
    front = [each for each in edges[node] if each not in paired]
    found = dict.fromkeys(front)
    for _ in range(skipped):
        further = (each for near in front[:_MOST_NEARBY] for each in edges[near][:_MOST_NEARBY])
        front = list(dict.fromkeys(each for each in further if each not in paired and each not in found))
        found.update(dict.fromkeys(front))
    return list(found)
