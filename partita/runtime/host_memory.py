"""The host's memory under onnxruntime's sessions, which share their weights."""

import mmap
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from partita.runtime.sessions import ort

# Earlier versions would copy the weights out of a buffer. They map the file for each session, which shares its pages
# too, but shows in RSS once for each.
_READS_BUFFERS_IN_PLACE = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)
_mappings: WeakValueDictionary[tuple[int, ...], mmap.mmap] = WeakValueDictionary()
_mappings_lock = threading.Lock()


class MappedWeights:
    """A session's external data, over the process's one mapping of each file. Keep it as long as the session."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._files = {name: _mapped(folder / name) for name in names if _READS_BUFFERS_IN_PLACE}

    def add_to(self, options: Any) -> None:
        if self._files:
            buffers = [np.frombuffer(each, np.uint8) for each in self._files.values()]
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
            options.add_external_initializers_from_files_in_memory(list(self._files), buffers, list(map(len, buffers)))

    def drop_pages(self) -> None:
        """Lets go of the pages that were read so far. Those of weights that a session has copied don't come back."""
        if sys.platform != "win32":
            for mapping in self._files.values():
                mapping.madvise(mmap.MADV_DONTNEED)


def _mapped(path: Path) -> mmap.mmap:
    status = path.stat()
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    with _mappings_lock:
        if (mapping := _mappings.get(identity)) is None:
            with path.open("rb") as file:
                mapping = _mappings[identity] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping
