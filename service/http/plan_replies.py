"""A plan in the form that the client accepts: plan.json, the table, or the gates' verdict as JUnit or Markdown."""

from pathlib import Path
from typing import Any

from fastapi import Request, Response

from partita.analysis.gates.gate_checks import GateResult
from partita.analysis.gates.gate_reports import junit_xml, markdown_summary
from partita.analysis.summary import summary
from partita.bundles.bundle import read_plan
from partita.bundles.plan_file import PLAN_FILE
from partita.service.http.context import service_of
from partita.service.http.downloads import download, file_reply
from partita.service.http.error_replies import problem_reply
from partita.service.http.negotiation import preferred
from partita.service.jobs.problem_details import failed_gates
from partita.service.store.content import Content
from partita.service.store.leases import Lease

_JSON, _TABLE, _JUNIT, _MARKDOWN = "application/json", "text/plain", "application/xml", "text/markdown"
PLAN_CONTENT: dict[str, Any] = {
    _JSON: {"schema": {"$ref": "#/components/schemas/Plan"}},
    **{media_type: {"schema": {"type": "string"}} for media_type in (_TABLE, _JUNIT, _MARKDOWN)},
}


async def plan_reply(
    request: Request, plan_id: str, bundle: Lease, gates: list[GateResult], status: int = 200
) -> Response:
    """Replies with a stored plan, or with 422 if a gate failed. The caller holds `bundle` for the request."""
    media_type = preferred(request.headers.get("accept", ""), list(PLAN_CONTENT))
    failure = failed_gates(plan_id, gates)
    headers = {"Location": f"/v1/partitions/{plan_id}", "Vary": "Accept"}
    if media_type != _JSON:
        text = await service_of(request).backend.readers.run(_rendered, bundle.folder, media_type, gates)
        return Response(text, failure.status if failure else status, headers, media_type)
    if failure:
        return problem_reply(request, failure)
    if request.method != "GET":
        return file_reply(request, bundle.folder / PLAN_FILE, status, _JSON, headers | {"ETag": f'"{plan_id}"'})
    reply = download(request, Content.of_file(bundle.folder / PLAN_FILE), _JSON, plan_id)
    reply.headers["Vary"] = "Accept"
    return reply


def _rendered(bundle: Path, media_type: str, gates: list[GateResult]) -> str:
    plan = read_plan(bundle)
    if media_type == _TABLE:
        lines = [
            summary(plan).rstrip("\n"),
            *(f"FAILED {each.gate}: {each.message}" for each in gates if not each.passed),
        ]
        return "".join(f"{line}\n" for line in lines)
    return junit_xml(plan, gates) if media_type == _JUNIT else markdown_summary(plan, gates)
