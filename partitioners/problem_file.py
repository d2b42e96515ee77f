"""`problem.json` in a bundle: all that planning knew, so that a plan can be explained without its model."""

import json
from dataclasses import MISSING, fields
from typing import Any

from pydantic import ValidationError

from devices.costs import DeviceCosts
from devices.spec import DeviceList, Link
from modelgraph.errors import InputError
from modelgraph.graph import Graph, Member, Node, Tensor
from partitioners.options import PlanOptions
from partitioners.problem import Problem

PROBLEM_FILE = "problem.json"
FORMAT_VERSION = 1


def dump_problem(problem: Problem) -> bytes:
    """Tensors stand once, in a table that nodes point into. Fields at their default are left out."""
    table: dict[Tensor, int] = {}

    def number(tensor: Tensor | None) -> int | None:
        return None if tensor is None else table.setdefault(tensor, len(table))

    def dump_node(node: Node) -> dict[str, Any]:
        data = _set_fields(node)
        for key in ("operands", "results"):
            if key in data:
                data[key] = [number(tensor) for tensor in data[key]]
        if node.body:
            data["body"] = [dump_node(inner) for inner in node.body]
        if node.members:
            data["members"] = [(member.name, member.op) for member in node.members]
        return data

    graph = _set_fields(problem.graph)
    graph["tensors"] = [number(tensor) for tensor in problem.graph.tensors.values()]
    graph["nodes"] = [dump_node(node) for node in problem.nodes]
    document = {
        "format_version": FORMAT_VERSION,
        "devices": problem.devices.model_dump(mode="json", exclude_defaults=True),
        "options": problem.options.model_dump(mode="json", include=set(PlanOptions.model_fields)),
        "costs": [{**_set_fields(cost), "link": cost.link and cost.link.model_dump()} for cost in problem.costs],
        "graph": graph,
        "tensors": [_set_fields(tensor) for tensor in table],
    }
    return json.dumps(document, separators=(",", ":"), default=dict).encode()


def load_problem(data: bytes) -> Problem:
    try:
        document = json.loads(data)
        if document["format_version"] > FORMAT_VERSION:
            message = f"The bundle's {PROBLEM_FILE} is from a later release of Partita. Upgrade to read it."
            raise InputError("newer-format", message, "bundle")
        costs = [
            DeviceCosts(**{**_frozen(cost), "link": cost["link"] and Link(**cost["link"])})
            for cost in document["costs"]
        ]
        devices = DeviceList.model_validate(document["devices"])
        return Problem(_load_graph(document), devices, costs, PlanOptions.model_validate(document["options"]))
    except (ValidationError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        message = f"The bundle's {PROBLEM_FILE} is damaged. Make the bundle again with `partita partition`."
        raise InputError("damaged-bundle", message, "bundle") from None


def _load_graph(document: dict[str, Any]) -> Graph:
    table = [Tensor(**_frozen(tensor)) for tensor in document["tensors"]]

    def load_node(data: dict[str, Any]) -> Node:
        values = _frozen(data)
        for key in ("operands", "results"):
            values[key] = tuple(None if number is None else table[number] for number in data.get(key, ()))
        values["attributes"] = _frozen(data.get("attributes", {}))
        values["body"] = tuple(load_node(inner) for inner in data.get("body", ()))
        values["members"] = tuple(Member(*member) for member in data.get("members", ()))
        return Node(**values)

    data = document["graph"]
    values = {**_frozen(data), "input_tree": data["input_tree"], "output_tree": data["output_tree"]}
    values["nodes"] = tuple(load_node(node) for node in data["nodes"])
    values["tensors"] = {table[number].name: table[number] for number in data["tensors"]}
    return Graph(**values)


_DEFAULTS = {
    kind: [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in fields(kind)
    ]
    for kind in (Graph, Node, Tensor, DeviceCosts)
}


def _set_fields(record: Graph | Node | Tensor | DeviceCosts) -> dict[str, Any]:
    return {name: value for name, default in _DEFAULTS[type(record)] if (value := getattr(record, name)) != default}


def _frozen(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
