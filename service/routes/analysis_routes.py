"""Explains a stored plan, advises on it, sets it against another, and compares the partitioners on a model."""

from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from partita.analysis.advice.advisor import MAX_REPLANS, advise
from partita.analysis.comparison import Comparison
from partita.analysis.diffs.plan_diff import Difference
from partita.analysis.plain_text import advice_text
from partita.analysis.results import Advice, Explanation
from partita.api.compare import compare_strategies
from partita.api.diff import diff
from partita.api.explain import explain
from partita.basics.errors import InputError
from partita.bundles.opened_plan import open_plan
from partita.service.http.client_disconnects import while_connected
from partita.service.http.context import held_plan, service_of
from partita.service.http.error_replies import WORK_FAULTS, problems
from partita.service.http.negotiation import preferred
from partita.service.http.openapi import PARTITION_BODY
from partita.service.http.received_requests import received_request
from partita.service.jobs.checked_requests import CheckedRequest
from partita.service.workers.worker import report_progress

router = APIRouter(prefix="/v1", tags=["analysis"])

_JSON, _TEXT = "application/json", "text/plain"
_Node = Annotated[str | None, Query(max_length=4096, description="Only this node, operator or glob over names.")]
_Variant = Annotated[str | None, Query(max_length=64, description="Which variant. The default is the first.")]
_Replan = Annotated[int | None, Query(ge=0, le=MAX_REPLANS, description="How many changes get a full search.")]


def _replies(model: type[BaseModel], *faults: int) -> dict[str, Any]:
    found = {
        "description": "With `Accept: text/plain`, the command's text.",
        "content": {_TEXT: {"schema": {"type": "string"}}},
    }
    return {"response_model": model, "responses": {200: found, **problems(*WORK_FAULTS, *faults)}}


def _wants_text(request: Request) -> bool:
    return preferred(request.headers.get("accept", ""), (_JSON, _TEXT)) == _TEXT


async def _reply(request: Request, work: Coroutine[Any, Any, str]) -> Response:
    body = await while_connected(request, work)
    return Response(body, headers={"Vary": "Accept"}, media_type=_TEXT if _wants_text(request) else _JSON)


@router.get("/partitions/{plan_id}/explanation", **_replies(Explanation, 404))
async def get_explanation(request: Request, plan_id: str, node: _Node = None) -> Response:
    """Says why each node is not on each of the other devices, and groups the nodes by cause."""
    folder, analyzers = held_plan(request, plan_id)[1].folder, service_of(request).backend.analyzers
    return await _reply(request, analyzers.run(_explained, folder, node, _wants_text(request)))


@router.get("/partitions/{plan_id}/advice", **_replies(Advice, 404))
async def get_advice(request: Request, plan_id: str, replan: _Replan = None, variant: _Variant = None) -> Response:
    """What would make the plan better, and by how much."""
    folder, planners = held_plan(request, plan_id)[1].folder, service_of(request).backend.planners
    return await _reply(request, planners.run(_advised, folder, replan, variant, _wants_text(request)))


@router.get("/partitions/{plan_id}/diff/{other_id}", **_replies(Difference, 404))
async def get_difference(request: Request, plan_id: str, other_id: str) -> Response:
    """Which nodes moved from the first plan to the other, and what that cost."""
    before, after = (held_plan(request, each)[1].folder for each in (plan_id, other_id))
    return await _reply(
        request, service_of(request).backend.analyzers.run(_diffed, before, after, _wants_text(request))
    )


@router.post("/comparisons", openapi_extra=PARTITION_BODY, **_replies(Comparison))
async def compare(request: Request) -> Response:
    """Runs every partitioner on the model of a partition request. It stores nothing."""
    async with received_request(request) as leased:
        return await _reply(
            request, service_of(request).backend.planners.run(_compared, leased.checked, _wants_text(request))
        )


def _explained(bundle: Path, node: str | None, as_text: bool) -> str:
    explanation = explain(bundle, node, advice=False)
    return explanation.text(everything=True) if as_text else explanation.model_dump_json(exclude={"advice"})


def _advised(bundle: Path, replan: int | None, variant: str | None, as_text: bool) -> str:
    advice = advise(open_plan(bundle, variant=variant), report_progress, replan)
    return advice_text(advice, True) if as_text else advice.model_dump_json()


def _diffed(before: Path, after: Path, as_text: bool) -> str:
    difference = diff(before, after)
    return difference.text(everything=True) if as_text else difference.model_dump_json()


def _compared(checked: CheckedRequest, as_text: bool) -> str:
    if checked.has_gates:
        raise InputError("bad-option", "A comparison checks no gates. Leave them out, or POST to /v1/partitions.")
    comparison = compare_strategies(checked.request(), progress=report_progress)
    return comparison.text() if as_text else comparison.model_dump_json()
