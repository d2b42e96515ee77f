"""Paging for the lists of stored plans and models."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Query, Request

from partita.service.http.context import service_of
from partita.service.store.data_folder import Kind
from partita.service.store.entries import Entry

Limit = Annotated[int, Query(ge=1, le=500, description="The most items on a page.")]
Before = Annotated[int | None, Query(ge=1, le=2**53, description="Where the page starts. `next` supplies it.")]


def page_of(request: Request, kind: Kind, limit: int, before: int | None) -> tuple[list[Entry], str | None]:
    """One page of entries, newest first, and the path of the next page. Entries that come or go shift no page."""
    entries = service_of(request).backend.store.newest(kind, limit + 1, before)
    if len(entries) <= limit:
        return entries, None
    return entries[:limit], f"{request.scope['path']}?limit={limit}&before={entries[limit - 1].position}"


def stored(entry: Entry) -> dict[str, Any]:
    """The fields that every item of a list has."""
    return {"bytes": entry.bytes, "created": datetime.fromtimestamp(entry.created, UTC)}
