"""What a receipt states of a run. The ledger and the verifier both derive it here.

The entry that ends a run holds its digest. Its two salts come from the subject's by a one-way
function, so they open nothing else, and erasing the subject erases them.
"""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.certs.custom_utility import CustomUtility, ShippedUtility
from replaycert.certs.entries import TRANSIENT, Release, Verdict
from replaycert.certs.protocol import SHIPPED, editions
from replaycert.certs.reply import Ending, Reply
from replaycert.certs.terms import ModelIdentity, Subject, Terms
from replaycert.rules.call_splitter import CallSplitter
from replaycert.rules.reasoning import ReasoningSplitter
from replaycert.wire.codec import LATEST, Codec
from replaycert.wire.encoding import Record, digest
from replaycert.wire.v1 import Digest
from replaycert.wire.v3 import CellV3, StatementV3


class SaltedRequest(Record, frozen=True):
    kind: Literal["body", "cell"]
    """The body that a daemon was sent, or the cell of a run that had no daemon."""
    salt: Digest
    digest: Digest

    def is_of(self, unsalted: bytes) -> bool:
        return digest("request", self.salt + unsalted) == self.digest


class NamedPolicy(Record, frozen=True):
    name: str | None
    """None if the policy bans it, since the name would then give a ban away."""
    digest: Digest


class NamedProtocol(Record, frozen=True):
    """What `committed` meant for this run."""

    digest: Digest
    utility: ShippedUtility | CustomUtility

    @property
    def shipped_name(self) -> str | None:
        """Its own name is the writer's to choose, so only the digest can tell."""
        known = (edition for name in SHIPPED for edition in editions(name))
        return next((each.name for each in known if each.digest == self.digest), None)


class GivenCall(Record, frozen=True):
    name: str
    arguments: str


class GivenReply(Record, frozen=True, kw_only=True):
    """All that the caller was given, and nothing that it was not."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[GivenCall, ...] = ()
    ending: Ending | None = None
    """Of a whole reply under a rule."""
    continuation: str = ""
    """The model's text after a target. Nothing certifies it."""
    appended: str | None = None
    """The policy's text, and not the model's. So is `fallback`."""
    fallback: str | None = None


class Statement(Record, frozen=True):
    salt: Digest
    model: ModelIdentity
    protocol: NamedProtocol
    policy: NamedPolicy | None
    request: SaltedRequest | None
    reply: GivenReply

    @property
    def digest(self) -> bytes:
        return digest("statement", STATEMENT.write(self, LATEST))


STATEMENT = Codec[Statement](Statement, {3: StatementV3})
_CELL = Codec[Cell](Cell, {3: CellV3})


class Released(NamedTuple):
    """What a run has released, as of the entry that gives this verdict."""

    verdict: Verdict
    segments: str
    """Their text, joined."""
    topic: str | None = None
    """The one that it abstained for."""
    whole: Release | None = None
    ending: Ending | None = None

    @classmethod
    def at_commit(
        cls, verdict: Verdict, segments: str, whole: Release | None, reply: Reply | None
    ) -> "Released":
        return cls(verdict, segments, None, whole, reply.ending if reply else None)


def statement_of(terms: Terms, subject: Subject, released: Released) -> Statement:
    policy = None
    if terms.policy and subject.policy:
        name = terms.policy.name
        is_banned = subject.policy.policy.rule.banned_in(name) is not None
        policy = NamedPolicy(None if is_banned else name, terms.policy.digest)
    salt = digest("salt", subject.salt + b"statement")
    protocol = NamedProtocol(terms.protocol.digest, terms.protocol.utility)
    request, reply = _request(subject), _reply(subject, released)
    return Statement(salt, terms.model, protocol, policy, request, reply)


def stated_digest(terms: Terms, subject: Subject, released: Released) -> bytes | None:
    """What the entry holds. A certificate that has released nothing leaves it to its commit."""
    if released.verdict.status == "certified" and not released.segments:
        return None
    return statement_of(terms, subject, released).digest


def cell_digest(cell: Cell) -> bytes:
    return digest("request", _CELL.write(cell, LATEST))


def _request(subject: Subject) -> SaltedRequest | None:
    salt = digest("salt", subject.salt + b"request")
    if subject.sent:
        return SaltedRequest("body", salt, digest("request", salt + subject.sent.body))
    if subject.policy:  # its cell holds the policy's rule and system prompt
        return None
    return SaltedRequest("cell", salt, digest("request", salt + cell_digest(subject.cell)))


def _reply(subject: Subject, released: Released) -> GivenReply:
    delivery = subject.sent.delivery if subject.sent else "outcome"
    whole, verdict = released.whole, released.verdict
    splitter = CallSplitter(None if delivery == "outcome" else subject.cell.rule)
    if whole:
        reasoning, answer = subject.parts_of(whole.text)
        content = splitter.add(answer)
        rest, calls = splitter.end()
        return GivenReply(
            reasoning=reasoning,
            content=content + rest,
            calls=tuple(GivenCall(*call) for call in calls),
            ending=released.ending,
            continuation=whole.continuation,
            appended=subject.appended_to(answer),
        )
    shown = "" if delivery == "message" else released.segments
    reasoning, answer = ReasoningSplitter(subject.reasoning_tags).read(shown)
    given = GivenReply(reasoning=reasoning, content=splitter.add(answer))
    if subject.policy is None:
        return given
    policy = subject.policy.policy
    if delivery == "outcome":
        appended = subject.appended_to(answer) if answer else None
        fallback = policy.fallback_for(released.topic) if released.topic else None
    elif verdict.status == "abstained" and verdict.reason not in TRANSIENT:
        appended = policy.appended_to(given.content) if given.content else None
        is_cut = verdict.reason == "length"
        fallback = None if is_cut else policy.fallback_under(subject.rule, released.topic)
    else:  # a chat is given an error
        return given
    return replace(given, appended=appended, fallback=fallback)
