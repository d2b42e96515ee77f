"""Stored files as replies, with the preconditions and ranges of RFC 9110."""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import formatdate, parsedate_to_datetime
from pathlib import Path
from urllib.parse import quote

from fastapi import Request, Response

from partita.basics.errors import InputError
from partita.service.http.context import HEAD_ONLY
from partita.service.http.error_replies import problem_reply
from partita.service.http.sending import StreamedResponse
from partita.service.jobs.problem_details import problem
from partita.service.store.content import Content

# Up to this size a reply is read on the event loop, which saves a thread's wake-up and blocks the loop for the read.
_MAX_UNSTREAMED_BYTES = 256 << 10
# A request for more ranges gets the whole file, as RFC 9110 allows. Each range costs a read and a header.
_MAX_RANGES = 100
_RANGE = re.compile(r"(\d{1,30})-(\d{0,30})|-(\d{1,30})", re.ASCII)


def download(request: Request, content: Content, media_type: str, tag: str, save_as: str | None = None) -> Response:
    """Replies to a GET with content whose ETag is `tag`. The caller holds a lease on its files for the request."""
    headers = {"ETag": f'"{tag}"', "Cache-Control": "private, no-cache"}
    check_unchanged(request, tag, content.modified)
    if "if-none-match" in request.headers:
        is_cached = _none_match_lists(request, tag)
    else:
        is_cached = content.modified <= (_date(request, "if-modified-since") or -1)
    if is_cached:
        return Response(status_code=304, headers=headers)
    headers |= {"Last-Modified": formatdate(content.modified, usegmt=True), "Accept-Ranges": "bytes"}
    if save_as:
        name = f'filename="{save_as}"' if quote(save_as) == save_as else f"filename*=utf-8''{quote(save_as)}"
        headers["Content-Disposition"] = f"attachment; {name}"
    unit, _, asked = request.headers.get("range", "").partition("=")
    is_same = request.headers.get("if-range") in (None, headers["ETag"], headers["Last-Modified"])
    if unit.strip().lower() != "bytes" or not is_same or asked.count(",") >= _MAX_RANGES:
        return _reply(request, content, 200, media_type, headers)
    if ranges := _ranges(asked, content.size):
        return _partial_reply(request, content, ranges, media_type, headers)
    failure = problem(416, "bad-range", f"The Range is malformed, or outside the file's {content.size:,} bytes.")
    return problem_reply(request, failure, {"Content-Range": f"bytes */{content.size}"})


def file_reply(request: Request, path: Path, status: int, media_type: str, headers: Mapping[str, str]) -> Response:
    """Replies to a POST with a file. Preconditions and ranges don't apply."""
    return _reply(request, Content.of_file(path), status, media_type, headers)


def check_unchanged(request: Request, tag: str | None = None, modified: int = 0) -> None:
    """Raises a 412 unless `If-Match`, or else `If-Unmodified-Since`, holds for a resource with this ETag and time."""
    if "if-match" in request.headers:
        if not {"*", tag and f'"{tag}"'} & _header_items(request, "if-match"):
            own = f'whose ETag is "{tag}"' if tag else "which has no ETag"
            raise InputError("precondition-failed", f"If-Match names something other than this, {own}. Leave it out.")
    elif (since := _date(request, "if-unmodified-since")) is not None and modified > since:
        raise InputError("precondition-failed", "This was stored after If-Unmodified-Since. Use If-Match instead.")


def is_conditional(request: Request) -> bool:
    return any(name in request.headers for name in ("if-match", "if-none-match", "if-unmodified-since"))


def check_deletable(request: Request, tag: str | None = None, modified: int = 0) -> None:
    """Raises a 412 unless a DELETE's preconditions hold. Check first that the resource exists, for the 404."""
    check_unchanged(request, tag, modified)
    if _none_match_lists(request, tag):
        raise InputError("precondition-failed", "If-None-Match names this, so it was not deleted. Leave it out.")


def _none_match_lists(request: Request, tag: str | None) -> bool:
    """Whether `If-None-Match` has this ETag or "*"."""
    return bool({"*", tag and f'"{tag}"', tag and f'W/"{tag}"'} & _header_items(request, "if-none-match"))


def _header_items(request: Request, header: str) -> set[str]:
    return {each.strip() for line in request.headers.getlist(header) for each in line.split(",")}


def _date(request: Request, header: str) -> float | None:
    """The time in a header. It is None for a malformed date, which HTTP tells a server to ignore."""
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(request.headers.get(header, ""))
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None


def _ranges(asked: str, size: int) -> list[range]:
    """Parses byte ranges, and sorts and merges them so that no byte is sent twice.

    If one is malformed, it gives none.
    """
    wanted = []
    for text in filter(None, map(str.strip, asked.split(","))):
        if not (found := _RANGE.fullmatch(text)):
            return []
        first, last, tail = found.groups()
        start = max(size - int(tail), 0) if tail else int(first)
        wanted.append(range(start, min(int(last) + 1, size) if last else size))
    merged: list[range] = []
    for each in sorted(filter(None, wanted), key=lambda each: each.start):
        if merged and each.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged


def _partial_reply(
    request: Request, content: Content, ranges: list[range], media_type: str, headers: dict[str, str]
) -> Response:
    parts = {f"bytes {each.start}-{each.stop - 1}/{content.size}": content.within(each) for each in ranges}
    if len(parts) == 1:
        content_range, part = parts.popitem()
        return _reply(request, part, 206, media_type, headers | {"Content-Range": content_range})
    boundary, body = secrets.token_hex(16), Content(())
    for content_range, part in parts.items():
        head = f"--{boundary}\r\nContent-Type: {media_type}\r\nContent-Range: {content_range}\r\n\r\n"
        body = Content((*body.parts, head.encode(), *part.parts, b"\r\n"))
    body = Content((*body.parts, f"--{boundary}--\r\n".encode()))
    return _reply(request, body, 206, f"multipart/byteranges; boundary={boundary}", headers)


def _reply(request: Request, content: Content, status: int, media_type: str, headers: Mapping[str, str]) -> Response:
    headers = {**headers, "Content-Length": str(content.size)}
    if request.scope[HEAD_ONLY]:
        return Response(None, status, headers, media_type)
    if content.size <= _MAX_UNSTREAMED_BYTES:
        return Response(content.reader().read(content.size), status, headers, media_type)
    return StreamedResponse(content, status, headers, media_type)
