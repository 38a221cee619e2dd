"""The OpenAPI document's schemas, made from the records that are really read and written."""

from copy import deepcopy
from typing import Any

import msgspec

from replaycert.audit.receipt import Receipt
from replaycert.certs.outcome import Outcome
from replaycert.client import messages
from replaycert.daemon.chat.completion import Completion, ServedModels
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.problems import MEDIA_TYPE, ChatError
from replaycert.daemon.responses.output import ModelResponse
from replaycert.daemon.responses.request import ResponseRequest
from replaycert.reading.listing import RunList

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
BODIES = (
    messages.Certify,
    messages.CertifyAndCommit,
    messages.Commit,
    messages.Consistency,
    messages.Head,
    messages.Health,
    messages.Problem,
    messages.Proof,
    messages.Running,
)
CHAT_BODIES = ChatError, ChatRequest, Completion, ModelResponse, ResponseRequest, ServedModels
DIGEST = {"type": "string", "pattern": "^[0-9a-f]{64}$"}
ACTION: dict[str, Any] = {
    "type": "object",
    "required": ["digest", "energy", "layers"],
    "properties": {
        "digest": DIGEST,
        "energy": {"type": ["number", "null"]},
        "layers": {"type": "array", "items": {"type": "integer"}},
        "steps": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "Under a rule, the steps of the reply that are written to.",
        },
    },
}

Document = dict[str, Any]


def components() -> Document:
    _, schemas = msgspec.json.schema_components(
        [Outcome, Receipt, RunList, *BODIES, *CHAT_BODIES],
        ref_template=REFERENCE,
        schema_hook=lambda _: ACTION,
    )
    # An outcome spells its digests in hexadecimal, and a receipt in base64.
    schemas["Statement"]["properties"]["model"] = deepcopy(schemas["ModelIdentity"])
    schemas["ModelIdentity"]["properties"] |= {"weights": DIGEST, "tokenizer": DIGEST}
    schemas["PolicyTerms"]["properties"]["digest"] = DIGEST
    for body in (ChatRequest, ResponseRequest):  # in these a null field is an unset one
        schema = schemas[body.__name__]
        for name in schema["properties"].keys() - schema["required"]:
            schema["properties"][name] = {"anyOf": [schema["properties"][name], {"type": "null"}]}
    return {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}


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
