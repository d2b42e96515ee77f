"""Deadlines for the waits that the application can't see: for a request's header, and for a reply to be read."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from partita.service.settings import Settings

CONNECTION = "partita.connection"
"""The key of a request's `Connection` in its ASGI state."""
# Longer than the minute for which load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_S = 75
# What the kernel takes of a reply ahead of the network. More saves wake-ups, and costs that much for each stalled
# client. It also hides a slow reader's progress, which shows only when the kernel asks for more.
_UNSENT_BYTES = 256 << 10
# More checks close a stalled connection closer to its deadline, and wake the server more often.
_CHECKS_PER_STALL = 20


def connection_class(settings: Settings) -> type[asyncio.Protocol]:
    """The protocol for uvicorn's `http` setting."""

    class Configured(Connection):
        header_s, stall_s = settings.header_timeout, settings.stall_timeout

    return Configured


class Connection(H11Protocol):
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
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._transport = transport
        # Writing then pauses as soon as one byte waits, so no reply is too short for the deadline.
        transport.set_write_buffer_limits(0)
        # The client may have reset the connection already.
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._close_after(self.header_s)

    def data_received(self, data: bytes) -> None:
        # Only the first byte sets the deadline. It also covers the rest of a body whose request was refused.
        if self._is_idle:
            self._is_idle = False
            self._close_after(self.header_s)
        super().data_received(data)

    def begin_request(self) -> None:
        self._requests += 1
        self._is_idle = False
        _cancel(self._read_timer)

    def end_request(self) -> None:
        # A pipelined request may begin before the one in front of it has ended.
        self._requests -= 1
        if not self._requests and not self._transport.is_closing():
            self._is_idle = True
            self._close_after(KEEP_ALIVE_S)

    def abort(self) -> None:
        """Closes the connection, and drops what is not yet sent."""
        self._transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reply()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._read_timer)
        _cancel(self._write_timer)
        # The cycle through the state would keep the connection's buffers until the next full collection.
        self._request_state.clear()

    def _close_after(self, seconds: float) -> None:
        _cancel(self._read_timer)
        self._read_timer = asyncio.get_running_loop().call_later(seconds, self._transport.close)

    def _watch_reply(self, unsent_before: int = 0, quiet_checks: int = 0) -> None:
        """Aborts the connection once none of the reply has left for `stall_s`, and until then checks again."""
        unsent = self._transport.get_write_buffer_size()
        quiet_checks = quiet_checks + 1 if unsent == unsent_before else 0
        if quiet_checks == _CHECKS_PER_STALL:
            self.abort()
        else:
            interval = self.stall_s / _CHECKS_PER_STALL
            self._write_timer = asyncio.get_running_loop().call_later(interval, self._watch_reply, unsent, quiet_checks)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
