"""Errors as replies: problem details, except under /v2, whose protocol has a form of its own."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Match

from partita.basics.errors import printable, quoted
from partita.service.jobs.problem_details import ProblemDetails, problem
from partita.service.logs import request_id

PROBLEM_JSON = "application/problem+json"
PROBLEM_CODE = "partita.code"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_MEANINGS = {
    400: "The request can't be used.",
    401: "The bearer token is missing or wrong.",
    403: "A browser sent the request from another site's page.",
    404: "It doesn't exist, or it was deleted or evicted.",
    408: "The upload stalled.",
    409: "The job has not ended, or was cancelled.",
    412: "A precondition, such as `If-Match`, does not hold.",
    413: "The request is over a limit.",
    415: "The body's type or encoding is not one that this route reads.",
    416: "The range is outside the file.",
    422: "The work can't be done: no plan fits, a gate failed, or a worker's limit was reached.",
    503: "The server is overloaded, or the worker was killed. Try again after `Retry-After` seconds.",
    507: "The server's disk is full.",
}
WORK_FAULTS = (400, 404, 408, 413, 415, 422, 503, 507)
"""The error statuses of a route that reads a body and calls a worker."""


def problem_reply(request: Request, failure: ProblemDetails, headers: Mapping[str, str] | None = None) -> Response:
    request.scope[PROBLEM_CODE] = failure.code
    all_headers = {**_HEADERS.get(failure.status, {}), **(headers or {})}
    if failure.plan_id:
        all_headers["Location"] = f"/v1/partitions/{failure.plan_id}"
    if request.scope["path"].startswith("/v2"):
        return JSONResponse({"error": failure.detail}, failure.status, all_headers)
    body = failure.model_copy(update={"request_id": request_id.get()}).model_dump_json(exclude_none=True, indent=1)
    return Response(f"{body}\n", failure.status, all_headers, PROBLEM_JSON)


async def framework_error(request: Request, error: Exception) -> Response:
    """Replies to what FastAPI itself refuses: an unknown path or method, or a parameter of the wrong type."""
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        name = printable(str(fault["loc"][-1]))
        return problem_reply(request, problem(400, "bad-parameter", f"{name}: {printable(fault['msg'])}.", name))
    assert isinstance(error, HTTPException)
    code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
    path = request.scope["path"]
    fix = "No route ends with a slash." if path != "/" and path.endswith("/") else "/docs lists the routes."
    detail = f"{error.detail}: {request.method} {quoted(path)}. {fix}"
    headers = {"Allow": _allowed_methods(request)} if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED else {}
    return problem_reply(request, problem(error.status_code, code, detail), headers)


def _allowed_methods(request: Request) -> str:
    """The `Allow` header for the request's path. Starlette's own names only the methods of the path's first route."""
    methods = [
        method
        for method in ("GET", "POST", "DELETE")
        if any(route.matches({**request.scope, "method": method})[0] == Match.FULL for route in request.app.routes)
    ]
    return ", ".join(methods).replace("GET", "GET, HEAD")


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describes these error statuses for a route's `responses` in OpenAPI."""
    content = {PROBLEM_JSON: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}
