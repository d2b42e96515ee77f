"""Stored files as replies, with ETags and ranges."""

from collections.abc import Mapping
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send

from partita.service.http.error_replies import problem_reply
from partita.service.http.exchange import HEAD_ONLY
from partita.service.jobs.problem_details import problem

_AT_ONCE_BYTES = 256 << 10


class _Download(FileResponse):
    chunk_size = 1 << 20

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = False

        async def send_unless_refused(message: Message) -> None:
            # Starlette would answer a bad range in plain text.
            nonlocal refused
            refused = refused or message.get("status") in (400, 416)
            if not refused:
                await send(message)

        # HTTP has a server ignore a range in a unit that it doesn't know.
        headers = [each for each in scope["headers"] if each[0] != b"range" or each[1].lower().startswith(b"bytes")]
        method = "HEAD" if scope[HEAD_ONLY] else scope["method"]
        await super().__call__({**scope, "method": method, "headers": headers}, receive, send_unless_refused)
        if refused:
            size = Path(self.path).stat().st_size
            failure = problem(416, "bad-range", f"The Range is malformed, or outside the file's {size:,} bytes.")
            await problem_reply(Request(scope), failure, {"Content-Range": f"bytes */{size}"})(scope, receive, send)


def download(request: Request, path: Path, media_type: str, tag: str, save_as: str | None = None) -> Response:
    """A file that never changes under `tag`. The caller holds its folder for the request."""
    headers = {"ETag": f'"{tag}"', "Cache-Control": "private, no-cache"}
    offered = [each.strip().removeprefix("W/") for each in request.headers.get("if-none-match", "").split(",")]
    if headers["ETag"] in offered or "*" in offered:
        return Response(status_code=304, headers=headers)
    return _Download(path, headers=headers, media_type=media_type, filename=save_as, stat_result=path.stat())


def file_reply(path: Path, status: int, media_type: str, headers: Mapping[str, str]) -> Response:
    """A file as the answer to a POST."""
    if path.stat().st_size <= _AT_ONCE_BYTES:
        return Response(path.read_bytes(), status, headers, media_type)
    return _Download(path, status, headers, media_type)
