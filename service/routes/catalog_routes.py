"""Lists and serves the strategies, presets, examples and JSON Schemas."""

from collections.abc import Collection
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from partita.api.examples import EXAMPLE_NAMES, example_bytes
from partita.basics.errors import InputError, did_you_mean, quoted
from partita.devices.cost_tables import CostTable
from partita.devices.presets import preset_file
from partita.devices.spec import PRESET_NAMES, DeviceList
from partita.modelgraph.json_graph import JsonGraph
from partita.partitioners.registry import PartitionerInfo, describe_partitioners
from partita.planning.plan import Plan
from partita.service.http.context import service_of
from partita.service.http.error_replies import problems

router = APIRouter(prefix="/v1", tags=["catalog"])

_MEDIA_TYPES = {".yaml": "application/yaml", ".json": "application/json", ".onnx": "application/octet-stream"}
_FORMATS: dict[str, type[BaseModel]] = {"plan": Plan, "devices": DeviceList, "graph": JsonGraph, "costs": CostTable}
_partitioners: list[PartitionerInfo] = []


class CatalogEntry(BaseModel):
    name: str
    url: str


def _one_of(names: Collection[str]) -> Any:
    """A path parameter whose choices are listed in OpenAPI but not enforced, since `_known` gives a better error."""
    return Path(json_schema_extra={"enum": list(names)})


@router.get("/partitioners", responses=problems(422, 503))
async def list_partitioners(request: Request) -> list[PartitionerInfo]:
    """The built-in and installed strategies, with their options."""
    if not _partitioners:
        # This runs in a worker, since it imports the plug-ins.
        _partitioners[:] = await service_of(request).backend.readers.run(describe_partitioners)
    return _partitioners


@router.get("/presets")
async def list_presets() -> list[CatalogEntry]:
    """The names that `devices` takes in place of a file."""
    return [CatalogEntry(name=name, url=f"/v1/presets/{name}") for name in PRESET_NAMES]


@router.get(
    "/presets/{name}", response_class=Response, responses={200: {"content": {"application/yaml": {}}}, **problems(404)}
)
def get_preset(name: Annotated[str, _one_of(PRESET_NAMES)]) -> Response:
    """A preset as a devices file to edit."""
    return Response(preset_file(_known(name, PRESET_NAMES, "preset")), media_type="application/yaml")


@router.get("/examples")
async def list_examples() -> list[CatalogEntry]:
    """Small models, and devices files for them."""
    return [CatalogEntry(name=name, url=f"/v1/examples/{name}") for name in EXAMPLE_NAMES]


@router.get(
    "/examples/{name}",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}, **problems(404, 503)},
)
async def get_example(request: Request, name: Annotated[str, _one_of(EXAMPLE_NAMES)]) -> Response:
    """One example file."""
    content = await service_of(request).backend.readers.run(example_bytes, _known(name, EXAMPLE_NAMES, "example"))
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@router.get("/schemas")
async def list_schemas() -> list[CatalogEntry]:
    """The formats that have a JSON Schema."""
    return [CatalogEntry(name=name, url=f"/v1/schemas/{name}") for name in _FORMATS]


@router.get(
    "/schemas/{name}",
    response_class=Response,
    responses={200: {"content": {"application/schema+json": {}}}, **problems(404)},
)
def get_schema(name: Annotated[str, _one_of(_FORMATS)]) -> Response:
    """One JSON Schema."""
    schema = _FORMATS[_known(name, _FORMATS, "schema")].model_json_schema()
    return JSONResponse(schema, media_type="application/schema+json")


def _known(name: str, names: Collection[str], what: str) -> str:
    if name not in names:
        hint = did_you_mean(name, names) or f" /v1/{what}s lists them."
        raise InputError("not-found", f"There is no {what} {quoted(name)}.{hint}")
    return name
