"""What a route can reach from its request: the settings, the store, the workers, and the request's leases."""

from dataclasses import dataclass
from typing import cast

from fastapi import Request

from partita.service.jobs.backend import Backend
from partita.service.jobs.job_queue import Jobs
from partita.service.settings import Settings
from partita.service.store.entries import Entry
from partita.service.store.leases import Lease

LEASES = "partita.leases"
HEAD_ONLY = "partita.head"


@dataclass(frozen=True, slots=True)
class Service:
    settings: Settings
    backend: Backend
    jobs: Jobs


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)


def hold(request: Request, lease: Lease) -> Lease:
    """Keeps the lease open until the reply has been sent, or the client has disconnected."""
    request.scope[LEASES].append(lease)
    return lease


def held_plan(request: Request, plan_id: str) -> tuple[Entry, Lease]:
    """Opens a stored plan for the rest of the request, or raises a 404. Its bundle is in the lease's `folder`."""
    entry, bundle = service_of(request).backend.open_plan(plan_id)
    return entry, hold(request, bundle)
