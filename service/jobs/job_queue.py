"""Partition requests and sweeps that outlive their connection, and the server too.

A job's upload is published in the store before the job is accepted, and deleted after its end is recorded.
So each upload found at start-up is a job to run again.
"""

import asyncio
import json
import logging
import secrets
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Literal

from pydantic import BaseModel, ConfigDict

from partita.analysis.gates.gate_checks import GateResult
from partita.analysis.sweeps.sweep_results import Sweep
from partita.basics.errors import InputError, quoted
from partita.service import metrics
from partita.service.jobs.backend import Backend, LeasedRequest
from partita.service.jobs.problem_details import ProblemDetails, failed_gates, problem_of
from partita.service.jobs.shared_work import publish
from partita.service.jobs.sweep_task import run_sweep
from partita.service.jobs.upload import Upload
from partita.service.store.ended_jobs import KEEP_DAYS, record_end, recorded_end
from partita.service.store.entries import Entry
from partita.service.store.leases import Lease
from partita.service.workers.pool import queue_full

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
_REQUEST_FILE = "request.json"
# The pauses before each new try after a 503. More tries outlast a longer overload, and delay the news of a failure.
_RETRY_PAUSES_S = (0, 1, 2, 4)
_log = logging.getLogger("partita")


class Job(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    kind: Literal["partition", "sweep"] = "partition"
    model_name: str = ""
    """The uploaded file's name, if it had one."""
    state: State = "queued"
    stage: str | None = None
    """What a running job is doing: "reading", "planning", "writing"..."""
    done: float | None = None
    """The share of that stage that is done, where it is known."""
    created: datetime
    ended: datetime | None = None
    plan_id: str | None = None
    """Set if it succeeded, and also if only a gate failed."""
    gates: list[GateResult] = []
    sweep: Sweep | None = None
    """The result of a sweep, which has no `plan_id`."""
    problem: ProblemDetails | None = None
    """Why it failed."""

    def report(self, stage: str, done: float | None) -> None:
        """The job's `Progress`. Any stage but "queued" shows that it is running."""
        if stage != "queued" and self.ended is None:
            self.state, self.stage, self.done = "running", stage, done


class Jobs:
    """The jobs of one server. Each runs as an asyncio task."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._store = backend.store
        self._unrecorded: dict[str, Job] = {}
        """The jobs whose end is not in the index: those that haven't ended, and those that ended on a full disk."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._arriving = 0
        """How many jobs are being stored. They already count against the queue."""
        metrics.JOBS.set_function(lambda: len(self.unfinished()))

    def unfinished(self) -> list[Job]:
        return [job for job in self._unrecorded.values() if job.ended is None]

    def get(self, job_id: str) -> Job:
        if job_id in self._unrecorded:
            return self._unrecorded[job_id]
        record = recorded_end(self._store.database, job_id)
        if record is None:
            message = f"There is no job {quoted(job_id, 80)}. A job is kept for {KEEP_DAYS} days after its end."
            raise InputError("job-not-found", message)
        return Job.model_validate_json(record)

    async def submit(self, leased: LeasedRequest) -> Job:
        """Stores a request durably as a job, and starts it."""
        planners = self._backend.planners
        if len(self._tasks) + self._arriving >= planners.size + planners.queue:
            raise queue_full()
        checked = leased.checked
        self._arriving += 1
        try:
            checked.folder.mkdir(exist_ok=True)
            await asyncio.to_thread(
                (checked.folder / _REQUEST_FILE).write_text, checked.upload.model_dump_json(), "utf-8"
            )
            kind = "sweep" if checked.vary else "partition"
            metadata_json = json.dumps({"kind": kind, "model": checked.stored_model, "model_name": checked.model_name})
            entry, lease, _ = await publish(self._store, "jobs", secrets.token_hex(16), checked.folder, metadata_json)
            return self._start(entry, lease)
        finally:
            self._arriving -= 1

    def resume(self) -> None:
        """Starts again the jobs that an earlier server accepted and did not finish."""
        for entry in reversed(self._store.newest("jobs")):
            if recorded_end(self._store.database, entry.id) is not None:
                self._store.delete("jobs", entry.id)
            elif found := self._store.open("jobs", entry.id):
                self._start(*found)

    def _start(self, entry: Entry, upload: Lease) -> Job:
        metadata_json, created = entry.metadata(), datetime.fromtimestamp(entry.created, UTC)
        job = Job(id=entry.id, kind=metadata_json["kind"], model_name=metadata_json["model_name"], created=created)
        self._unrecorded[job.id] = job
        # Lease the model at once, or it could be evicted before the task's first step.
        model = self._store.open("models", metadata_json["model"] or "")

        def release(_: object) -> None:
            del self._tasks[job.id]
            upload.close()
            if model:
                model[1].close()

        self._tasks[job.id] = asyncio.create_task(self._run(job, upload))
        self._tasks[job.id].add_done_callback(release)
        return job

    async def _run(self, job: Job, folder: Lease) -> None:
        for pause in (*_RETRY_PAUSES_S, None):
            try:
                upload = Upload.model_validate_json((folder.folder / _REQUEST_FILE).read_bytes())
                async with self._backend.check(upload, folder, admitted=True) as leased:
                    await (self._sweep if leased.checked.vary else self._partition)(job, leased)
                break
            except Exception as error:
                failure = problem_of(error, self._store.root)
            # A client would be told to try again, so the job does that itself.
            if failure.status != HTTPStatus.SERVICE_UNAVAILABLE or pause is None:
                job.problem = failure
                break
            await asyncio.sleep(pause)
        await self._end(job, "failed" if job.problem else "succeeded")

    async def _sweep(self, job: Job, leased: LeasedRequest) -> None:
        job.sweep = await self._backend.planners.run(run_sweep, leased.checked, progress=job.report, admitted=True)

    async def _partition(self, job: Job, leased: LeasedRequest) -> None:
        plan, bundle, _ = await self._backend.plan(leased, job.report, admitted=True)
        with bundle:
            job.gates = await self._backend.gate_results(leased.checked, bundle)
        job.plan_id = plan.id
        job.problem = failed_gates(plan.id, job.gates)

    async def _end(self, job: Job, state: State) -> None:
        job.state, job.stage, job.done, job.ended = state, None, None, datetime.now(UTC)
        _log.info("job ended", extra={"fields": {"job": job.id, "state": state, "plan": job.plan_id}})
        # On a full disk the end stays in memory, and a restart runs the job again, unless it was cancelled.
        with suppress(sqlite3.OperationalError):
            await asyncio.to_thread(record_end, self._store.database, job.id, job.model_dump_json())
            del self._unrecorded[job.id]
        if state == "cancelled" or job.id not in self._unrecorded:
            await asyncio.to_thread(self._store.delete, "jobs", job.id)

    async def cancel(self, job_id: str) -> Job:
        """Cancels a job and returns it. A job that has ended stays as it is."""
        job = self.get(job_id)
        if job.ended is None:
            if job_id in self._tasks:
                self._tasks[job_id].cancel()
            await self._end(job, "cancelled")
        return job

    def pause_queued(self) -> None:
        """Stops waiting for the jobs that have not started. They stay stored, for the next start-up."""
        for job_id, task in self._tasks.items():
            if job_id in self._unrecorded and self._unrecorded[job_id].state == "queued":
                task.cancel()

    async def drain(self, out_of_time: Callable[[], bool]) -> None:
        """Waits for the running jobs until `out_of_time`. Those that it then cancels run again after a restart."""
        self.pause_queued()
        while self._tasks:
            if out_of_time():
                for task in self._tasks.values():
                    task.cancel()
            await asyncio.wait(self._tasks.values(), timeout=0.1)
