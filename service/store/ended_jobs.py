"""How jobs ended. A job that has not ended is an entry of the kind "jobs", which holds its request."""

import time

from partita.service.store.database import Database

KEEP_DAYS = 7


def record_end(database: Database, job_id: str, record: str) -> None:
    now = time.time()
    with database.transaction() as index:
        index.execute("DELETE FROM ended_jobs WHERE ended < ?", (now - KEEP_DAYS * 86_400,))
        index.execute("INSERT OR IGNORE INTO ended_jobs VALUES (?, ?, ?)", (job_id, now, record))


def end_of(database: Database, job_id: str) -> str | None:
    rows = database.rows("SELECT record FROM ended_jobs WHERE id = ?", job_id)
    return str(rows[0][0]) if rows else None
