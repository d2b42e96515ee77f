"""Flushes files and folders to the disk, with `fsync`."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Syncs a folder and everything in it."""
    for path in (*folder.rglob("*"), folder):
        sync(path)
