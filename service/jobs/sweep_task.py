"""What a planning worker does with a request for a sweep."""

from partita.analysis.sweeps.sweep_results import Sweep
from partita.api.sweep import sweep_request
from partita.service.jobs.checked_requests import CheckedRequest
from partita.service.jobs.request_fields import Fields
from partita.service.workers.worker import report_progress


def run_sweep(checked: CheckedRequest) -> Sweep:
    fields = Fields(checked.upload, checked.folder)
    return Sweep(**dict(sweep_request(checked.request(), checked.vary, fields.gates(), report_progress)))
