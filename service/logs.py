"""Logs as one JSON object a line, on standard error. The server and its workers all log this way."""

import json
import logging
import math
import time
from contextvars import ContextVar
from datetime import UTC, datetime

from partita.service.resource_errors import is_out_of_descriptors

# A shorter interval shows more exactly how long descriptors were short, and fills the log faster.
_DESCRIPTOR_WARNING_INTERVAL_S = 60

log = logging.getLogger("partita")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # The command prints a bare message, so a warning's starts with its level.
            "event": record.getMessage().removeprefix("warning: "),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


class _DescriptorWarningFilter(logging.Filter):
    """Replaces the errors about file descriptors with one line a minute.

    Without descriptors, everything fails at once.
    """

    _quiet_until = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if not (record.exc_info and is_out_of_descriptors(record.exc_info[1])):
            return True
        if time.monotonic() < self._quiet_until:
            return False
        self._quiet_until = time.monotonic() + _DESCRIPTOR_WARNING_INTERVAL_S
        record.msg, record.args, record.exc_info = "out of file descriptors", (), None
        record.fields = {"detail": "New connections wait until others close. Raise the limit with `ulimit -n`."}
        return True


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    handler.addFilter(_DescriptorWarningFilter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())
