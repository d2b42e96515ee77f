"""Makes, lists, serves and deletes plans."""

import asyncio
import hashlib
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.bundles.plan_file import PLAN_FILE
from partita.service.http.context import held_plan, hold, service_of
from partita.service.http.downloads import check_deletable, download, is_conditional
from partita.service.http.error_replies import WORK_FAULTS, problems
from partita.service.http.job_replies import ACCEPTED, PREFER, job_reply, wants_job
from partita.service.http.openapi import PARTITION_BODY
from partita.service.http.pages import Before, Limit, page_of, stored
from partita.service.http.plan_replies import PLAN_CONTENT, plan_reply
from partita.service.http.received_requests import received_request
from partita.service.jobs.backend import not_found
from partita.service.jobs.plan_task import PlanOutline
from partita.service.store.content import Content
from partita.service.store.leases import Lease

router = APIRouter(prefix="/v1/partitions", tags=["plans"])

_BINARY = "application/octet-stream"


class StoredPlan(PlanOutline):
    id: str
    bytes: int
    created: datetime


class PlanPage(BaseModel):
    items: list[StoredPlan]
    next: str | None


def _file_responses(media_type: str) -> dict[int | str, dict[str, Any]]:
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {
        200: {"description": "The file.", "content": content},
        206: {"description": "The part that `Range` asked for.", "content": content},
        304: {"description": "Not modified: its ETag matches `If-None-Match`."},
        **problems(404, 412, 416),
    }


@router.post(
    "",
    status_code=201,
    response_class=Response,
    openapi_extra={**PARTITION_BODY, "parameters": [PREFER]},
    responses={
        **problems(*WORK_FAULTS),
        200: {"description": "The plan, which was already stored.", "content": PLAN_CONTENT},
        201: {"description": "The plan, now stored.", "content": PLAN_CONTENT},
        202: ACCEPTED,
    },
)
async def partition(request: Request) -> Response:
    """Splits a model between devices. `Accept` chooses the plan, its table, or the gates as JUnit or Markdown."""
    service = service_of(request)
    async with received_request(request) as leased:
        if wants_job(request):
            return job_reply(await service.jobs.submit(leased))
        plan, bundle, created = await service.backend.plan(leased)
        gates = await service.backend.gate_results(leased.checked, hold(request, bundle))
        return await plan_reply(request, plan.id, bundle, gates, 201 if created else 200)


@router.get("", responses=problems(400))
async def list_plans(request: Request, limit: Limit = 50, before: Before = None) -> PlanPage:
    """The stored plans, newest first."""
    entries, following = page_of(request, "plans", limit, before)
    items = [StoredPlan(id=entry.id, **stored(entry), **entry.metadata()["outline"]) for entry in entries]
    return PlanPage(items=items, next=following)


@router.get(
    "/{plan_id}",
    response_class=Response,
    responses={**_file_responses("application/json"), 200: {"description": "The plan.", "content": PLAN_CONTENT}},
)
async def get_plan(request: Request, plan_id: str) -> Response:
    """The bundle's `plan.json`. With `Accept: text/plain`, its table."""
    return await plan_reply(request, plan_id, held_plan(request, plan_id)[1], [])


@router.delete("/{plan_id}", status_code=204, responses=problems(404, 412))
async def delete_plan(request: Request, plan_id: str) -> None:
    """Deletes a plan and its bundle. Downloads and inferences that have started still finish."""
    # A plan whose folder was removed by hand can't be opened, but can be deleted.
    if is_conditional(request):
        with service_of(request).backend.open_plan(plan_id)[1] as bundle:
            check_deletable(request, plan_id, Content.of_file(bundle.folder / PLAN_FILE).modified)
    if not await asyncio.to_thread(service_of(request).backend.store.delete, "plans", plan_id):
        raise not_found("plan", plan_id, "There is nothing to delete.")


@router.get("/{plan_id}/bundle", response_class=Response, responses=_file_responses("application/zip"))
async def get_bundle(request: Request, plan_id: str) -> Response:
    """The bundle as a zip, which `partita run` opens as it is."""
    zipped = await service_of(request).backend.zips.of(*held_plan(request, plan_id))
    return download(request, zipped, "application/zip", f"{plan_id}-zip", f"{plan_id}.zip")


@router.get(
    "/{plan_id}/export",
    response_class=Response,
    responses={**_file_responses("application/zip"), **problems(400, 422, 503, 507)},
)
async def get_export(request: Request, plan_id: str) -> Response:
    """A zip of `model.onnx`, its data files and `model.session.json`, for one stock onnxruntime session.

    The first request makes and checks the export, which is then stored with the plan.
    """
    backend = service_of(request).backend
    export, lease, _ = await backend.export(*held_plan(request, plan_id))
    zipped = await backend.zips.of(export, hold(request, lease))
    # A compiler need not give the same bytes again, so the tag is that of this one export.
    return download(request, zipped, "application/zip", f"{plan_id}-export-{export.position}", f"{plan_id}.export.zip")


@router.get(
    "/{plan_id}/subgraphs/{number}", response_class=Response, responses={**_file_responses(_BINARY), **problems(400)}
)
async def get_subgraph(request: Request, plan_id: str, number: Annotated[int, Path(ge=0)]) -> Response:
    """One subgraph's ONNX file. The first is number 0."""
    plan, bundle = held_plan(request, plan_id)
    files = plan.metadata()["subgraph_files"]
    if number >= len(files):
        raise InputError("file-not-found", f"The plan has {len(files):,} subgraphs, and the first is number 0.")
    if files[number] is None:
        raise InputError("file-not-found", "The plan is of a JSON graph, so its subgraphs have no files.")
    return _bundle_file(request, plan_id, bundle, files[number])


@router.get("/{plan_id}/files/{name}", response_class=Response, responses=_file_responses(_BINARY))
async def get_file(request: Request, plan_id: str, name: str) -> Response:
    """One of the plan's `data_files`, or any other file of its bundle."""
    plan, bundle = held_plan(request, plan_id)
    files = plan.metadata()["files"]
    if name not in files:
        raise InputError("file-not-found", f"The bundle has no file {quoted(name)}.{did_you_mean(name, files)}")
    return _bundle_file(request, plan_id, bundle, name)


def _bundle_file(request: Request, plan_id: str, bundle: Lease, name: str) -> Response:
    tag = f"{plan_id}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return download(request, Content.of_file(bundle.folder / name), _BINARY, tag, name)
