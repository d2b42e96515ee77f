"""Rules from other packages."""

import hashlib
import importlib.util
import math
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, describe_exception, quoted
from partita.modelgraph.graph import Tensor
from partita.rewrites.rule import RewriteRule
from partita.rewrites.rule_types import NotCoveredError

ENTRY_POINT_GROUP = "partita.rewrites"


@cache
def installed_rules() -> tuple[RewriteRule, ...]:
    return tuple(rule for point in _points() for rule in _load(point))


@cache
def installed_rules_version() -> str:
    """What a plan's id must cover. It runs none of their code."""
    digest = hashlib.sha256()
    for point in _points():
        digest.update(repr((point.name, point.value, point.dist.version if point.dist else "")).encode())
        # An editable install changes without a new version number.
        for path in _sources(point.module):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _points() -> list[EntryPoint]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: (point.name, point.value))


def _sources(module: str) -> list[Path]:
    """The files of the module's top-level package, since finding a submodule would import its parents."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        return sorted(path for folder in spec.submodule_search_locations for path in Path(folder).rglob("*.py"))
    return [Path(spec.origin)] if spec and spec.origin and Path(spec.origin).is_file() else []


def _load(point: EntryPoint) -> list[RewriteRule]:
    try:
        loaded = point.load()
    except (Exception, SystemExit) as error:
        raise _broken(point.name, f"can't be loaded: {describe_exception(error)}") from None
    rules = list(loaded) if isinstance(loaded, list | tuple) else [loaded]
    for rule in rules:
        if not isinstance(rule, RewriteRule):
            raise _broken(point.name, "is not a partita.RewriteRule, or a list of them")
        if not (isinstance(rule.name, str) and isinstance(rule.op, str) and callable(rule.build)):
            raise _broken(point.name, "needs a name, an operator's name and a function, in that order")
        if not isinstance(bound := rule.max_error or 0, int | float) or not 0 <= bound < math.inf:
            raise _broken(rule.name, "has a max_error that is not a number from 0 up")
    return [replace(rule, build=partial(_guarded, rule)) for rule in rules]


def _guarded(rule: RewriteRule, site: Any) -> Any:
    try:
        built = rule.build(site)
    except (NotCoveredError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise _broken(rule.name, f"raised {describe_exception(error)}") from None
    results = built if isinstance(built, list | tuple) else [built]
    if built is None or not all(each is None or isinstance(each, Tensor) or hasattr(each, "dtype") for each in results):
        raise _broken(rule.name, "must return what site.op gave it, or a list of those")
    return built


def _broken(name: str, fault: str) -> InputError:
    message = f"Rewrite rule {quoted(name)} {fault.rstrip('.')}. Fix or uninstall its package."
    return InputError("bad-rewrite-rule", message, "rewrite")
