"""`problem.json` in a bundle: all that planning knew, so that a plan can be explained without its model.

It is written in format 1, which every release reads, unless its devices or options hold something that format 1
lacks. Format 2 differs only in that it may hold any device field or option, in the form that a request gives it.
So a new option or field needs no new format, and a release that doesn't know it asks for an upgrade.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import BaseModel

from partita.basics.errors import InputError, listed
from partita.basics.options.declaration import declared_options
from partita.basics.options.parsing import options_json, parse_options
from partita.basics.validation import validated
from partita.bundles.problem_schema import (
    StoredCosts,
    StoredGraph,
    StoredNode,
    StoredOptions,
    StoredProblem,
    StoredProblem1,
    StoredProblem2,
    StoredTensor,
)
from partita.devices.costs import DeviceCosts
from partita.devices.spec import DeviceList, Link
from partita.devices.stored_devices import StoredDeviceList, StoredLink
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.graph import Graph, Member, Node, Tensor
from partita.planning.inputs.candidates import FASTER_TO_MOVE
from partita.planning.inputs.plan_options import PlanOptions, StatePair
from partita.planning.plan import Plan, PlannedState
from partita.planning.problem import Problem

PROBLEM_FILE = "problem.json"
FORMAT_VERSION = 2
"""The newest format that this release reads."""
_NODE_LISTS = ("nodes", "weight_nodes")


def problem_file_of(plan: Plan) -> str:
    """The name of the plan's `problem.json`, which is that of its first variant if it has variants."""
    return plan.variant.file_prefix + PROBLEM_FILE


def dump_problem(problem: Problem) -> bytes:
    table: dict[Tensor, int] = {}

    def numbers(tensors: Any) -> tuple[int | None, ...]:
        return tuple([None if tensor is None else table.setdefault(tensor, len(table)) for tensor in tensors])

    def stored_node(node: Node) -> dict[str, Any]:
        operands, results = numbers(node.operands), numbers(node.results)
        body, members = tuple(map(stored_node, node.body)), tuple((each.name, each.op) for each in node.members)
        return _stored(StoredNode, node, operands=operands, results=results, body=body, members=members)

    tensors = numbers(problem.graph.tensors.values())
    nodes = {key: tuple(map(stored_node, getattr(problem.graph, key))) for key in _NODE_LISTS}
    document = {
        **_settings_json(problem),
        "costs": [_stored(StoredCosts, cost, link=cost.link and StoredLink.of(cost.link)) for cost in problem.costs],
        "graph": _stored(StoredGraph, problem.graph, tensors=tensors, **nodes),
        "tensors": [_stored(StoredTensor, tensor) for tensor in table],
    }
    return json.dumps(document, separators=(",", ":"), default=dict, check_circular=False).encode()


def load_problem(data: bytes, state: Sequence[PlannedState] = (), cache: FixedCache | None = None) -> Problem:
    """`state` and `cache` are the plan's. `state` stands in for the option, since `auto` depends on the release."""
    try:
        document = json.loads(data)
        if document["format_version"] > FORMAT_VERSION:
            raise _newer_format("")
        stored = StoredProblem.model_validate(document).root
        devices, options = _settings_of(stored)
        if state:
            options = options | {"state": [StatePair(each.output, each.input) for each in state]}
        moving = frozenset(each.input for each in state if each.reason == FASTER_TO_MOVE)
        graph = replace(_graph_of(stored), cache=cache)
        return Problem(graph, devices, list(map(_costs_of, stored.costs)), options, moving=moving)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise _damaged() from None


def _settings_json(problem: Problem) -> dict[str, Any]:
    """The devices and the options, with the oldest format that can hold them."""
    devices = problem.devices.model_dump(mode="json", exclude_defaults=True)
    options = options_json(PlanOptions, problem.options)
    if StoredDeviceList.fits(devices) and StoredOptions.fits(options):
        return {"format_version": 1, "devices": devices, "options": StoredOptions(**options).model_dump()}
    return {"format_version": 2, "devices": devices, "options": options}


def _settings_of(stored: StoredProblem1 | StoredProblem2) -> tuple[DeviceList, PlanOptions]:
    if isinstance(stored, StoredProblem1):
        # What the file leaves out gets the defaults of its format, whatever today's are.
        devices, options = stored.devices.model_dump(), stored.options.model_dump()
    else:
        devices, options = stored.devices, stored.options
    if unknown := sorted(options.keys() - declared_options(PlanOptions).keys()):
        raise _newer_format(f" It uses options that this one lacks: {listed(unknown)}.")
    try:
        return validated(DeviceList, devices, "devices", "Its devices"), parse_options(PlanOptions, options)
    except InputError as error:
        # The file matched its checksum, so a value of format 2 that can't be read is a later release's.
        raise (_damaged() if stored.format_version == 1 else _newer_format(f" {error}")) from None


def _newer_format(details: str) -> InputError:
    message = f"The bundle's {PROBLEM_FILE} is from a later release of Partita. Upgrade to read it.{details}"
    return InputError("newer-format", message, "bundle")


def _damaged() -> InputError:
    message = f"The bundle's {PROBLEM_FILE} is damaged. Make the bundle again with `partita partition`."
    return InputError("damaged-bundle", message, "bundle")


def _costs_of(stored: StoredCosts) -> DeviceCosts:
    link = stored.link and Link(gb_per_s=stored.link.gb_per_s, latency_ms=stored.link.latency_ms)
    converted: dict[str, Any] = {"link": link}
    return DeviceCosts(**vars(stored) | converted)


def _graph_of(stored: StoredProblem1 | StoredProblem2) -> Graph:
    table = [Tensor(**vars(tensor)) for tensor in stored.tensors]

    def node_of(node: StoredNode) -> Node:
        operands, results = (tuple([n if n is None else table[n] for n in at]) for at in (node.operands, node.results))
        body, members = tuple(map(node_of, node.body)), tuple(Member(*member) for member in node.members)
        converted: dict[str, Any] = {"operands": operands, "results": results, "body": body, "members": members}
        return Node(**vars(node) | converted)

    tensors = {table[number].name: table[number] for number in stored.graph.tensors}
    converted: dict[str, Any] = {key: tuple(map(node_of, getattr(stored.graph, key))) for key in _NODE_LISTS}
    converted["tensors"] = tensors
    return Graph(**vars(stored.graph) | converted)


def _stored(schema: type[BaseModel], record: object, **converted: Any) -> dict[str, Any]:
    """The record's values for the schema's keys, without those at their defaults.

    It doesn't validate them, which would double the time for a large graph.
    """
    return {
        key: value
        for key, default in _defaults(schema)
        if (value := converted[key] if key in converted else getattr(record, key)) != default
    }


@cache
def _defaults(schema: type[BaseModel]) -> list[tuple[str, Any]]:
    return [(key, field.get_default(call_default_factory=True)) for key, field in schema.model_fields.items()]
