"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from replaycert.client.messages import Problem
from replaycert.daemon.intake import StillRunning
from replaycert.daemon.scheduler import Full
from replaycert.errors import BadInput, NoSuchRun, StoreError, Unavailable
from replaycert.runtime.diagnostics import log_failure

MEDIA_TYPE = "application/problem+json"
STATUSES = {NoSuchRun: 404, BadInput: 422, StillRunning: 409, Full: 429, Unavailable: 503}
RETRY_SECONDS = {409: 1, 429: 1, 503: 2}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    text = detail.encode(errors="replace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=text)
    retry = {"Retry-After": str(RETRY_SECONDS[status])} if status in RETRY_SECONDS else {}
    return Response(msgspec.json.encode(body), status, {**retry, **(headers or {})}, MEDIA_TYPE)


def problem_of(error: Exception) -> Response:
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return problem(status, str(error))
    match error:
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return problem(422, "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors()))
    log_failure("request_failed", error)
    if isinstance(error, StoreError):
        return problem(503, "the log cannot be read or written now")
    return problem(500, "the request failed; the daemon's log says why")
