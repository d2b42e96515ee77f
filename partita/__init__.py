"""Partita's public names. Nothing else in the distribution is public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from execution.executor import Executor
    from modelgraph.errors import PartitaError
    from modelgraph.rewriting.rule import RewriteRule
    from partitioners.contract import ModelPartitioner, Placement
    from partitioners.problem import Problem

__all__ = ["Executor", "ModelPartitioner", "PartitaError", "Placement", "Problem", "RewriteRule"]

# Loaded on first use, so that a plug-in doesn't pay for onnxruntime.
_HOMES = {
    "Executor": "execution.executor",
    "ModelPartitioner": "partitioners.contract",
    "PartitaError": "modelgraph.errors",
    "Placement": "partitioners.contract",
    "Problem": "partitioners.problem",
    "RewriteRule": "modelgraph.rewriting.rule",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'partita' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
