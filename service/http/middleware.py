"""Wraps each request: gives it an id, turns its errors into replies, releases its leases, logs it and counts it."""

import asyncio
import logging
import re
import secrets
import time

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from partita.service import metrics
from partita.service.http.client_disconnects import wait_for_disconnect
from partita.service.http.connections import CONNECTION, Connection
from partita.service.http.context import HEAD_ONLY, LEASES, Service
from partita.service.http.downloads import check_unchanged
from partita.service.http.error_replies import PROBLEM_CODE, problem_reply
from partita.service.http.sending import ReplySender
from partita.service.jobs.problem_details import problem, problem_of
from partita.service.logs import log, request_id

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_COUNTED_METHODS = ("GET", "HEAD", "POST", "DELETE")
_POLLED_ROUTES = ("/healthz", "/v2/health/live", "/v2/health/ready", "/metrics")
# The status that nginx logs for a client that disconnected before the reply.
_CLIENT_LEFT = 499


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, method, status = time.perf_counter(), scope["method"], 0
        # Every GET route answers HEAD too. uvicorn, which keeps its own scope, drops the body.
        scope = {**scope, "method": "GET" if method == "HEAD" else method, HEAD_ONLY: method == "HEAD", LEASES: []}
        if method == "HEAD":
            # RFC 9110 defines ranges for GET alone.
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"range"]
        connection: Connection = scope["state"].pop(CONNECTION)
        request, reply = Request(scope), ReplySender(receive, send, self._service.backend.store)
        offered = request.headers.get("x-request-id", "")
        identity = offered if _VALID_REQUEST_ID.fullmatch(offered) else secrets.token_hex(8)
        request_id.set(identity)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                # A reply with an ETag is a download, which has checked the preconditions itself.
                if scope["method"] == "GET" and message["status"] == 200 and b"etag" not in dict(message["headers"]):
                    check_unchanged(request)
                status = message["status"]
                added = [(b"x-request-id", identity.encode()), (b"x-content-type-options", b"nosniff")]
                message = {**message, "headers": [*message["headers"], *added]}
            await reply.send(message)

        connection.begin_request()
        try:
            try:
                await self._app(scope, receive, send_with_headers)
            except ClientDisconnect:
                pass
            except Exception as error:
                if status:
                    raise
                failure = problem_of(error, self._service.backend.store.root)
                if failure.code == "disk-full":
                    await self._free_space(scope)
                await problem_reply(request, failure)(scope, receive, send_with_headers)
            await reply.finish()
        except asyncio.CancelledError:
            if status:
                connection.abort()
                # uvicorn logs a reply that is cut short as an error, unless it has seen the connection close.
                await wait_for_disconnect(receive)
            else:
                failure = problem(503, "shutting-down", "The server stopped before the work was done. Try again.")
                await problem_reply(request, failure)(scope, receive, send_with_headers)
        finally:
            connection.end_request()
            _release(scope)
            self._record(scope, method, status or _CLIENT_LEFT, time.perf_counter() - began)

    async def _free_space(self, scope: Scope) -> None:
        """Removes this request's scratch files before it is answered, so that they don't fail the client's next one."""
        _release(scope)
        await asyncio.to_thread(self._service.backend.store.wait_for_removals)

    def _record(self, scope: Scope, method: str, status: int, seconds: float) -> None:
        """Counts a finished request in the metrics, and logs it."""
        # Prometheus keeps a series for each label, so labels come from short lists, whatever clients send.
        route = getattr(scope.get("route"), "path", "other")
        labels = (method if method in _COUNTED_METHODS else "other", route)
        metrics.REQUESTS.labels(*labels, status).inc()
        metrics.REQUEST_SECONDS.labels(*labels).observe(seconds)
        fields = {
            "method": method,
            "path": scope["path"][:300],
            "status": status,
            "code": scope.get(PROBLEM_CODE),
            "ms": round(seconds * 1000, 2),
            "client": scope["client"] and scope["client"][0],
        }
        usual = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
        log.log(logging.WARNING if status >= 500 else usual, "request", extra={"fields": fields})


def _release(scope: Scope) -> None:
    for lease in scope[LEASES]:
        lease.close()
