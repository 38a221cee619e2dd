"""A request as its caller sent it, before a schema's text or a policy was joined to it."""

import json

from replaycert.errors import BadInput
from replaycert.wire.encoding import Record, digest
from replaycert.wire.v1 import Digest
from replaycert.wire.v3 import Delivery


class Sent(Record, frozen=True):
    body: Digest
    """From `body_digest`. It has no salt, so it never leaves the subject."""
    delivery: Delivery
    """How the reply is given: as an outcome, as one chat message, or as a chat's stream."""

    @property
    def is_chat(self) -> bool:
        return self.delivery != "outcome"


def body_digest(text: str | bytes | bytearray) -> bytes:
    """The same for any order of keys, white space, escapes and spelling of numbers."""
    try:
        value = json.loads(text, parse_float=_number)
        canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the request cannot be read as JSON: {error}") from error
    return digest("request", canonical.encode())


def _number(spelling: str) -> int | float:
    number = float(spelling)
    return int(number) if number.is_integer() else number
