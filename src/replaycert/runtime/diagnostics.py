"""Structured events, under the standard logger `replaycert`. None holds a prompt or an answer."""

import json
import logging
import traceback
from datetime import UTC, datetime

import structlog

from replaycert.errors import ReplayCertError

logging.getLogger("replaycert").addHandler(logging.NullHandler())

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("replaycert"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ],
)


def log_failure(event: str, error: Exception, **facts: str) -> None:
    """Another library's message could quote a prompt, so only its type and its path are logged."""
    if isinstance(error, ReplayCertError):
        log.error(event, why=str(error), **facts)
    else:
        log.error(
            event, kind=type(error).__name__, at=traceback.format_tb(error.__traceback__), **facts
        )


def log_only_json() -> None:
    """For a process of our own: every line on standard error is an event, whoever logged it."""
    handler = logging.StreamHandler()
    handler.setFormatter(_AsEvent())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("replaycert").setLevel(logging.INFO)
    for name in ("transformers", "huggingface_hub"):  # each prints for itself
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True


class _AsEvent(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name == "replaycert":
            return record.getMessage()
        event = {
            "event": "library_message",  # its text could quote a prompt
            "level": record.levelname.lower(),
            "at": f"{record.name}, {record.filename}:{record.lineno}",
            "kind": type(record.exc_info[1]).__name__ if record.exc_info else None,
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
        }
        return json.dumps(event)
