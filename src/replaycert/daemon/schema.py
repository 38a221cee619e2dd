"""What a route takes, gives and fails with, as the OpenAPI document states it."""

from typing import Any

from replaycert.client import messages
from replaycert.daemon.problems import MEDIA_TYPE, ChatError

EVENTS = "text/event-stream"
REFERENCE = "#/components/schemas/{name}"
PROBLEMS = {
    400: "The body is not JSON",
    401: "The token is missing or wrong",
    403: "The Host, the Origin or the token's scope does not allow it",
    404: "No such run",
    408: "The body came too slowly",
    409: "The run has not ended",
    410: "The run was erased",
    413: "The body is too large",
    415: "The body is compressed",
    422: "The request cannot be run, or its Idempotency-Key belongs to another",
    429: "The queue is full, or a deadline would be missed",
    503: "The daemon is not ready",
}

Document = dict[str, Any]


def takes(body: type) -> Document:
    return {"requestBody": {"required": True, "content": _json(body)}}


def gives(*bodies: type, status: int = 200, meaning: str = "Success") -> dict[int | str, Document]:
    return {status: {"description": meaning, "content": _json(*bodies)}}


def fails(*statuses: int) -> dict[int | str, Document]:
    content = {MEDIA_TYPE: {"schema": _reference(messages.Problem)}}
    return _errors(statuses, PROBLEMS, content)


def fails_in_chat(*statuses: int) -> dict[int | str, Document]:
    meanings = PROBLEMS | {400: "The request cannot be run", 404: "No such model"}
    return _errors(statuses, meanings, _json(ChatError))


def answers_in_chat(body: type) -> dict[int | str, Document]:
    """Those of a route that gives a reply, whole or as events."""
    answers = gives(body)
    answers[200]["content"][EVENTS] = {}
    return answers | fails_in_chat(400, 408, 413, 415, 429, 503)


def _errors(
    statuses: tuple[int, ...], meanings: dict[int, str], content: Document
) -> dict[int | str, Document]:
    """With no default, FastAPI would list a 422 of its own shape, which is never sent."""
    listed: dict[int | str, str] = {status: meanings[status] for status in statuses}
    listed["default"] = "Any other error"
    return {status: {"description": text, "content": content} for status, text in listed.items()}


def _json(*bodies: type) -> Document:
    options = list(map(_reference, bodies))
    return {"application/json": {"schema": {"anyOf": options} if options[1:] else options[0]}}


def _reference(body: type) -> Document:
    return {"$ref": REFERENCE.format(name=body.__name__)}
