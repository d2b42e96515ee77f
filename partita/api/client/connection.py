"""A client's connection to a server, which waits out restarts and full queues."""

import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from partita.basics.errors import InputError, NoPlanError, PartitaError, printable, quoted
from partita.basics.progress import Progress

_Result = TypeVar("_Result")
UNREACHABLE_LIMIT_S = 30.0
"""How long to retry a server that doesn't answer. More outlasts a slow restart, and delays news of a typo."""
BUSY_LIMIT_S = 1800.0
"""How long to retry a server that answers that it is busy. It is alive, so waiting usually pays."""
_TIMEOUT = httpx.Timeout(300, connect=10)
_BUSY = (429, 503)
_UNREACHABLE = (408, 502, 504)
# No retry gets past a bad certificate, or https:// for a server that speaks plain HTTP.
_PERMANENT = re.compile("CERTIFICATE|WRONG_VERSION_NUMBER|record layer failure")


class _RetryableError(Exception):
    """A reply whose status says that the same request may work later."""

    def __init__(self, reply: httpx.Response) -> None:
        super().__init__(f"status {reply.status_code}")
        wait = reply.headers.get("retry-after", "")
        self.wait_s = min(int(wait), 60) if wait.isascii() and wait.isdigit() else 0
        self.busy = reply.status_code in _BUSY and bool(wait)


class Connection:
    def __init__(self, url: str, progress: Progress) -> None:
        self.http = _client(url)
        self._progress = progress
        self._shown = quoted(str(self.http.base_url.copy_with(userinfo=b"")))

    def close(self) -> None:
        self.http.close()

    def json(self, method: str, path: str, **options: Any) -> Any:
        return self.with_retries(lambda: self.parsed(self.http.request(method, path, **options)))

    def with_retries(self, attempt: Callable[[], _Result]) -> _Result:
        """Repeats `attempt` while its error is temporary, with exponential backoff and jitter, for a limited time."""
        pause_s = 0.1
        failing_since: dict[bool, float] = {}
        while True:
            try:
                return attempt()
            except (httpx.TransportError, _RetryableError) as error:
                busy = getattr(error, "busy", False)
                if busy:
                    failing_since.pop(False, None)
                waited = time.monotonic() - failing_since.setdefault(busy, time.monotonic())
                if waited >= (BUSY_LIMIT_S if busy else UNREACHABLE_LIMIT_S) or _PERMANENT.search(str(error)):
                    cause = printable(str(error) or type(error).__name__)
                    message = f"No answer from {self._shown} ({cause}). Check the address, and that the server runs."
                    raise InputError("server-unreachable", message, "server") from None
                self._progress("waiting for the server", None)
                # Without jitter, clients that failed together would all return together.
                time.sleep(getattr(error, "wait_s", 0) + pause_s * random.uniform(0.5, 1))
                pause_s = min(2 * pause_s, 4)

    def check(self, reply: httpx.Response) -> None:
        """Raises the error that a failed reply stands for."""
        if reply.status_code in (*_BUSY, *_UNREACHABLE):
            raise _RetryableError(reply)
        if not reply.is_success:
            reply.read()
            with suppress(ValueError, KeyError, TypeError):
                raise error_from(reply.json())
            raise self._not_partita(reply)

    def parsed(self, reply: httpx.Response) -> Any:
        self.check(reply)
        try:
            return reply.json()
        except ValueError:
            raise self._not_partita(reply) from None

    def _not_partita(self, reply: httpx.Response) -> InputError:
        message = f"{self._shown} gave a reply (status {reply.status_code}) that is not Partita's."
        return InputError("bad-server", f"{message} Check the address, and any proxy's limits.", "server")


def error_from(problem: Any) -> PartitaError:
    """Turns a server's problem details into the error, and so the exit status, that the same fault has locally."""
    code = str(problem["code"])
    kind = NoPlanError if code.startswith("no-plan") or code == "unsupported-node" else InputError
    detail = "\n".join(map(printable, str(problem["detail"]).split("\n")))
    if code == "unauthorized":
        detail = "The server wants another token. Set PARTITA_TOKEN to the server's."
    return kind(code, detail, problem.get("field"))


def _client(url: str) -> httpx.Client:
    token = os.environ.get("PARTITA_TOKEN", "").strip()
    if not token.isprintable():
        raise InputError("bad-token", "PARTITA_TOKEN holds a line break or a control character. Remove it.")
    with suppress(httpx.InvalidURL, ValueError):
        address = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16:
            headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
            return httpx.Client(base_url=address, headers=headers, timeout=_TIMEOUT)
    message = f"{quoted(url)} is not a server's address. Write it like http://localhost:8000."
    raise InputError("bad-server", message, "server")
