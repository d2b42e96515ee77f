"""Reads request bodies as they stream in, so that the server's memory doesn't depend on their size."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from fastapi import Request

from partita.basics.errors import InputError
from partita.service.http.context import service_of
from partita.service.jobs.upload import Part
from partita.service.resource_errors import require_space

# How much of a body is held in memory. More spares larger requests a file, and costs that much for each connection.
IN_MEMORY_BYTES = 1 << 20
# A longer wait suits a poorer network, and lets a client that has gone hold its connection and its files longer.
_STALL_S = 60


async def read_body(request: Request, limit: int, limit_name: str, consume: Callable[[bytes], object]) -> None:
    """Passes the body to `consume`, about a megabyte at a time, off the event loop. Errors name `limit_name`."""
    too_large = InputError("too-large", f"The request is over the limit of {limit:,} bytes ({limit_name}).")
    declared = int(request.headers.get("content-length", 0))
    if declared > limit:
        raise too_large
    if declared > IN_MEMORY_BYTES:
        require_space(service_of(request).backend.store.root, declared)
    total, batch, chunks = 0, bytearray(), request.stream()
    # Only the stream's last chunk is empty.
    while chunk := await _unless_stalled(anext(chunks)):
        total += len(chunk)
        if total > limit:
            raise too_large
        batch += chunk
        if len(batch) >= IN_MEMORY_BYTES:
            await asyncio.to_thread(consume, bytes(batch))
            batch.clear()
    await asyncio.to_thread(consume, bytes(batch))


async def _unless_stalled(chunk: Awaitable[bytes]) -> bytes:
    try:
        return await asyncio.wait_for(chunk, _STALL_S)
    except TimeoutError:
        raise InputError("upload-stalled", f"No byte of the body came for {_STALL_S} s. Send it again.") from None


class Spool:
    """Collects bytes in memory, and moves them to the file at `path` once there are more than `room`."""

    def __init__(self, room: int, path: Path) -> None:
        self.size = 0
        self._room = room
        self._path = path
        self._memory = bytearray()
        self._file: BinaryIO | None = None

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._memory += data
        if self.size > self._room:
            if self._file is None:
                self._path.parent.mkdir(exist_ok=True)
                self._file = self._path.open("wb")
            self._file.write(self._memory)
            self._memory.clear()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def part(self, name: str, is_file: bool = False) -> Part:
        self.close()
        file = self._path.name if self._file else None
        return Part(name=name, size=self.size, is_file=is_file, content=bytes(self._memory), file=file)
