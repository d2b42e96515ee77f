"""The page at `/`. It holds no data, so it needs no token: it asks its user for one."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles
from jinja2 import Template

from partita.analysis.report.assets import policy, theme
from partita.basics.options.declaration import GROUP_TITLES
from partita.service.http.context import service_of
from partita.service.http.received_requests import received_upload
from partita.service.jobs.request_fields import DECLARED_FIELDS
from partita.service.page.device_edits import edited_devices
from partita.service.page.form_fields import field_groups, file_roles

public = APIRouter(include_in_schema=False)
router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[1] / "page"
_INDEX = Template((_FOLDER / "index.html").read_text("utf-8"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
_STATIC = StaticFiles(directory=_FOLDER / "static")
_FRESH = {"Cache-Control": "no-cache"}


@public.get("/")
def page(request: Request) -> Response:
    # The report's frame inherits the policy, which must therefore allow the report's own script and style.
    own = policy("'self'")
    headers = {**_FRESH, "Content-Security-Policy": f"{own}; frame-ancestors 'none'"}
    needs_token = bool(service_of(request).settings.token)
    html = _INDEX.render(
        groups=field_groups(),
        titles=GROUP_TITLES,
        file_roles=file_roles(),
        default_strategy=DECLARED_FIELDS["partitioner"].default,
        needs_token=needs_token,
    )
    return Response(html, headers=headers, media_type="text/html")


@public.get("/page/{name:path}")
async def page_file(request: Request, name: str) -> Response:
    if name == "theme.css":
        return Response(theme(), headers=_FRESH, media_type="text/css")
    reply = await _STATIC.get_response(name, request.scope)
    reply.headers.update(_FRESH)
    return reply


@router.post("/page/devices")
async def edit_devices(request: Request, change: str | None = None) -> str:
    """Applies advice or a row of a sweep to the form's devices. It is only for the page, and no part of the API."""
    upload, folder = await received_upload(request)
    return await service_of(request).backend.readers.run(edited_devices, upload, folder.folder, change)
