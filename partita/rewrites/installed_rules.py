"""Loads the rewrite rules that other packages register."""

import math
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint
from typing import Any

from partita.basics.errors import InputError, describe_exception, quoted
from partita.basics.plug_ins import installed, source_version
from partita.modelgraph.graph import Tensor
from partita.rewrites.rule import RewriteRule
from partita.rewrites.rule_types import NotCoveredError

ENTRY_POINT_GROUP = "partita.rewrites"


@cache
def installed_rules() -> tuple[RewriteRule, ...]:
    return tuple(rule for point in installed(ENTRY_POINT_GROUP) for rule in _load(point))


@cache
def installed_rules_version() -> str:
    """Identify the installed rules' packages, for a plan's id. This runs none of their code."""
    return " ".join(map(source_version, installed(ENTRY_POINT_GROUP)))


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
    """Call a plug-in's rule, and report its faults as errors that name the rule."""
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
