"""Pins: PATTERN=DEVICE, where the pattern is a node's name, an operator, or a glob over names."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from modelgraph.errors import InputError, did_you_mean, quoted
from modelgraph.graph import Graph
from partitioners.instances import Instance

_BY_NAME, _BY_GLOB, _BY_OPERATOR = range(3)


@dataclass(frozen=True, slots=True)
class Pin:
    text: str
    instances: frozenset[int]


def instances_named(name: str, instances: Sequence[Instance]) -> frozenset[int]:
    return frozenset(index for index, each in enumerate(instances) if name in (each.name, each.device.name))


def apply_pins(
    graph: Graph, instances: Sequence[Instance], texts: Sequence[str]
) -> tuple[dict[int, list[Pin]], list[str]]:
    """Each pinned node's pins, and a warning for each pin that matches nothing.

    The narrowest kind wins, so that `Conv=npu` can have exceptions: a name, then a glob, then an operator.
    """
    if not texts:
        return {}, []
    by_name: dict[str, list[int]] = {}
    by_operator: dict[str, list[int]] = {}
    for position, node in enumerate(graph.nodes):
        by_operator.setdefault(node.op, []).append(position)
        for name in node.user_names:
            by_name.setdefault(name, []).append(position)
    ranked: dict[int, dict[int, list[Pin]]] = {}
    warnings = []
    for text in texts:
        pattern, pin = _parse(text, instances)
        rank, nodes = _matches(pattern, by_name, by_operator)
        for position in nodes:
            ranked.setdefault(position, {}).setdefault(rank, []).append(pin)
        if not nodes:
            gone = graph.removed_nodes.get(pattern)
            hint = f" That node is {gone}." if gone else did_you_mean(pattern, [*by_operator, *list(by_name)[:5000]])
            warnings.append(f"The pin {quoted(text)} matches no node.{hint}")
    return {position: pins[min(pins)] for position, pins in ranked.items()}, warnings


def _parse(text: str, instances: Sequence[Instance]) -> tuple[str, Pin]:
    pattern, _, target = (part.strip() for part in text.rpartition("="))
    if not pattern:
        message = f"Can't read the pin {quoted(text)}. Write it like conv_0=npu, Softmax=cpu or /encoder/*=npu:1."
        raise InputError("bad-option", message, "pin")
    chosen = instances_named(target, instances)
    if not chosen:
        names = [name for each in instances for name in (each.name, each.device.name)]
        hint = did_you_mean(target, names) or " Use a name from the devices file."
        raise InputError("bad-option", f"The pin {quoted(text)} names no device.{hint}", "pin")
    return pattern, Pin(text, chosen)


def _matches(pattern: str, by_name: dict[str, list[int]], by_operator: dict[str, list[int]]) -> tuple[int, list[int]]:
    operator = pattern.removeprefix("op:")
    # Exporters name a node after its operator, so `op:` says that all of that type are meant.
    if pattern in by_name:
        return _BY_NAME, by_name[pattern]
    if operator in by_operator:
        return _BY_OPERATOR, by_operator[operator]
    glob = re.compile(fnmatch.translate(pattern))
    return _BY_GLOB, [position for name, nodes in by_name.items() if glob.match(name) for position in nodes]
