"""The OpenAPI document's schemas, made from the records that are really read and written."""

from copy import deepcopy
from typing import Any

import msgspec

from replaycert.audit.receipt import Receipt
from replaycert.certs.outcome import Outcome
from replaycert.client import messages
from replaycert.daemon.chat.completion import Completion, ServedModels
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.problems import ChatError
from replaycert.daemon.responses.output import ModelResponse
from replaycert.daemon.responses.request import ResponseRequest
from replaycert.daemon.schema import REFERENCE, Document
from replaycert.reading.listing import RunList
from replaycert.wire.v3 import PHASE_STEPS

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
        "positions": {"type": "array", "items": {"enum": list(PHASE_STEPS)}},
        "steps": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "Under a rule, the steps of the reply that are written to.",
        },
    },
}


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
    _respell_patterns(schemas)
    return {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}


def _respell_patterns(schema: object) -> None:
    """JSON Schema's regexes are ECMAScript's, which spell Python's `\\Z` as `$`."""
    if isinstance(schema, dict):
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = schema["pattern"].replace(r"\Z", "$")
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            _respell_patterns(part)
