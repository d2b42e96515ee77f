"""Other packages' entry points."""

import hashlib
import importlib.util
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path


def installed(group: str) -> list[EntryPoint]:
    return sorted(entry_points(group=group), key=lambda point: (point.name, point.value))


def source_version(point: EntryPoint) -> str:
    """What a plan's id must cover: an editable install changes without a new version number. It runs no code."""
    digest = hashlib.sha256(repr((point.name, point.value, point.dist.version if point.dist else "")).encode())
    with suppress(ImportError, ValueError, OSError):
        # The top-level package, since finding a submodule would import its parents.
        if spec := importlib.util.find_spec(point.module.partition(".")[0]):
            files = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*.py")]
            for path in sorted(files) or [Path(spec.origin or "")]:
                digest.update(path.read_bytes())
    return digest.hexdigest()
