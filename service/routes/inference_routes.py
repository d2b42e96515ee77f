"""The Open Inference Protocol over HTTP, with Triton's binary tensors and sequences. A model's name is a plan's id."""

import time
import zlib
from functools import partial
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any, cast

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from partita.basics.errors import InputError, PartitaError, quoted
from partita.service.http.bodies import Spool, read_body
from partita.service.http.client_disconnects import while_connected
from partita.service.http.context import held_plan, hold, service_of
from partita.service.http.downloads import file_reply
from partita.service.http.error_replies import WORK_FAULTS, problems
from partita.service.http.negotiation import preferred
from partita.service.http.openapi import INFER_BODY
from partita.service.inference.codings import CODINGS, IDENTITY
from partita.service.inference.messages import (
    VERSION,
    InferenceReply,
    InferenceTask,
    InferResponse,
    ModelMetadata,
    SequenceLimits,
    model_metadata,
)
from partita.service.jobs.backend import Backend
from partita.service.store.entries import Entry
from partita.service.store.leases import Lease
from partita.service.workers.worker import Continuation

public = APIRouter(prefix="/v2", tags=["inference"])
router = APIRouter(prefix="/v2", tags=["inference"])

_JSON_LENGTH = "Inference-Header-Content-Length"
_BINARY = "application/octet-stream"
_INFER_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The outputs.", "content": {_BINARY: {}}},
    **problems(*WORK_FAULTS),
}


class ServerMetadata(BaseModel):
    name: str = "partita"
    version: str = installed_version("partita")
    extensions: list[str] = ["binary_tensor_data", "sequence", "sequence(string_id)"]


@public.get("/health/live")
async def server_live() -> dict[str, bool]:
    """Answers 200 while the server is running."""
    return {"live": True}


@public.get("/health/ready")
async def server_ready() -> dict[str, bool]:
    """Answers 200 when the server accepts requests."""
    return {"ready": True}


@router.get("")
async def server_metadata() -> ServerMetadata:
    """The server's version and extensions."""
    return ServerMetadata()


@router.get("/models/{plan_id}", responses=problems(400, 404, 503))
@router.get("/models/{plan_id}/versions/{version}", include_in_schema=False)
async def describe_model(request: Request, plan_id: str) -> ModelMetadata:
    """The inputs and outputs. -1 is a dimension of any size."""
    bundle = _runnable_plan(request, plan_id)[1]
    return await service_of(request).backend.readers.run(model_metadata, bundle.folder)


@router.get("/models/{plan_id}/ready", responses=problems(400, 404))
@router.get("/models/{plan_id}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, plan_id: str) -> dict[str, str | bool]:
    """Answers 200 if the plan is stored and can be run. It is loaded by its first inference."""
    return {"name": _runnable_plan(request, plan_id)[0].id, "ready": True}


@router.post(
    "/models/{plan_id}/infer", response_model=InferResponse, responses=_INFER_REPLIES, openapi_extra=INFER_BODY
)
@router.post("/models/{plan_id}/versions/{version}/infer", include_in_schema=False)
async def run_model(request: Request, plan_id: str) -> Response:
    """Runs the plan. Tensors are JSON or binary, and bodies may be compressed with gzip or deflate."""
    service = service_of(request)
    settings, runners = service.settings, service.backend.runners
    plan, bundle = _runnable_plan(request, plan_id)
    coding, json_bytes = _coding(request), _json_bytes(request)
    scratch = hold(request, service.backend.store.scratch()).folder
    spool = Spool(scratch / "body")
    await read_body(request, settings.max_tensors, "--max-tensors", spool.write)
    body = spool.part("body")
    accepted = request.headers.get("accept-encoding", "")
    reply_coding = preferred(accepted, CODINGS)
    task = InferenceTask(
        bundle=bundle.folder,
        bundle_bytes=plan.bytes,
        body=scratch / body.file if body.file else body.content,
        json_bytes=json_bytes,
        coding=coding,
        json_reply_coding=reply_coding,
        # Raw floats hardly shrink, and HTTP libraries list every coding that they know without being asked.
        binary_reply_coding=IDENTITY if "," in accepted and ";" not in accepted else reply_coding,
        spill=scratch,
        max_bytes=settings.max_tensors,
        max_plans=settings.loaded_plans,
        # A third of a worker's memory is for plans and a quarter for state, which leaves the rest for requests.
        max_plan_bytes=runners.limits.memory_bytes // 3,
        provider_option=settings.provider_option,
        sequence_limits=SequenceLimits(
            settings.max_sequences,
            settings.max_state_memory or runners.limits.memory_bytes // 4,
            settings.sequence_timeout,
        ),
        received=time.monotonic(),
    )
    reply = await while_connected(request, _run_in_worker(service.backend, plan, task))
    headers = {} if reply.coding == IDENTITY else {"Content-Encoding": reply.coding}
    if reply.json_bytes is not None:
        headers[_JSON_LENGTH] = str(reply.json_bytes)
    media_type = "application/json" if reply.json_bytes is None else _BINARY
    if isinstance(reply.body, bytes):
        return Response(reply.body, 200, headers, media_type)
    return file_reply(request, reply.body, 200, media_type, headers)


async def _run_in_worker(backend: Backend, plan: Entry, task: InferenceTask) -> InferenceReply:
    sequence_runner = backend.sequence_runners[zlib.crc32(plan.id.encode()) % len(backend.sequence_runners)]
    pool = sequence_runner if plan.metadata()["has_state"] else backend.runners
    try:
        return cast(InferenceReply, await pool.run(_infer, task, affinity=plan.id))
    except InputError as error:
        # A second try can't continue a sequence, and would hide why the first was stopped.
        if error.code == "sequence-lost" and isinstance(first := error.__cause__, PartitaError):
            raise PartitaError(first.code, f"{first.message} The sequence's state is lost. Start it again.") from None
        raise


def _infer(task: InferenceTask) -> Continuation:
    # Imported in the worker: the server's own process loads no onnxruntime.
    from partita.service.inference.infer_task import infer

    return infer(task)


def unload_plan(backend: Backend, bundle: Path) -> None:
    """Has every worker unload a removed plan. A deleted file's space isn't freed while a worker has it mapped."""
    for pool in (backend.runners, *backend.sequence_runners):
        pool.notify(partial(_unload, bundle))


def _unload(bundle: Path) -> None:
    from partita.service.inference.infer_task import unload

    unload(bundle)


def free_idle_sequences(backend: Backend, idle_s: float) -> None:
    """Has the workers free the sequences that have been idle for longer than `idle_s`."""
    for pool in backend.sequence_runners:
        # A request may be a sequence's next step, and it ends the idle ones itself when it starts.
        if pool.is_idle:
            pool.notify(partial(_free_idle, time.monotonic() - idle_s))


def _free_idle(since: float) -> None:
    from partita.service.inference.infer_task import free_idle

    free_idle(since)


def _runnable_plan(request: Request, plan_id: str) -> tuple[Entry, Lease]:
    plan, bundle = held_plan(request, plan_id)
    if request.path_params.get("version", VERSION) != VERSION:
        raise InputError("not-found", f"A plan never changes, so its only version is {VERSION}.")
    if not plan.metadata()["outline"]["runnable"]:
        raise InputError("not-runnable", "The plan is of a JSON graph, which can't be run. Partition an ONNX model.")
    return plan, bundle


def _coding(request: Request) -> str:
    coding = request.headers.get("content-encoding", IDENTITY).strip().lower()
    if coding not in CODINGS:
        raise InputError(
            "unsupported-media-type", f"Can't read the Content-Encoding {quoted(coding)}. Use gzip or deflate."
        )
    return coding


def _json_bytes(request: Request) -> int | None:
    text = request.headers.get(_JSON_LENGTH)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InputError("bad-input", f"{_JSON_LENGTH} should be a number of bytes, not {quoted(text)}.")
    return None if text is None else int(text)
