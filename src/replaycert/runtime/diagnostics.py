"""Structured events, under the standard logger `replaycert`. None holds a prompt or an answer."""

import logging
import traceback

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
