"""The socket that the server listens on."""

import errno
import ipaddress
import os
import resource
import socket
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.service.settings import Settings

# A higher share admits more clients at once, and leaves fewer descriptors for the files and workers that serve them.
_DESCRIPTOR_SHARE_FOR_CONNECTIONS = 0.75


class _Listener(socket.socket):
    """A listening socket that leaves new connections in the kernel's backlog while file descriptors are short."""

    _has_refused = False

    def accept(self) -> tuple[socket.socket, Any]:
        # After EMFILE, asyncio pauses for a second. But first it goes on accepting, and each failure starts a timer.
        # BlockingIOError ends that loop.
        if self._has_refused:
            self._has_refused = False
            raise BlockingIOError
        self._has_refused = True
        # A new descriptor gets the lowest free number, so at least that many are in use.
        lowest_free = os.dup(self.fileno())
        os.close(lowest_free)
        if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _DESCRIPTOR_SHARE_FOR_CONNECTIONS <= lowest_free:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._has_refused = False
        return super().accept()


def listen(settings: Settings) -> socket.socket:
    """Opens the socket. It refuses an address that other machines can reach, unless there is a token or a flag."""
    where = f"{quoted(settings.host)}, port {settings.port}"
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.token or settings.allow_anonymous):
            raise InputError(
                "no-token",
                f"Other machines could reach {where}, and there is no token. Set PARTITA_TOKEN to a secret, "
                "or pass --allow-anonymous (PARTITA_ALLOW_ANONYMOUS=1) to let anyone in.",
            )
        both_families = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, dualstack_ipv6=both_families)
        # With the protocol named, asyncio turns Nagle's algorithm off, which would add 40 ms to a reply.
        return _Listener(family, kind, protocol, listener.detach())
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            "cannot-listen", f"Can't listen on {where}: {cause}. Choose another --host or --port."
        ) from None
