"""Warnings about names in the devices file and the graph that were meant to match, and don't."""

from collections.abc import Iterator

from partita.basics.errors import did_you_mean, listed, printable, quoted
from partita.basics.quantities import counted
from partita.devices.spec import Device
from partita.planning.problem import Problem

_NAMES_COMPARED = 2000
"""Looking for a near miss among more names would take longer than planning."""


def mismatched_names(problem: Problem) -> Iterator[str]:
    yield from _cost_keys(problem)
    yield from _node_names(problem)
    # An ONNX model's operators were checked against ONNX's own names.
    if not problem.graph.runnable:
        operators = dict.fromkeys(node.op for node in problem.nodes)
        for device in problem.devices.devices:
            yield from _letter_case(device, operators)


def _cost_keys(problem: Problem) -> Iterator[str]:
    """A time for a device that isn't listed is fine, unless one that may run the node has none."""
    names = {device.name for device in problem.devices.devices}
    devices = {allowed: {problem.instances[each].device.name for each in allowed} for allowed in set(problem.allowed)}
    suspect = [
        (node.name, node.cost_ms.keys() - names, untimed)
        for node, allowed in zip(problem.nodes, problem.allowed, strict=True)
        if node.cost_ms and not names.issuperset(node.cost_ms) and (untimed := devices[allowed] - node.cost_ms.keys())
    ]
    if suspect:
        unknown = sorted({key for _, keys, _ in suspect for key in keys})
        lacking = sorted({name for _, _, untimed in suspect for name in untimed})
        yield (
            f"For {counted(len(suspect), 'node')}, such as {quoted(suspect[0][0])}, cost_ms has times for "
            f"{listed(unknown)} and none for {listed(lacking)}, where 1 ms is assumed."
            f"{did_you_mean(unknown[0], lacking)}"
        )


def _node_names(problem: Problem) -> Iterator[str]:
    wanted = dict.fromkeys(name for device in problem.devices.devices for name in device.nodes)
    if not wanted:
        return
    known = dict.fromkeys(name for node in problem.nodes for each in (node, *node.body) for name in each.user_names)
    removed = problem.graph.removed_nodes
    if unknown := [name for name in wanted if name not in known and name not in removed]:
        hint = did_you_mean(unknown[0], list(known)[:_NAMES_COMPARED])
        yield f"The devices file lists {listed(unknown)} under nodes, which the model doesn't have.{hint}"


def _letter_case(device: Device, operators: dict[str, None]) -> Iterator[str]:
    named = dict.fromkeys(device.named_operators)
    unmet = {name.casefold(): name for name in named if name not in operators}
    if near := [op for op in operators if op not in named and op.casefold() in unmet]:
        yield (
            f"{printable(device.name)} lists {listed([unmet[op.casefold()] for op in near])}, and the graph has "
            f"{listed(near)}. Letter case counts."
        )
