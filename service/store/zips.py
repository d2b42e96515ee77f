"""Caches the layouts of recently downloaded zips, so that resuming a download doesn't read the whole bundle again."""

import asyncio

from partita.service.store.content import Content
from partita.service.store.entries import Entry
from partita.service.store.leases import Lease

# A layout holds only a zip's headers. Keeping more costs that memory, and spares more bundles a second reading.
_MAX_LAYOUTS = 32


class ZipLayoutCache:
    def __init__(self) -> None:
        self._layouts: dict[int, asyncio.Task[Content]] = {}
        """The task that computes each layout, by the entry's position in the store, least recently used first."""

    async def of(self, entry: Entry, lease: Lease) -> Content:
        """The zip of a bundle or an export. The caller must hold `lease` for as long as it reads the result."""
        layout = self._layouts.pop(entry.position, None)
        if layout is None or (layout.done() and layout.exception()):
            layout = asyncio.create_task(asyncio.to_thread(Content.of_zip, lease.folder))
        self._layouts[entry.position] = layout
        if len(self._layouts) > _MAX_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return await asyncio.shield(layout)
