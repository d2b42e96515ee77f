"""The records of jobs that have ended. Until it ends, a job is an entry of the store that holds its request."""

import time

from partita.service.store.database import Database

# A longer time lets clients fetch a result later, and lets the index grow.
KEEP_DAYS = 7


def record_end(database: Database, job_id: str, record: str) -> None:
    """Stores a job's final record, unless it has one already, and drops the records that have expired."""
    now = time.time()
    with database.transaction() as index:
        index.execute("DELETE FROM ended_jobs WHERE ended < ?", (now - KEEP_DAYS * 86_400,))
        index.execute("INSERT OR IGNORE INTO ended_jobs VALUES (?, ?, ?)", (job_id, now, record))


def recorded_end(database: Database, job_id: str) -> str | None:
    """The final record of a job as JSON, or None if the job has not ended or its record has expired."""
    rows = database.rows("SELECT record FROM ended_jobs WHERE id = ?", job_id)
    return str(rows[0][0]) if rows else None
