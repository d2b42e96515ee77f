"""The body of a download, as a list of bytes in memory and ranges of stored files.

A bundle's zip is described that way, headers in memory and data in the bundle's own files, so it takes no disk space.
"""

import io
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from partita.bundles.staged_output import copy_into, zip_into


@dataclass(frozen=True, slots=True)
class FileRange:
    """Some consecutive bytes of a file. It can be measured and sliced like `bytes`, without being read."""

    path: Path
    offsets: range

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, part: slice) -> "FileRange":
        return FileRange(self.path, self.offsets[part])

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offsets.start)
            return file.read(len(self))


@dataclass(frozen=True, slots=True)
class Content:
    parts: Sequence[bytes | FileRange]
    modified: int = 0
    """When the content last changed, in seconds since 1970."""

    @classmethod
    def of_file(cls, path: Path) -> Self:
        status = path.stat()
        return cls([FileRange(path, range(status.st_size))], int(status.st_mtime))

    @classmethod
    def of_zip(cls, folder: Path) -> Self:
        """The bytes that `write_zip` would write for a folder. It reads every file once, for the zip's checksums."""
        recorder = _ZipRecorder()
        zip_into(folder, recorder, recorder.copy)
        modified = max(cls.of_file(path).modified for path in folder.iterdir())
        return cls([recorder.parts[at] for at in sorted(recorder.parts)], modified)

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def within(self, offsets: range) -> "Content":
        """The part of the content at these offsets."""
        parts, at = [], 0
        for part in self.parts:
            parts.append(part[max(offsets.start - at, 0) : max(offsets.stop - at, 0)])
            at += len(part)
        return Content([part for part in parts if part])

    def reader(self) -> "ContentReader":
        return ContentReader(self.parts)


class ContentReader:
    """Reads content in order. No file stays open between reads, so a slow client holds only its connection."""

    def __init__(self, parts: Sequence[bytes | FileRange]) -> None:
        self._left = deque(parts)

    @property
    def has_more(self) -> bool:
        return bool(self._left)

    def read(self, size: int) -> bytes:
        """The next `size` bytes, or fewer at the end."""
        gathered = []
        while self._left and size:
            part = self._left.popleft()
            piece, rest = part[:size], part[size:]
            if rest:
                self._left.appendleft(rest)
            gathered.append(piece if isinstance(piece, bytes) else piece.read())
            size -= len(piece)
        return b"".join(gathered)


class _ZipRecorder(io.RawIOBase):
    """A file object for `zipfile` to write to. It keeps the headers, and only notes where each member's data is."""

    def __init__(self) -> None:
        self.parts: dict[int, bytes | FileRange] = {}
        """The parts of the zip, by offset. A member's header is written twice, the second time with its checksum."""
        self._at = 0
        self._is_copying = False

    def copy(self, path: Path, member: IO[bytes]) -> None:
        start, self._is_copying = self._at, True
        copy_into(path, member)
        self.parts[start], self._is_copying = FileRange(path, range(self._at - start)), False

    def write(self, data: Any) -> int:
        if not self._is_copying:
            self.parts[self._at] = bytes(data)
        self._at += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (self._at if whence == io.SEEK_CUR else 0)
        return self._at
