"""Sends large replies so that a client that stops reading holds little memory."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from partita.service.http.buffers import MIN_BUFFER_BYTES, buffer_bytes, transfer
from partita.service.http.client_disconnects import wait_for_disconnect
from partita.service.store.content import Content
from partita.service.store.entries import Store

# What the replies that wait for their clients may hold in all. Further ones go through a file, which is slower.
_MAX_HELD_BYTES = 16 << 20

_held_bytes = 0


class StreamedResponse(Response):
    """Sends content a chunk at a time.

    Starlette's `StreamingResponse` leaves its last chunk, a megabyte, in a reference cycle when a client disconnects.
    """

    def __init__(self, content: Content, status: int, headers: Mapping[str, str], media_type: str) -> None:
        super().__init__(None, status, headers, media_type)
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _stream(self._content, receive, send)


class ReplySender:
    """Passes a reply's messages on, but keeps a large body that comes in one message until `finish`.

    By then the route has returned and holds no copy of the body, so moving it to a file frees its memory.
    """

    def __init__(self, receive: Receive, send: Send, store: Store) -> None:
        self._receive, self._send, self._store = receive, send, store
        self._start: Message = {}
        self._body = b""

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        elif self._start and not message.get("more_body") and len(message.get("body", b"")) > MIN_BUFFER_BYTES:
            self._body = message["body"]
        else:
            await self._send_start()
            await self._send(message)

    async def finish(self) -> None:
        global _held_bytes
        size = len(self._body)
        if not size:
            return
        with self._store.scratch() as scratch:
            if _held_bytes + size > _MAX_HELD_BYTES and (content := await self._move_to_file(scratch.folder)):
                await self._send_start()
                await _stream(content, self._receive, self._send)
                return
        _held_bytes += size
        try:
            await self._send_start()
            await self._send(_chunk(self._body))
            self._body = b""
            # The server takes the next message only when the client has taken the last.
            await self._send({"type": "http.response.body"})
        finally:
            _held_bytes -= size

    async def _send_start(self) -> None:
        if self._start:
            start, self._start = self._start, {}
            await self._send(start)

    async def _move_to_file(self, folder: Path) -> Content | None:
        """Returns the body as a file's content. On a full disk it returns None, and the body stays in memory."""
        with suppress(OSError):
            folder.mkdir()
            await asyncio.to_thread((folder / "reply").write_bytes, self._body)
            content, self._body = Content.of_file(folder / "reply"), b""
            return content
        return None


async def _stream(content: Content, receive: Receive, send: Send) -> None:
    reader, disconnect = content.reader(), asyncio.create_task(wait_for_disconnect(receive))
    try:
        with transfer():
            while reader.has_more and not disconnect.done():
                await send(_chunk(await asyncio.to_thread(reader.read, buffer_bytes())))
                # This waits until the client has taken the chunk, so that the next isn't read and held meanwhile.
                await send(_chunk(b""))
        await send({"type": "http.response.body"})
    finally:
        disconnect.cancel()


def _chunk(data: bytes) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": True}
