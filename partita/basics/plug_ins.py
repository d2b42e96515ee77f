"""Finds the plug-ins that other packages have installed as entry points."""

import hashlib
import importlib.util
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path


def installed(group: str) -> list[EntryPoint]:
    """The entry points of a group, in an order that is the same on every machine."""
    return sorted(entry_points(group=group), key=lambda point: (point.name, point.value))


def source_version(point: EntryPoint) -> str:
    """A hash of a plug-in's version and source files, for a plan's id. It runs none of the plug-in's code.

    The version alone would miss the edits to an editable install.
    """
    digest = hashlib.sha256(repr((point.name, point.value, point.dist.version if point.dist else "")).encode())
    with suppress(ImportError, ValueError, OSError):
        # Look for the top-level package, since finding a submodule would import its parents.
        if spec := importlib.util.find_spec(point.module.partition(".")[0]):
            files = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*.py")]
            for path in sorted(files) or [Path(spec.origin or "")]:
                digest.update(path.read_bytes())
    return digest.hexdigest()
