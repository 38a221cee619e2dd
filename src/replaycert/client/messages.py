"""The JSON bodies of the HTTP API. An outcome's is that of `--json`."""

import re
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from replaycert.audit.proofs import InclusionProof
from replaycert.certs.cell import Cell
from replaycert.wire import v2
from replaycert.wire.encoding import Record, encode

TOKEN = re.compile(r"[!-~]{8,}")
MAX_MORE = 256

More = Annotated[int, Meta(ge=0, le=MAX_MORE, description="Uncertified tokens after a target.")]
ActionFile = Annotated[bytes, Meta(description="An action file, in base64.")]


class Certify(Cell, frozen=True, kw_only=True):
    """A cell, and how to go about it."""

    action: ActionFile | None = None
    first_proposal: ActionFile | None = None
    protocol: Annotated[str, Meta(max_length=200)] | None = None
    least_energy: bool = False
    deadline: Annotated[float, Meta(gt=0, description="Seconds from arrival.")] | None = None

    def __post_init__(self) -> None:
        # Its JSON must be fit to store, since a retry is known by that.
        if self.conversation:
            self.conversation.check()
        if self.rule:
            v2.require_json(self.rule.json_schema)
            v2.require_json(self.rule.calls.tools if self.rule.calls else None)

    @property
    def cell(self) -> Cell:
        return Cell(**{name: getattr(self, name) for name in Cell.__struct_fields__})

    def stored(self) -> bytes:
        """The bytes that a retry is known by. It may allow more time than the first try did."""
        return encode((isinstance(self, CertifyAndCommit), replace(self, deadline=None)))


class CertifyAndCommit(Certify, frozen=True, kw_only=True):
    """A cell, and how to go about it."""

    more: More = 0


class Commit(Record, frozen=True):
    run_id: Annotated[str, Meta(pattern="^[0-9a-f]{6,32}$")]
    more: More = 0


class Running(Record, frozen=True, kw_only=True):
    """A run with no outcome yet."""

    run_id: str
    status: Literal["running"] = "running"
    tier: int = 0
    updates: int = 0


class Proof(Record, frozen=True):
    """A run's entries under a checkpoint, and their blobs by digest in hexadecimal."""

    checkpoint: str
    entries: tuple[InclusionProof, ...]
    blobs: dict[str, bytes]


class Head(Record, frozen=True):
    """The latest signed checkpoint, and the key that the store says it is signed by."""

    checkpoint: str
    size: int
    key: str


class Consistency(Record, frozen=True):
    old: int
    new: int
    proof: tuple[bytes, ...]


class Health(Record, frozen=True):
    status: Literal["alive", "ready"]


class Problem(Record, frozen=True, kw_only=True):
    """An error, as in RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
