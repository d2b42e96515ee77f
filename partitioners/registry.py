"""Finds a strategy by name: built in, from an entry point, or from a file."""

import copy
import hashlib
import inspect
import json
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from partita.basics.errors import InputError, describe_exception, did_you_mean, listed, quoted
from partita.basics.plug_ins import installed, source_version
from partita.basics.text_files import read_bytes
from partita.partitioners.branch_parallel import BranchParallel
from partita.partitioners.cost_based import CostBased
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.contract import ModelPartitioner

ENTRY_POINT_GROUP = "partita.partitioners"
BUILT_IN: dict[str, type[ModelPartitioner]] = {
    each.name: each for each in (GreedyFirstSupport, BranchParallel, CostBased)
}
_SHARED_OPTIONS = {"branch-parallel": ["objective"], "cost-based": ["objective", "effort", "deadline_s"]}


class PartitionerInfo(BaseModel):
    name: str
    summary: str
    options: dict[str, Any]
    """The strategy's own options, which `partitioner_option` sets, with their defaults."""
    uses: list[str] = []
    """The request's options that steer the strategy."""
    error: str | None = None
    """Why a plug-in can't be loaded."""


@dataclass(frozen=True, slots=True)
class Strategy:
    """A partitioner's class that has been found and checked, from which instances are created."""

    kind: type[ModelPartitioner]
    version: str
    """What a plan's id must cover besides Partita's own source."""
    instance: ModelPartitioner | None = None
    """An instance that the caller made, which is used in place of a new one."""

    def create(self, settings: Mapping[str, Any] = {}) -> ModelPartitioner:
        """An instance whose constructor is given `settings`, the request's `partitioner_option`."""
        if self.instance is not None and not settings:
            return self.instance
        defaults = _options_of(self.kind) if self.instance is None else {}
        for name in settings:
            if name not in defaults:
                known = f"Write NAME=VALUE, with one of {listed(list(defaults), 20)}." if defaults else "It has none."
                message = f"{quoted(name)} is no option of partitioner {quoted(self.kind.name)}. {known}"
                raise InputError("bad-option", message, "partitioner_option")
        arguments = {name: _argument(name, value, defaults[name]) for name, value in settings.items()}
        partitioner: ModelPartitioner = _run_plug_in(self.kind.name, "created", partial(self.kind, **arguments))
        return partitioner


def find_strategy(name: str, allow_files: bool = False) -> Strategy:
    """The strategy of this name. A server must never set `allow_files`, which runs the code in FILE.py:Class."""
    if name in BUILT_IN:
        return Strategy(BUILT_IN[name], "")
    if name in _installed():
        point = _installed()[name]
        return Strategy(_checked(name, _run_plug_in(name, "loaded", point.load)), source_version(point))
    file, _, class_name = name.rpartition(":")
    if file.endswith(".py") and allow_files:
        return _from_file(name, Path(file), class_name)
    known = [*BUILT_IN, *_installed()]
    hint = did_you_mean(name, known) or f" Choose from {listed(known, 20)}."
    if ".py" in name:
        hint = " Write FILE.py:Class." if allow_files else f" A file works only on the command line.{hint}"
    raise InputError("unknown-partitioner", f"There is no partitioner {quoted(name)}.{hint}", "partitioner")


def strategy_of(given: object) -> Strategy:
    """Wraps a caller's class or instance. Its source and state are unknown, so a plan's id must cover the plan."""
    kind = given if isinstance(given, type) else type(given)
    return Strategy(
        _checked(kind.__name__, kind), kind.__qualname__, given if isinstance(given, ModelPartitioner) else None
    )


def describe_partitioners() -> list[PartitionerInfo]:
    return [_describe(name) for name in dict.fromkeys([*BUILT_IN, *_installed()])]


def _describe(name: str) -> PartitionerInfo:
    try:
        kind = find_strategy(name).kind
    except InputError as error:
        return PartitionerInfo(name=name, summary="", options={}, error=error.message)
    summary = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
    options = json.loads(json.dumps(_options_of(kind), default=repr))
    return PartitionerInfo(name=name, summary=summary, options=options, uses=_SHARED_OPTIONS.get(name, []))


@cache
def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in installed(ENTRY_POINT_GROUP)}


def _from_file(name: str, path: Path, class_name: str) -> Strategy:
    source = read_bytes(path, "partitioner")
    digest = hashlib.sha256(source).hexdigest()
    module = types.ModuleType(f"partita_plug_in_{digest[:16]}")
    module.__file__ = str(path)
    # Registered first, as dataclasses look their module up. The bytes that run are the bytes that were hashed.
    sys.modules[module.__name__] = module
    _run_plug_in(name, "loaded", lambda: exec(compile(source, path, "exec"), vars(module)))
    if not hasattr(module, class_name):
        classes = [key for key, value in vars(module).items() if _is_strategy(value)]
        hint = f" It has {listed(classes)}." if classes else " It has no subclass of partita.ModelPartitioner."
        raise InputError("bad-partitioner", f"{quoted(str(path))} has no {quoted(class_name)}.{hint}", "partitioner")
    return Strategy(_checked(name, getattr(module, class_name)), f"{class_name} {digest}")


def _is_strategy(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, ModelPartitioner) and value is not ModelPartitioner


def _checked(name: str, kind: Any) -> type[ModelPartitioner]:
    if not _is_strategy(kind):
        fault = "is not a subclass of partita.ModelPartitioner"
    elif not isinstance(getattr(kind, "name", None), str):
        fault = 'has no name. Add one to the class: name = "my-strategy"'
    elif inspect.isabstract(kind):
        fault = "has no place(self, problem) method"
    else:
        checked: type[ModelPartitioner] = kind
        return checked
    raise InputError("bad-partitioner", f"Partitioner {quoted(name)} {fault}.", "partitioner")


def _run_plug_in(name: str, verb: str, action: Callable[[], Any]) -> Any:
    """Runs a plug-in's code, and turns whatever it raises into an error that names the plug-in."""
    try:
        return action()
    except (Exception, SystemExit) as error:
        message = f"Partitioner {quoted(name)} can't be {verb}: {describe_exception(error)}"
        raise InputError("bad-partitioner", message, "partitioner") from None


@cache
def _options_of(kind: type[ModelPartitioner]) -> dict[str, Any]:
    """The defaults of the constructor's arguments. Each argument that has one is an option."""
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not inspect.Parameter.empty}


def _argument(name: str, given: Any, default: Any) -> Any:
    """The value as the type of the constructor's default: text if that is text, and otherwise JSON."""
    text = given if isinstance(given, str) else json.dumps(given)
    if isinstance(default, str):
        return text
    # A copy, since each instance may change the lists that it gets.
    value = copy.deepcopy(given)
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(given)
    expected = {bool: (bool,), int: (int,), float: (int, float)}.get(type(default))
    if expected and type(value) not in expected:
        message = f"The option {quoted(name)} takes a value like {json.dumps(default)}, not {quoted(text)}."
        raise InputError("bad-option", message, "partitioner_option")
    return value
