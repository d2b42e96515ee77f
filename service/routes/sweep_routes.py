"""Plans a model on many settings of its devices."""

from fastapi import APIRouter, Request, Response

from partita.service.http.client_disconnects import while_connected
from partita.service.http.context import service_of
from partita.service.http.error_replies import WORK_FAULTS, problems
from partita.service.http.job_replies import ACCEPTED, PREFER, job_reply, wants_job
from partita.service.http.openapi import SWEEP_BODY
from partita.service.http.received_requests import received_request
from partita.service.http.sweep_replies import SWEEP_CONTENT, sweep_reply
from partita.service.jobs.sweep_task import run_sweep

router = APIRouter(prefix="/v1/sweeps", tags=["analysis"])


@router.post(
    "",
    response_class=Response,
    openapi_extra={**SWEEP_BODY, "parameters": [PREFER]},
    responses={**problems(*WORK_FAULTS), 200: {"description": "The rows.", "content": SWEEP_CONTENT}, 202: ACCEPTED},
)
async def sweep(request: Request) -> Response:
    """Plans a partition request for each combination of the values in `vary`. It stores no plan.

    The default partitioner is cost-based. The default objective is throughput if `max_period_ms` is the only limit on
    time.
    """
    service = service_of(request)
    async with received_request(request, is_sweep=True) as leased:
        if wants_job(request):
            return job_reply(await service.jobs.submit(leased))
        result = await while_connected(request, service.backend.planners.run(run_sweep, leased.checked))
        return await sweep_reply(request, result, leased.checked.model_name)
