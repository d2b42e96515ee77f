"""The page at `/`. It holds no data, so it needs no token: it asks its user for one."""

from fastapi import APIRouter, HTTPException, Request, Response

from partita.analysis.report.assets import policy
from partita.service.http.context import service_of
from partita.service.page.page_files import index_html, static_files

public = APIRouter(include_in_schema=False)

_FRESH = {"Cache-Control": "no-cache"}


@public.get("/")
def page(request: Request) -> Response:
    # The report's frame inherits the policy, which must therefore allow the report's own script and style.
    own = policy("'self'")
    headers = {**_FRESH, "Content-Security-Policy": f"{own}; frame-ancestors 'none'"}
    return Response(index_html(bool(service_of(request).settings.token)), headers=headers, media_type="text/html")


@public.get("/page/{name}")
async def page_file(name: str) -> Response:
    if name not in static_files():
        raise HTTPException(404)
    content, media_type = static_files()[name]
    return Response(content, headers=_FRESH, media_type=media_type)
