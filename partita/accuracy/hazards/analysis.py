"""Finds the nodes that never go to a device that narrows. It looks only at the graph, in time linear in its size."""

from collections.abc import Iterable, Iterator

from partita.accuracy.hazards.angles import large_angles
from partita.accuracy.hazards.bounds import WHOLE_FLOATS, Bounds
from partita.accuracy.hazards.dataflow import Dataflow, Flag
from partita.accuracy.hazards.decisions import Decisions
from partita.accuracy.hazards.wide_integers import large_remainders, wide_floats, wide_integers
from partita.devices.findings import Finding, FindingCause
from partita.devices.number_types import narrowed_types
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.random_operators import may_be_random


def hazards(model: OnnxModel, computes_in: Iterable[str]) -> dict[str, Finding]:
    """Return the planning nodes that such a device must not run, in running order, each with the reason.

    A node is listed too for what is in its bodies, in the function that it calls or in its quantized unit.
    """
    narrowed = narrowed_types(computes_in)
    if not narrowed:
        return {}
    flow = Dataflow(model)
    bounds = Bounds(flow)
    flags: list[tuple[FindingCause, Iterable[Flag]]] = [("random", _random_operators(flow))]
    if "int32" in narrowed:
        flags.append(("wide-integers", wide_integers(flow, bounds)))
    for float_type in WHOLE_FLOATS.keys() & narrowed:
        found = Decisions(flow, bounds, WHOLE_FLOATS[float_type])
        flags.insert(1, ("decision", found.flags()))
        flags.append(("overflow", wide_floats(flow, bounds, found.from_integers)))
        flags.append(("rounding", large_remainders(flow, bounds, WHOLE_FLOATS[float_type])))
        flags.append(("rounding", large_angles(flow, bounds, found.from_integers, WHOLE_FLOATS[float_type])))
    planning_nodes = _planning_nodes(model.graph)
    findings: dict[str | None, Finding] = {}
    for cause, flagged in flags:
        for operation, value in flagged:
            if (name := planning_nodes.get(operation.owner)) not in findings:
                findings[name] = Finding(cause=cause, tensor=value.name)
    return {node.name: findings[node.name] for node in model.graph.nodes if node.name in findings}


def _random_operators(flow: Dataflow) -> Iterator[Flag]:
    for operation in flow.operations:
        known = [value.info.numbers if value else None for value in operation.inputs]
        if operation.op == operation.node.op and may_be_random(operation.node.proto, known):
            yield from ((operation, value) for value in operation.writes)


def _planning_nodes(graph: Graph) -> dict[str, str]:
    """Return the planning node of each ONNX node. A DequantizeLinear has none in a unit, where it is only a copy."""
    members = {member.name: node.name for node in graph.nodes for member in node.members if member.op not in DEQUANTIZE}
    return members | {node.name: node.name for node in graph.nodes}
