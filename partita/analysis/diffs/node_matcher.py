"""Finds the same nodes in two graphs, whatever they are called and in whatever order they are listed."""

from collections.abc import Hashable, Iterable, Sequence

from partita.planning.inputs.topology import NO_WRITER
from partita.planning.problem import Problem

# The sizes of neighbourhood, in edges, that give a signature each. A larger one tells repeated layers apart, but any
# change within it spoils the match, and each step of radius costs a pass over the graph.
_RADII = (16, 8, 4, 2, 1)
# How many inserted or removed nodes in a row a match can spread across. More bridges larger edits, and pairs more nodes
# that are unrelated.
_MAX_SKIPPED = 4
# How many nodes are followed at each of those steps. More finds pairs beyond very wide fans, at a quadratic cost.
_MAX_NEARBY = 64


def match_nodes(old: Problem, new: Problem) -> dict[int, int]:
    """Maps the position of each node in `new` to that of the same node in `old`, for the nodes that both have.

    Each node gets several signatures by colour refinement (Weisfeiler and Leman, 1968): hashes of everything before it,
    of everything after it, and of ever smaller neighbourhoods. A signature that only one node has in each graph pairs
    those two. Pairs then spread along the edges to their unpaired neighbours, stepping over inserted and removed nodes.
    Computing and comparing one signature takes O(N + E), apart from sorting each node's neighbours.

    This is done twice, once starting from the nodes that have the same name. The result that keeps more edges wins, and
    names win a tie. They can't simply be trusted, since a renumbered graph has the same names on other nodes.
    """
    labels: dict[Hashable, int] = {}
    graphs = (_GraphSignatures(old, labels), _GraphSignatures(new, labels))
    by_name, by_structure = _Matcher(*graphs), _Matcher(*graphs)
    by_name.pair_by_name()
    by_name.complete()
    by_structure.complete()
    return max(by_name, by_structure, key=_Matcher.score).old_of


class _GraphSignatures:
    """The signatures of one graph's nodes. Both graphs share `labels`, so that equal things get equal numbers."""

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
        """A label for each node by itself: its operator, its attributes and the sizes of its weights."""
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
        """For each kind of signature, that of each node. The kinds that tell most nodes apart come first."""

    def _neighbourhoods(self, colours: list[int]) -> list[list[int]]:
        """Refines the colours once for each step of radius, and returns those at `_RADII` and at 0, widest first."""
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
    """One attempt at pairing the nodes of two graphs.

    A level is one kind of signature, in the old and the new graph.
    """

    def __init__(self, old: _GraphSignatures, new: _GraphSignatures) -> None:
        self._old, self._new = old, new
        self.old_of: dict[int, int] = {}
        self._new_of: dict[int, int] = {}
        self._pairs: list[tuple[int, int]] = []
        self._spread_progress = [0] * (_MAX_SKIPPED + 1)
        """For each number of skipped nodes, how many of `_pairs` have been spread from."""
        self._structural_levels = list(zip(old.signatures, new.signatures, strict=True))
        self._all_levels = [*self._structural_levels, (old.forms, new.forms), (old.ops, new.ops)]

    def score(self) -> tuple[int, int]:
        """How many edges between paired nodes both graphs have, and then how many pairs have the same form."""
        edges = 0
        for old, new in self._pairs:
            sources = {self.old_of[each] for each in _paired_predecessors(new, self._new, self.old_of)}
            edges += len(sources & _paired_predecessors(old, self._old, self._new_of))
        return edges, sum(self._old.forms[old] == self._new.forms[new] for old, new in self._pairs)

    def pair_by_name(self) -> None:
        positions = {name: position for position, name in enumerate(self._old.names)}
        for new, name in enumerate(self._new.names):
            if name in positions and self._old.ops[positions[name]] == self._new.ops[new]:
                self._pair(positions[name], new)

    def complete(self) -> None:
        """Pairs all the nodes that it can, going from the surest evidence to the weakest."""
        olds, news = range(len(self._old.names)), range(len(self._new.names))
        for level in self._structural_levels[:3]:
            self._pair_among(olds, news, [level], ties=False)
        # Spread before each weaker level, since being next to a pair is better evidence than a likeness far away.
        for ties in (False, True):
            for level in self._structural_levels[:-2] if self._pairs else self._all_levels[:-1]:
                self._spread()
                self._pair_among(olds, news, [level], ties=ties)
        self._spread()

    def _pair(self, old: int, new: int) -> None:
        self.old_of[new], self._new_of[old] = old, new
        self._pairs.append((old, new))

    def _pair_among(
        self, olds: Iterable[int], news: Iterable[int], levels: Sequence[tuple[list[int], list[int]]], ties: bool
    ) -> None:
        """Pairs the nodes whose signature is unique among `olds` and among `news`, at each level in turn.

        With `ties`, nodes that share a signature are paired too, in running order.
        """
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
        """Pairs the unpaired neighbours of each pair. It skips over nodes only when nothing nearer is left."""
        while len(self._pairs) < min(len(self._old.names), len(self._new.names)):
            skipped = next((at for at, done in enumerate(self._spread_progress) if done < len(self._pairs)), None)
            if skipped is None:
                return
            old, new = self._pairs[self._spread_progress[skipped]]
            self._spread_progress[skipped] += 1
            for old_edges, new_edges in zip(self._old.neighbours, self._new.neighbours, strict=True):
                olds = _nearby(old, old_edges, self._new_of, skipped)
                if olds and (news := _nearby(new, new_edges, self.old_of, skipped)):
                    self._pair_among(olds, news, self._all_levels, ties=False)
                    self._pair_among(olds, news, self._all_levels if skipped else self._all_levels[:1], ties=True)


def _paired_predecessors(node: int, graph: _GraphSignatures, paired: dict[int, int]) -> set[int]:
    """The paired nodes that feed `node`, directly or through a few unpaired ones."""
    edges = graph.neighbours[0]
    between = _nearby(node, edges, paired, _MAX_SKIPPED)[:_MAX_NEARBY]
    return {each for near in (node, *between) for each in edges[near] if each in paired}


def _nearby(node: int, edges: list[list[int]], paired: dict[int, int], skipped: int) -> list[int]:
    """The unpaired nodes that `edges` lead to from `node`, through at most `skipped` other unpaired nodes."""
    front = [each for each in edges[node] if each not in paired]
    found = dict.fromkeys(front)
    for _ in range(skipped):
        further = (each for near in front[:_MAX_NEARBY] for each in edges[near][:_MAX_NEARBY])
        front = list(dict.fromkeys(each for each in further if each not in paired and each not in found))
        found.update(dict.fromkeys(front))
    return list(found)
