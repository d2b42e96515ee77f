"""A stored plan's report, and its graph as DOT."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

import partita
from partita.analysis.report.assets import policy
from partita.service.http.client_disconnects import while_connected
from partita.service.http.context import held_plan, service_of
from partita.service.http.error_replies import problems
from partita.service.workers.worker import report_progress

router = APIRouter(prefix="/v1/partitions", tags=["plans"])

_DOT = "text/vnd.graphviz"
# A report's advice plans the model again, which is too slow for each look. A larger cache costs the server's memory.
_MAX_CACHED_BYTES = 32 << 20
# Reports by plan, title and variant, least recently read first.
_cached_reports: dict[tuple[str, str, str | None], bytes] = {}


@router.get(
    "/{plan_id}/report",
    response_class=Response,
    responses={200: {"description": "The report.", "content": {"text/html": {}}}, **problems(400, 404, 422, 503)},
)
async def get_report(
    request: Request,
    plan_id: str,
    variant: Annotated[str | None, Query(max_length=64, description="The variant to show in full.")] = None,
) -> Response:
    """One self-contained HTML file: the verdict, advice, timeline, subgraphs, memory, and each node's reasons."""
    plan, bundle = held_plan(request, plan_id)
    title = plan.metadata()["outline"]["model_name"]
    report = _cached_reports.pop((plan.id, title, variant), None)
    report = report or await service_of(request).backend.planners.run(_html, bundle.folder, title, variant)
    _cached_reports[plan.id, title, variant] = report
    while sum(map(len, _cached_reports.values())) > _MAX_CACHED_BYTES:
        del _cached_reports[next(iter(_cached_reports))]
    # The sandbox gives it an origin of its own, away from the page's token.
    headers = {"Content-Security-Policy": f"{policy()}; sandbox allow-scripts"}
    return Response(report, headers=headers, media_type="text/html")


@router.get(
    "/{plan_id}/dot",
    response_class=Response,
    responses={200: {"description": "The graph.", "content": {_DOT: {}}}, **problems(400, 404, 422, 503)},
)
async def get_dot(
    request: Request,
    plan_id: str,
    nodes: Annotated[bool, Query(description="Every node, in a cluster for its subgraph.")] = False,
) -> Response:
    """The graph of subgraphs, for Graphviz."""
    bundle = held_plan(request, plan_id)[1]
    drawing = service_of(request).backend.analyzers.run(_dot, bundle.folder, nodes)
    return Response(await while_connected(request, drawing), media_type=_DOT)


def _html(bundle: Path, title: str, variant: str | None) -> bytes:
    return partita.report(bundle, title=title, variant=variant, progress=report_progress).content


def _dot(bundle: Path, nodes: bool) -> bytes:
    return partita.report(bundle, format="dot", nodes=nodes).content
