"""Finds the nodes that each pin matches: by a node's name, by an operator, or by a glob over names."""

import fnmatch
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.modelgraph.graph import Graph
from partita.planning.inputs.instances import Instance
from partita.planning.inputs.plan_options import Pin

_BY_NAME, _BY_GLOB, _BY_OPERATOR = range(3)
_WILDCARD = re.compile(r"[*?\[]")
_MOST_WARNINGS = 10
# How many names a misspelt pattern is compared with. More would find a few more hints, and slow down a large model.
_NAMES_COMPARED = 1000


@dataclass(frozen=True, slots=True)
class ResolvedPin:
    """A pin, with the positions of the instances that its device stands for."""

    pin: Pin
    instances: frozenset[int]


def instances_named(name: str, instances: Sequence[Instance]) -> frozenset[int]:
    return frozenset(index for index, each in enumerate(instances) if name in (each.name, each.device.name))


def apply_pins(
    graph: Graph, instances: Sequence[Instance], pins: Sequence[Pin]
) -> tuple[dict[int, list[ResolvedPin]], list[str]]:
    """The pins of each pinned node, by its position, and warnings about the pins that match no node.

    The narrowest kind wins, so that `Conv=npu` can have exceptions: a name, then a glob, then an operator.
    """
    if not pins:
        return {}, []
    finder = _NodeFinder(graph)
    targets: dict[str, frozenset[int]] = {}
    ranked: dict[int, dict[int, list[ResolvedPin]]] = {}
    unmatched = []
    for pin in dict.fromkeys(pins):
        if pin.device not in targets:
            targets[pin.device] = _instances_of(pin, instances)
        rank, nodes = finder.matches(pin.pattern)
        resolved = ResolvedPin(pin, targets[pin.device])
        for position in nodes:
            ranked.setdefault(position, {}).setdefault(rank, []).append(resolved)
        if not nodes:
            unmatched.append(pin)
    warnings = [
        f"The pin {quoted(str(pin))} matches no node.{finder.hint(pin.pattern)}" for pin in unmatched[:_MOST_WARNINGS]
    ]
    if len(unmatched) > _MOST_WARNINGS:
        warnings.append(f"{len(unmatched):,} pins match no node in all.")
    return {position: by_rank[min(by_rank)] for position, by_rank in ranked.items()}, warnings


def _instances_of(pin: Pin, instances: Sequence[Instance]) -> frozenset[int]:
    chosen = instances_named(pin.device, instances)
    if not chosen:
        names = [name for each in instances for name in (each.name, each.device.name)]
        hint = did_you_mean(pin.device, names) or " Use a name from the devices file."
        raise InputError("bad-option", f"The pin {quoted(str(pin))} names no device.{hint}", "pin")
    return chosen


class _NodeFinder:
    def __init__(self, graph: Graph) -> None:
        self._removed = graph.removed_nodes
        self._by_name: dict[str, list[int]] = {}
        self._by_operator: dict[str, list[int]] = {}
        for position, node in enumerate(graph.nodes):
            for op in node.computed_ops:
                self._by_operator.setdefault(op, []).append(position)
            for name in node.user_names:
                self._by_name.setdefault(name, []).append(position)
        self._names = sorted(self._by_name)

    def matches(self, pattern: str) -> tuple[int, list[int]]:
        """The kind of match, of which the lowest wins, and the positions of the matching nodes."""
        if pattern in self._by_name:
            return _BY_NAME, self._by_name[pattern]
        # Exporters name a node after its operator, so `op:` says that all of that type are meant.
        operator = pattern.removeprefix("op:")
        if operator in self._by_operator:
            return _BY_OPERATOR, self._by_operator[operator]
        if operator != pattern:
            operators = [name for name in self._by_operator if fnmatch.fnmatchcase(name, operator)]
            return _BY_OPERATOR, [position for name in operators for position in self._by_operator[name]]
        start, *wild = _WILDCARD.split(pattern, 1)
        if not wild:
            return _BY_GLOB, []
        # Only the names that start as the glob does are tried, so a pin for each layer stays linear.
        first = bisect_left(self._names, start)
        last = bisect_right(self._names, start, first, key=lambda name: name[: len(start)])
        names = filter(re.compile(fnmatch.translate(pattern)).match, self._names[first:last])
        return _BY_GLOB, [position for name in names for position in self._by_name[name]]

    def hint(self, pattern: str) -> str:
        """A sentence, with a leading space, on why the pattern matches nothing. It may be empty."""
        if pattern in self._removed:
            return f" That node is {self._removed[pattern]}."
        place = bisect_left(self._names, pattern)
        near = self._names[max(0, place - _NAMES_COMPARED // 2) :][:_NAMES_COMPARED]
        return did_you_mean(pattern.removeprefix("op:"), [*self._by_operator, *near])
