"""A failure as RFC 9457 problem details: a reply's body, or what a failed job keeps."""

import logging
import re
from http import HTTPStatus
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from partita.analysis.gates.gate_checks import GateResult
from partita.basics.errors import InputError, PartitaError
from partita.service.resource_errors import as_resource_error, is_out_of_descriptors

_log = logging.getLogger("partita")
# For a code that isn't listed here or in `_NOT_FOUND`, bad input is 400 and work that can't be done is 422.
_STATUS_BY_CODE = {
    "unauthorized": 401,
    "foreign-host": 403,
    "foreign-origin": 403,
    "upload-stalled": 408,
    "job-not-ended": 409,
    "job-cancelled": 409,
    "precondition-failed": 412,
    "too-large": 413,
    "unsupported-media-type": 415,
    "internal-error": 500,
    "queue-full": 503,
    "sequences-full": 503,
    "worker-killed": 503,
    "out-of-descriptors": 503,
    "disk-full": 507,
}
_NOT_FOUND = ("plan-not-found", "model-not-found", "job-not-found", "file-not-found", "not-found")


class ProblemDetails(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    type: str = "about:blank"
    title: str
    status: int
    code: str
    """A stable name for the error, which programs can test."""
    detail: str
    """The cause and the fix, for people."""
    field: str | None = None
    """The request's field at fault."""
    request_id: str | None = None
    """The request's id, which is also in the server's log."""
    plan_id: str | None = None
    """After a failed gate: the plan, which is stored all the same."""
    gates: list[GateResult] | None = None
    """After a failed gate: each gate's verdict, and the nodes to blame."""


def problem(status: int, code: str, detail: str, field: str | None = None) -> ProblemDetails:
    return ProblemDetails(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail, field=field)


def problem_of(error: Exception, data_folder: Path) -> ProblemDetails:
    """Describes an exception for the client. A bug of ours is logged, and the client learns only that it happened."""
    known = error if isinstance(error, PartitaError) else as_resource_error(error)
    if known is None:
        _log.error("internal error", exc_info=error)
        known = PartitaError("internal-error", "The server failed through a fault of its own. Its log has the cause.")
    elif is_out_of_descriptors(error):
        _log.warning("request failed", exc_info=error)
    # The traceback's frames refer to tasks that refer to the error. That cycle would keep the request's body in memory.
    error.__traceback__ = None
    otherwise = 400 if isinstance(known, InputError) else 422
    status = 404 if known.code in _NOT_FOUND else _STATUS_BY_CODE.get(known.code, otherwise)
    return problem(status, known.code, _without_paths(known.message, data_folder), known.field)


def failed_gates(plan_id: str, results: list[GateResult]) -> ProblemDetails | None:
    """The problem to report if any gate failed, and otherwise None."""
    failures = [f"{result.gate}: {result.message}" for result in results if not result.passed]
    if not failures:
        return None
    detail = "\n".join([*failures, f"The plan is stored at /v1/partitions/{plan_id}."])
    return problem(422, "gate-failed", detail).model_copy(update={"plan_id": plan_id, "gates": results})


def _without_paths(message: str, data_folder: Path) -> str:
    """Removes the server's folders from a message. A client knows its files only by their names."""
    entry = rf"{re.escape(str(data_folder))}/\w+/[0-9a-f]+"
    return re.sub(entry, ".", re.sub(rf"{entry}/(model/)?", "", message))
