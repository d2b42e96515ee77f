"""Reads request bodies as they stream in, so that the server's memory doesn't depend on their size."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from fastapi import Request
from starlette.requests import ClientDisconnect

from partita.basics.errors import InputError
from partita.service.http.buffers import MAX_BUFFER_BYTES, buffer_bytes, transfer
from partita.service.http.context import service_of
from partita.service.jobs.upload import Part
from partita.service.resource_errors import require_space


async def read_body(request: Request, limit: int, limit_name: str, consume: Callable[[bytes], object]) -> None:
    """Passes the body to `consume`, a buffer at a time, off the event loop. Errors name `limit_name`."""
    too_large = f"The request is over the limit of {limit:,} bytes ({limit_name})."
    declared = int(request.headers.get("content-length", 0))
    if declared > limit:
        raise InputError("too-large", too_large)
    if declared > MAX_BUFFER_BYTES:
        require_space(service_of(request).backend.store.root, declared)
    consumed, batch, has_more = 0, bytearray(), True
    with transfer():
        while has_more:
            has_more = await _receive_into(batch, request)
            if consumed + len(batch) > limit:
                raise InputError("too-large", too_large)
            if len(batch) >= buffer_bytes() or not has_more:
                consumed += len(batch)
                await asyncio.to_thread(consume, _emptied(batch))


async def _receive_into(batch: bytearray, request: Request) -> bool:
    """Appends the body's next bytes, and returns whether more follow.

    Starlette's `stream` would keep its last chunk for as long as the client stalls.
    """
    seconds = service_of(request).settings.stall_timeout
    try:
        async with asyncio.timeout(seconds):
            message = await request.receive()
    except TimeoutError:
        raise InputError("upload-stalled", f"No byte of the body came for {seconds:g} s. Send it again.") from None
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    batch += message.get("body", b"")
    return bool(message.get("more_body"))


def _emptied(batch: bytearray) -> bytes:
    """Takes the bytes out of `batch`, so that a body which waits for a thread holds them only once."""
    data = bytes(batch)
    batch.clear()
    return data


class Spool:
    """Collects bytes in memory, and moves them to the file at `path` once they outgrow a transfer's buffer.

    `taken` is how much of that buffer earlier parts of the body hold.
    """

    def __init__(self, path: Path, taken: int = 0) -> None:
        self.size = 0
        self._taken = taken
        self._path = path
        self._memory = bytearray()
        self._is_in_file = False

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._memory += data
        if self._is_in_file or self.size > max(buffer_bytes() - self._taken, 0):
            self._path.parent.mkdir(exist_ok=True)
            append(self._path, self._memory)
            self._is_in_file = True
            self._memory.clear()

    def part(self, name: str, file_name: str = "") -> Part:
        file = self._path.name if self._is_in_file else None
        content = bytes(self._memory)
        return Part(name=name, size=self.size, is_file=bool(file_name), file_name=file_name, content=content, file=file)


def append(path: Path, data: bytes | bytearray) -> None:
    """Adds to a file without keeping it open, so that an upload that stalls holds no descriptor but its connection."""
    with path.open("ab") as file:
        file.write(data)
