"""Writes logs to standard error, as text or JSON lines. Pass `extra={"job": id}` to tie a line to its job."""

import json
import logging
from datetime import UTC, datetime

from service.settings import Settings

log = logging.getLogger("warmtune")
_FIELDS = ("job", "worker", "device")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={getattr(record, name)}" for name in _FIELDS if hasattr(record, name))
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower()} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(settings.log_level.upper())
    queue_log = logging.getLogger("dbos")
    queue_log.handlers = [handler]
    queue_log.propagate = False
    # The worker reports a database outage once, in a line; the queue would repeat it with a traceback at every poll.
    queue_log.setLevel(logging.DEBUG if settings.log_level == "debug" else logging.ERROR)
