"""Completes the `plan.json` of version 0.1, which didn't record what its times rest on."""

from typing import Any


def migrate_plan(document: dict[str, Any]) -> dict[str, Any]:
    """Marks the times as assumed if the plan lists assumed speeds.

    A malformed plan is left for validation to refuse.
    """
    match document:
        case {"predicted": dict(predicted), "assumptions": {"speeds": speeds}} if speeds and not predicted.get("basis"):
            return document | {"predicted": predicted | {"basis": "assumed"}}
    return document
