"""Deadlines for the waits that the application can't see: for a request's header, and for a reply to be read."""

import asyncio
import math
import socket
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from partita.service.http.buffers import MIN_BUFFER_BYTES, buffer_bytes
from partita.service.settings import Settings

CONNECTION = "partita.connection"
"""The key of a request's `Connection` in its ASGI state."""
# Longer than the minute for which load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_S = 75
# What the kernel takes of a reply ahead of the network. More saves wake-ups, and costs that much for each stalled
# client. It also hides a slow reader's progress, which shows only when the kernel asks for more.
_UNSENT_BYTES = 256 << 10
# How often a connection is checked within its shortest timeout. More closes it nearer its deadline, and costs wake-ups.
_CHECKS_PER_TIMEOUT = 20

# All connections read into this, since the event loop hands each read over before it makes the next.
_read_buffer = memoryview(bytearray(256 << 10))


def connection_class(settings: Settings) -> type[asyncio.Protocol]:
    """The protocol for uvicorn's `http` setting."""

    class Configured(Connection):
        header_s, stall_s = settings.header_timeout, settings.stall_timeout

    return Configured


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """A client's connection, which is closed when the client keeps the server waiting.

    It builds on h11, since httptools drops the body of a request that offers to upgrade, as Java's do. It overrides
    only asyncio's callbacks, and the application tells it when a request begins and ends.
    """

    header_s: float
    """The time from a new connection, or from a later request's first byte, to the end of the header."""
    stall_s: float
    """How long a reply may wait without the client reading any of it."""

    def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
        self._request_state = {**app_state, CONNECTION: self}
        super().__init__(app_state=self._request_state, **others)
        self._requests = 0
        self._is_idle = False
        self._request_deadline = time.monotonic() + self.header_s
        self._reply_deadline = math.inf
        self._unsent = 0
        """The bytes that waited to be sent at the last check."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._transport = transport
        # Writing then pauses as soon as one byte waits, so no reply is too short for the deadline.
        transport.set_write_buffer_limits(0)
        # The client may have reset the connection already.
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._check_later()

    def get_buffer(self, sizehint: int) -> memoryview:
        # asyncio's own reads are large, however many clients send at once.
        return _read_buffer[: buffer_bytes() if self._requests else MIN_BUFFER_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        # Only the first byte sets the deadline. It also covers the rest of a body whose request was refused.
        if self._is_idle:
            self._is_idle = False
            self._request_deadline = time.monotonic() + self.header_s
        self.data_received(bytes(_read_buffer[:nbytes]))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent = 0

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        # The cycle through the state would keep the connection's buffers until the next full collection.
        self._request_state.clear()

    def begin_request(self) -> None:
        self._requests += 1
        self._is_idle, self._request_deadline = False, math.inf

    def end_request(self) -> None:
        # A pipelined request may begin before the one in front of it has ended.
        self._requests -= 1
        if not self._requests:
            self._is_idle, self._request_deadline = True, time.monotonic() + KEEP_ALIVE_S

    def abort(self) -> None:
        """Closes the connection, and drops what is not yet sent."""
        self._transport.abort()

    def _check_later(self) -> None:
        # One timer that repeats costs a request less than setting and cancelling one for each wait.
        interval = min(self.header_s, self.stall_s, KEEP_ALIVE_S) / _CHECKS_PER_TIMEOUT
        self._timer = asyncio.get_running_loop().call_later(interval, self._check)

    def _check(self) -> None:
        self._check_later()
        now, unsent = time.monotonic(), self._transport.get_write_buffer_size()
        if unsent != self._unsent:
            self._unsent, self._reply_deadline = unsent, now + self.stall_s
        if unsent and now > self._reply_deadline:
            self.abort()
        elif now > self._request_deadline:
            self._transport.close()
