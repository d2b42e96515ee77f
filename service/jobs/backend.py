"""The store and the workers, as the routes and the jobs use them."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from partita.analysis.gates.gate_checks import GateResult
from partita.basics.errors import InputError, quoted
from partita.basics.progress import Progress, no_progress
from partita.service import metrics
from partita.service.jobs.checked_requests import CheckedRequest, RequestLimits, check_request, gate_results
from partita.service.jobs.export_task import export_plan
from partita.service.jobs.plan_task import plan_request
from partita.service.jobs.shared_work import Published, SharedWork, publish
from partita.service.jobs.upload import Upload
from partita.service.store.entries import Entry, Store
from partita.service.store.leases import Lease
from partita.service.store.zips import ZipLayoutCache
from partita.service.workers.pool import Pool


@dataclass(frozen=True, slots=True)
class LeasedRequest:
    """A checked request, with the leases that keep its files on disk."""

    checked: CheckedRequest
    leases: tuple[Lease, ...]
    """A lease on the request's upload, and one on the stored model if it names one."""


class Backend:
    """The store and the pools of workers.

    All work on a request's content happens in a worker. Each kind of work has its own pool, so that short work never
    waits behind planning.
    """

    def __init__(
        self,
        store: Store,
        limits: RequestLimits,
        planners: Pool,
        runners: Pool,
        readers: Pool,
        analyzers: Pool,
        sequence_runners: Sequence[Pool] = (),
    ) -> None:
        self.store = store
        self.limits = limits
        self.planners = planners
        """The pool for planning, sweeps, advice, reports and exports, which may take minutes."""
        self.runners = runners
        """The pool for inference without state."""
        self.readers = readers
        """The pool for quick work, such as parsing a request or checking gates."""
        self.analyzers = analyzers
        """The pool for explanations, diffs and DOT, which may take seconds and would hold up the quick work."""
        self.sequence_runners = sequence_runners
        """Pools of one worker each. A plan that has state always runs in the same one, which holds its sequences."""
        self.pools = (planners, runners, readers, analyzers, *sequence_runners)
        self.zips = ZipLayoutCache()
        self._planning, self._exporting = SharedWork(), SharedWork()

    def open_plan(self, plan_id: str) -> tuple[Entry, Lease]:
        found = self.store.open("plans", plan_id)
        if found is None:
            raise not_found("plan", plan_id, "Partition the model again.")
        return found

    def open_model(self, digest: str) -> tuple[Entry, Lease]:
        found = self.store.open("models", digest)
        if found is None:
            raise not_found("model", digest, "Upload it with POST /v1/models.", "model")
        return found

    @asynccontextmanager
    async def check(self, upload: Upload, folder: Lease, admitted: bool = False) -> AsyncIterator[LeasedRequest]:
        """Has a worker check an upload, and leases the stored model that it names until the block ends."""
        checked = await self.readers.run(check_request, upload, folder.folder, self.limits, admitted=admitted)
        with ExitStack() as stack:
            leases = [folder]
            if checked.stored_model:
                model, lease = self.open_model(checked.stored_model)
                leases.append(stack.enter_context(lease))
                checked = replace(checked, model_folder=lease.folder, model_name=model.metadata()["name"])
            yield LeasedRequest(checked, tuple(leases))

    async def plan(self, leased: LeasedRequest, progress: Progress = no_progress, admitted: bool = False) -> Published:
        """Returns the request's plan: the stored one, the one that is being made for another request, or a new one."""
        checked = leased.checked

        async def make(report: Progress) -> Published:
            with self.store.scratch() as staged:
                plan_id, metadata = await self.planners.run(
                    plan_request, checked, staged.folder, progress=report, admitted=admitted
                )
                report("storing", None)
                published = await publish(self.store, "plans", plan_id, staged.folder, metadata, checked.key)
            metrics.PLANS_COMPUTED.inc()
            return published

        if stored := self.store.open_for_request(checked.key):
            metrics.PLANS_FOUND.inc()
            return *stored, False
        return await self._planning.join(checked.key, make, leased.leases, progress)

    async def export(self, plan: Entry, bundle: Lease) -> Published:
        """Returns a plan's export: the stored one, the one that is being made for another request, or a new one."""
        options = self.limits.provider_option
        # The server may be started again with options that choose another chip.
        export_id = plan.id + hashlib.sha256("\0".join(options).encode()).hexdigest()[:16]

        async def make(report: Progress) -> Published:
            with self.store.scratch() as staged:
                await self.planners.run(export_plan, bundle.folder, staged.folder, options, progress=report)
                published = await publish(self.store, "exports", export_id, staged.folder, "{}")
            if bundle.is_marked_for_removal:
                # The plan was deleted meanwhile. The lease still serves those who are waiting.
                asyncio.get_running_loop().run_in_executor(None, self.store.delete, "exports", export_id)
            return published

        if stored := self.store.open("exports", export_id):
            return *stored, False
        return await self._exporting.join(export_id, make, [bundle])

    async def gate_results(self, checked: CheckedRequest, bundle: Lease) -> list[GateResult]:
        return await self.readers.run(gate_results, checked, bundle.folder, admitted=True) if checked.has_gates else []


def not_found(what: str, name: str, fix: str, field: str | None = None) -> InputError:
    message = f"There is no {what} {quoted(name, 80)} on this server. It may have been deleted or evicted. {fix}"
    return InputError(f"{what}-not-found", message, field)
