"""Pins: PATTERN=DEVICE, where the pattern is a node's name, an operator, or a glob over names."""

import fnmatch
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.modelgraph.graph import Graph
from partita.planning.inputs.instances import Instance

_BY_NAME, _BY_GLOB, _BY_OPERATOR = range(3)
_WILDCARD = re.compile(r"[*?\[]")
_MOST_WARNINGS = 10
_NAMES_COMPARED = 1000


@dataclass(frozen=True, slots=True)
class Pin:
    text: str
    instances: frozenset[int]


def instances_named(name: str, instances: Sequence[Instance]) -> frozenset[int]:
    return frozenset(index for index, each in enumerate(instances) if name in (each.name, each.device.name))


def apply_pins(
    graph: Graph, instances: Sequence[Instance], texts: Sequence[str]
) -> tuple[dict[int, list[Pin]], list[str]]:
    """Each pinned node's pins, and warnings of those that match none.

    The narrowest kind wins, so that `Conv=npu` can have exceptions: a name, then a glob, then an operator.
    """
    if not texts:
        return {}, []
    finder = _Finder(graph)
    targets: dict[str, frozenset[int]] = {}
    ranked: dict[int, dict[int, list[Pin]]] = {}
    idle = []
    for text in dict.fromkeys(texts):
        pattern, target = _parse(text)
        if target not in targets:
            targets[target] = _target(target, text, instances)
        rank, nodes = finder.matches(pattern)
        pin = Pin(text, targets[target])
        for position in nodes:
            ranked.setdefault(position, {}).setdefault(rank, []).append(pin)
        if not nodes:
            idle.append((text, pattern))
    warnings = [
        f"The pin {quoted(text)} matches no node.{finder.hint(pattern)}" for text, pattern in idle[:_MOST_WARNINGS]
    ]
    if len(idle) > _MOST_WARNINGS:
        warnings.append(f"{len(idle):,} pins match no node in all.")
    return {position: pins[min(pins)] for position, pins in ranked.items()}, warnings


def _parse(text: str) -> tuple[str, str]:
    pattern, _, target = (part.strip() for part in text.rpartition("="))
    if not pattern:
        message = f"Can't read the pin {quoted(text)}. Write it like conv_0=npu, Softmax=cpu or /encoder/*=npu:1."
        raise InputError("bad-option", message, "pin")
    return pattern, target


def _target(target: str, text: str, instances: Sequence[Instance]) -> frozenset[int]:
    chosen = instances_named(target, instances)
    if not chosen:
        names = [name for each in instances for name in (each.name, each.device.name)]
        hint = did_you_mean(target, names) or " Use a name from the devices file."
        raise InputError("bad-option", f"The pin {quoted(text)} names no device.{hint}", "pin")
    return chosen


class _Finder:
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
        if pattern in self._removed:
            return f" That node is {self._removed[pattern]}."
        place = bisect_left(self._names, pattern)
        near = self._names[max(0, place - _NAMES_COMPARED // 2) :][:_NAMES_COMPARED]
        return did_you_mean(pattern.removeprefix("op:"), [*self._by_operator, *near])
