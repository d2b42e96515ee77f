"""Reads `plan.json`, and refuses one that could not run."""

import json
from typing import Any

from partita.basics.errors import InputError, listed, quoted
from partita.basics.text_files import decode
from partita.basics.validation import validated
from partita.migrations.plan_file import migrate_plan
from partita.planning.plan import FORMAT_VERSION, Plan

PLAN_FILE = "plan.json"
MAX_PLAN_BYTES = 512 * 2**20
MAX_IN_FLIGHT = 65_536
_LONGEST_FILE_NAME = 255


def parse_plan(data: bytes, field: str) -> Plan:
    """The plan in `data`, with its version, wiring and file names checked. `field` says where it came from."""
    document = _json_object(data, field)
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        message = f"The {field} has no format_version, so it is not a plan. Give one that `partita partition` wrote."
        raise InputError("bad-plan", message, field)
    if version > FORMAT_VERSION:
        message = (
            f"The {field} has format version {version}, and this Partita reads up to {FORMAT_VERSION}. "
            "Upgrade Partita, or partition the model again."
        )
        raise InputError("newer-format", message, field)
    plan = validated(Plan, migrate_plan(document), field, f"The {field}'s {PLAN_FILE}")
    fault = _wiring_fault(plan) or _table_fault(plan) or _variant_fault(plan) or _file_name_fault(plan)
    fault = fault or _cache_fault(plan)
    if fault:
        raise damaged(field, fault)
    return plan


def damaged(field: str, fault: str) -> InputError:
    return InputError("damaged-bundle", f"The {field} is damaged: {fault}. Copy it again, or partition again.", field)


def files_to_run(plan: Plan) -> list[str]:
    """The pieces and their external data."""
    names = [name for each in plan.all_subgraphs for name in (each.file, *each.data_files) if name is not None]
    return list(dict.fromkeys([*names, *plan.data_files]))


def files_of(plan: Plan) -> list[str]:
    """Every file of the plan's bundle."""
    return list(dict.fromkeys([PLAN_FILE, *files_to_run(plan), *plan.sha256]))


def is_plain_name(name: str) -> bool:
    """Whether `name` can only mean a file directly inside a folder, on any system."""
    return (
        name.isprintable()
        and name.strip(". ") != ""
        and len(name.encode()) <= _LONGEST_FILE_NAME
        and not any(char in name for char in "/\\:")
    )


def _json_object(data: bytes, field: str) -> dict[str, Any]:
    try:
        document = json.loads(decode(data, field))
    except json.JSONDecodeError as error:
        raise damaged(field, f"{PLAN_FILE} is malformed at line {error.lineno}, column {error.colno}") from None
    except (RecursionError, ValueError):
        raise damaged(field, f"{PLAN_FILE} nests too deeply or holds an endless number") from None
    return document if isinstance(document, dict) else {}


def _wiring_fault(plan: Plan) -> str | None:
    written: set[int] = set()
    for number, subgraph in enumerate(plan.subgraphs):
        if len(subgraph.input_names) != len(subgraph.input_indexes):
            return f"subgraph {number} has more or fewer input_names than input_indexes"
        if len(subgraph.output_names) != len(subgraph.output_indexes):
            return f"subgraph {number} has more or fewer output_names than output_indexes"
        for index in subgraph.input_indexes:
            if index < -len(plan.inputs):
                return f"subgraph {number} reads index {index}, and the model has {len(plan.inputs)} inputs"
            if index >= 0 and index not in written:
                return f"subgraph {number} reads index {index}, which no earlier subgraph writes"
        for index in subgraph.output_indexes:
            if index < -len(plan.outputs):
                return f"subgraph {number} writes index {index}, and the model has {len(plan.outputs)} outputs"
            if index in written:
                return f"subgraph {number} writes index {index} a second time"
            written.add(index)
    for position, name in enumerate(plan.outputs):
        if -position - 1 not in written:
            return f"no subgraph writes the output {quoted(name)}"
    return None if 1 <= plan.in_flight <= MAX_IN_FLIGHT else f"in_flight is not between 1 and {MAX_IN_FLIGHT:,}"


def _table_fault(plan: Plan) -> str | None:
    """A plan that is written by hand may leave out `instances` and `tensors`."""
    names = {instance.name for instance in plan.instances}
    if len(names) < len(plan.instances):
        return "two of its instances have one name"
    for number, subgraph in enumerate(plan.subgraphs):
        if names and subgraph.device not in names:
            return f"subgraph {number} is on {quoted(subgraph.device)}, which is not among its instances"
    for tensor in plan.tensors:
        if any(at is not None and not 0 <= at < len(plan.subgraphs) for at in (tensor.writer, *tensor.readers)):
            return f"the tensor {quoted(tensor.name)} belongs to a subgraph that it doesn't have"
    inputs, outputs = set(plan.inputs), {None, *plan.outputs}
    for state in plan.state:
        if state.input not in inputs or state.output not in outputs or state.device not in {None, *names}:
            return f"the state {quoted(state.input)} names an input, output or instance that it doesn't have"
    return None


def _variant_fault(plan: Plan) -> str | None:
    if not plan.variants:
        return None
    variants = plan.by_variant()
    if len(variants) < len(plan.variants):
        return "two of its variants have one name"
    if plan.variants[0].subgraphs != plan.subgraphs:
        return "its subgraphs are not those of its first variant"
    for name, each in variants.items():
        if fault := _wiring_fault(each) or _table_fault(each):
            return f"in the variant {quoted(name)}, {fault}"
    return None


def _cache_fault(plan: Plan) -> str | None:
    if not (cache := plan.cache):
        return None
    if not plan.variants or any(each.dims.get(cache.dimension, 0) < 1 for each in plan.variants):
        return f"its cache needs variants that each give {quoted(cache.dimension)} a size"
    shapes = {each.name: each.shape or [] for each in plan.tensors if each.role == "input" and each.name in plan.inputs}
    tokens = {name: axis for name, axis in cache.token_axes.items() if name not in plan.outputs}
    axes = {cache.mask: 1, cache.positions or cache.mask: 1, **{each.input: each.axis for each in cache.tensors}}
    for name, axis in (axes | tokens).items():
        if axis >= len(shapes.get(name, ())) or not all(isinstance(size, int) for size in shapes[name]):
            return f"its cache needs an input {quoted(name)} of a fixed shape with an axis {axis}"
    for each in cache.tensors:
        if each.output not in plan.outputs or shapes[each.input][each.axis] != cache.length:
            return f"its cache doesn't fit the input {quoted(each.input)} and the output {quoted(each.output)}"
    return None if tokens else "its cache names no input for the tokens"


def variant_named(plan: Plan, name: str | None) -> Plan:
    """That variant as a plan of its own. Without a name, it is the first."""
    variants = plan.by_variant()
    if name is None:
        return next(iter(variants.values()))
    if not (plan.variants and isinstance(name, str) and name in variants):
        hint = f"It has {listed(list(variants), 10)}." if plan.variants else "It has none: leave the option out."
        raise InputError("bad-option", f"The plan has no variant {quoted(str(name))}. {hint}", "variant")
    return variants[name]


def _file_name_fault(plan: Plan) -> str | None:
    for name in files_of(plan):
        if not is_plain_name(name):
            return f"{PLAN_FILE} names the file {quoted(name)}, which is not a plain name inside the bundle"
    return None
