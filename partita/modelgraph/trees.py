"""Nested inputs and outputs, such as `["y", ["a", "b"]]`. Indexes count the leaves, depth first."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Tree: TypeAlias = "str | list[Tree] | dict[str, Tree]"


def flatten(tree: Tree) -> list[str]:
    if isinstance(tree, str):
        return [tree]
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in flatten(branch)]


def restore(tree: Tree, values: Mapping[str, Any]) -> Any:
    """Return `tree` with each name replaced by its value."""
    if isinstance(tree, str):
        return values[tree]
    if isinstance(tree, dict):
        return {key: restore(branch, values) for key, branch in tree.items()}
    return [restore(branch, values) for branch in tree]
