"""Models that are uploaded once, and named by digest from then on."""

import asyncio
import json
from datetime import datetime

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from partita.api.client.upload_names import bare_digest, upload_digest
from partita.basics.errors import InputError, quoted
from partita.service.http.context import hold, service_of
from partita.service.http.downloads import check_deletable, is_conditional
from partita.service.http.error_replies import problems
from partita.service.http.openapi import MODEL_BODY
from partita.service.http.pages import Before, Limit, page_of, stored
from partita.service.http.received_requests import received_upload
from partita.service.jobs.backend import not_found
from partita.service.jobs.shared_work import publish
from partita.service.jobs.upload import MODEL_FOLDER
from partita.service.store.entries import Entry

router = APIRouter(prefix="/v1/models", tags=["models"])


class StoredModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    digest: str
    """Give it as `model` in a partition request. For a model in one file, it is that file's SHA-256."""
    name: str
    """The file's name at its first upload."""
    bytes: int
    created: datetime


class ModelPage(BaseModel):
    items: list[StoredModel]
    next: str | None


@router.post(
    "",
    status_code=201,
    openapi_extra=MODEL_BODY,
    responses={200: {"description": "Already stored.", "model": StoredModel}, **problems(400, 408, 413, 415, 507)},
)
async def upload_model(request: Request, response: Response) -> StoredModel:
    """Stores a model and its external data. It is first read when a request names it."""
    upload, folder = await received_upload(request)
    if not upload.model_files:
        raise InputError("missing-field", "The request has no model file. Send one: -F model=@m.onnx.", "model")
    for part in upload.parts:
        if part.size:
            message = f"There is no field {quoted(part.name)} here. Send model, and each external file as data."
            raise InputError("unknown-field", message, part.name)
    store, digest = service_of(request).backend.store, upload_digest(upload.model_files)
    metadata_json = json.dumps({"name": upload.model_name})
    entry, lease, created = await publish(store, "models", digest, folder.folder / MODEL_FOLDER, metadata_json)
    hold(request, lease)
    response.status_code = 201 if created else 200
    response.headers["Location"] = f"/v1/models/sha256:{digest}"
    return _described(entry)


@router.get("", responses=problems(400))
async def list_models(request: Request, limit: Limit = 50, before: Before = None) -> ModelPage:
    """The stored models, newest first."""
    entries, following = page_of(request, "models", limit, before)
    return ModelPage(items=[_described(entry) for entry in entries], next=following)


@router.get("/{digest}", responses=problems(404))
async def get_model(request: Request, digest: str) -> StoredModel:
    """Describes a stored model. This counts as a use: a full store removes what was least recently used."""
    entry, lease = service_of(request).backend.open_model(bare_digest(digest) or digest)
    hold(request, lease)
    return _described(entry)


@router.delete("/{digest}", status_code=204, responses=problems(404, 412))
async def delete_model(request: Request, digest: str) -> None:
    """Deletes a stored model. The plans that were made from it are kept."""
    backend, model_id = service_of(request).backend, bare_digest(digest) or digest
    if is_conditional(request):
        backend.open_model(model_id)[1].close()
        check_deletable(request)
    if not await asyncio.to_thread(backend.store.delete, "models", model_id):
        raise not_found("model", digest, "There is nothing to delete.")


def _described(entry: Entry) -> StoredModel:
    return StoredModel(digest=f"sha256:{entry.id}", name=entry.metadata()["name"], **stored(entry))
