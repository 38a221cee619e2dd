"""Errors: RFC 9457 problem documents, or on the chat routes, what OpenAI's client expects."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from replaycert.client.messages import Problem
from replaycert.daemon.dispatcher import QueueFull
from replaycert.daemon.request_handler import StillRunning
from replaycert.daemon.store_watch import why_unusable
from replaycert.errors import BadInput, NoSuchRun, PromptTooLong, RunErased, StoreError, Unavailable
from replaycert.model.memory import is_out_of_memory
from replaycert.runtime.diagnostics import log_failure

MEDIA_TYPE = "application/problem+json"
STATUSES = {
    RunErased: 410,
    NoSuchRun: 404,
    BadInput: 422,
    StillRunning: 409,
    QueueFull: 429,
    Unavailable: 503,
}
RETRY_SECONDS = {409: 1, 429: 1, 503: 2}
MAX_DETAIL_CHARACTERS = 1000
NO_ROUTE = (
    "there is no such route. Chat is at /v1/chat/completions, so OpenAI's client needs a URL "
    "that ends in /v1. Leave that off for `--server` and `Client`"
)
CHAT_PATHS = "/v1/chat/", "/v1/models", "/v1/responses"
CHAT_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class BadField(BadInput):
    """A fault in one field of a request. On the chat routes it is the error's `param`."""

    def __init__(self, field: str, why: str) -> None:
        self.field, self.why = field[:100], why
        super().__init__(f"`{self.field}` {why}")


class ChatProblem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ChatError(msgspec.Struct):
    error: ChatProblem


class HttpRefusal(NamedTuple):
    status: int
    detail: str
    headers: Mapping[str, str] | None = None
    cause: Exception | None = None

    def response(self, path: str) -> Response:
        """In the shape that this path's clients read."""
        headers = dict(self.headers or {})
        if self.status in RETRY_SECONDS:
            own = self.cause.retry_after if isinstance(self.cause, QueueFull) else None
            headers["Retry-After"] = str(own or RETRY_SECONDS[self.status])
        if path.startswith(CHAT_PATHS):
            status = 400 if self.status == 422 else self.status
            body = msgspec.json.encode(self.in_chat())
            return Response(body, status, headers, "application/json")
        title = HTTPStatus(self.status).phrase
        problem = Problem(title=title, status=self.status, detail=self._text)
        return Response(msgspec.json.encode(problem), self.status, headers, MEDIA_TYPE)

    def in_chat(self) -> ChatError:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        field = self.cause.field if isinstance(self.cause, BadField) else None
        is_too_long = isinstance(self.cause, PromptTooLong)
        code = "context_length_exceeded" if is_too_long else CHAT_CODES.get(self.status)
        return ChatError(ChatProblem(self._text, kind, field, code))

    @property
    def _text(self) -> str:
        """It may quote the request, and so be huge, or not be valid text."""
        text, half = self.detail, MAX_DETAIL_CHARACTERS // 2
        if len(text) > MAX_DETAIL_CHARACTERS:
            text = f"{text[:half]}...{text[-half:]}"
        return text.encode(errors="replace").decode()


def refusal_of(error: Exception) -> HttpRefusal:
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return HttpRefusal(status, str(error), cause=error)
    match error:
        case HTTPException(status_code=404, detail="Not Found"):
            return HttpRefusal(404, NO_ROUTE)
        case HTTPException():
            return HttpRefusal(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return HttpRefusal(422, "; ".join(f"{e['loc'][1]}: {e['msg']}" for e in error.errors()))
    log_failure("request_failed", error)
    if isinstance(error, StoreError):
        return HttpRefusal(503, why_unusable(error))
    if is_out_of_memory(error):
        return HttpRefusal(503, "there was not enough memory for the request")
    return HttpRefusal(500, "the request failed; the daemon's log says why")
