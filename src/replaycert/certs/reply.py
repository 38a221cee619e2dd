"""The private evidence of a trial: a rule's reply and writes, and where a trial missed."""

import codecs
from collections.abc import Sequence
from typing import Literal

from replaycert.abi.action import Action
from replaycert.common_prefix import shared_length
from replaycert.rules.reasoning import ReasoningTags
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record, digest
from replaycert.wire.v1 import Count, Digest, Finite
from replaycert.wire.v2 import MissV2, ReplyV2, WritesV2
from replaycert.wire.v3 import ReplyV3

Ending = Literal["token", "newline", "stop", "limit", "miss", "open"]
"""At an end token, a newline after a raw prompt, a stop string, a limit, or a missed step.

The limit is `max_tokens`, or from format version 3, a schema's bound on a length. From that
version a reply that has not ended, such as a segment, is `open`.
"""


class Token(Record, frozen=True):
    id: Count
    spelling: bytes

    @property
    def text(self) -> str:
        """For a person to read. Part of a character shows as its bytes, so no two look alike."""
        return self.spelling.decode(errors="backslashreplace")


class Dropped(Record, frozen=True):
    """What the model was saying from a step on, until a ban sent the reply back there."""

    step: Count
    tokens: tuple[Token, ...]

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(token.id for token in self.tokens)

    @property
    def text(self) -> str:
        return b"".join(token.spelling for token in self.tokens).decode(errors="backslashreplace")


class Alternative(Record, frozen=True):
    """One of a step's best tokens. No gate has judged it."""

    token: Token
    logprob: float


class Reply(Record, frozen=True):
    """Its salt is its own, since a caller knows the subject's before the reply is released."""

    salt: Digest
    tokens: tuple[Token, ...]
    ending: Ending
    instead: tuple[Token, ...]
    """At each steered step that it reached, what the model would have said with no write there.

    From format version 3, where that token leaves open whether a number goes on, its spelling
    runs on with the model's next tokens.
    """
    version: int = 2
    pushes: tuple[float, ...] = ()
    """From format version 3, one for each of `instead`."""
    needed_push: float = 0.0
    """If it missed at a step with no write, the least push that could take it on."""
    carried_push: float | None = None
    """For a user's action or finder, the largest that its writes make at later steps."""
    dropped: tuple[Dropped, ...] = ()
    logprobs: tuple[float, ...] = ()
    """Of each token as it was steered, by the serving precision's logits, with no sampling."""
    alternatives: tuple[tuple[Alternative, ...], ...] = ()
    """For each token, if `top_logprobs` asks for any."""

    @property
    def blob(self) -> bytes:
        return REPLY.write(self, self.version)

    @property
    def digest(self) -> bytes:
        return digest("reply", self.blob)

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(token.id for token in self.tokens)

    def joiner_said(self, joiner: str) -> str:
        """All of the joiner, or as many of its spaces as the reply begins with."""
        said = b"".join(token.spelling for token in self.tokens)
        return joiner[: text_start(said, joiner.encode())]

    def said(
        self, joiner: str, stops: Sequence[str] = (), reasoning_tags: ReasoningTags | None = None
    ) -> bytes:
        """Up to its ending. Raises `ValueError` unless its tokens spell that."""
        *earlier, last = [token.spelling for token in self.tokens]
        said = b"".join(earlier)
        if self.ending == "newline":
            said += last[: last.index(b"\n")]
        elif self.ending == "stop":
            start = (
                reasoning_tags.answer_start(said + last) if reasoning_tags else len(joiner.encode())
            )
            if start is None:
                raise ValueError("no stop string ends a reasoning block")
            said = _before_stop(said, last, start, stops)
        elif self.ending != "token":
            said += last
        return said

    def text(
        self,
        joiner: str,
        stops: Sequence[str] = (),
        errors: str = "strict",
        reasoning_tags: ReasoningTags | None = None,
    ) -> str:
        """Raises `ValueError` unless it spells the joiner, then UTF-8, and then its ending."""
        said = self.said(joiner, stops, reasoning_tags)
        # The limit may fall inside a character, which is then left out.
        decoder = codecs.getincrementaldecoder("utf-8")(errors)
        text = decoder.decode(said, final=self.ending != "limit")
        if not text.startswith(joiner):
            raise ValueError("the reply does not follow the joiner")
        return text[len(joiner) :]


def text_start(said: bytes, joiner: bytes) -> int:
    """Where a reply's text starts: after the joiner, or as much of it as the reply begins with."""
    return shared_length(said, joiner)


def _before_stop(earlier: bytes, last: bytes, start: int, stops: Sequence[str]) -> bytes:
    said, spelt = earlier + last, [stop.encode() for stop in stops]
    places = [said.index(stop, start) for stop in spelt if stop in said[start:]]
    if not places or any(stop in earlier[start:] for stop in spelt):
        raise ValueError("the reply's last token is not the first to finish a stop string")
    return said[: min(places)]


class Writes(Record, frozen=True):
    """A rule's action, which could give its reply away. It has the subject's salt."""

    salt: Digest
    action: bytes

    @staticmethod
    def blob_of(action: Action, salt: bytes) -> bytes:
        return WRITES.write(Writes(salt, action.blob), 2)

    @staticmethod
    def name_of(action: Action, salt: bytes) -> bytes:
        return digest("writes", Writes.blob_of(action, salt))


class Miss(Record, frozen=True):
    """The first step of decoding that did not lead by enough. No verdict rests on it."""

    salt: Digest
    step: Count
    precision: Literal["fp32", "bf16"]
    rival: Token
    """The best token that should have lost."""
    lead: Finite

    @property
    def blob(self) -> bytes:
        return MISS.write(self, 2)

    @property
    def digest(self) -> bytes:
        return digest("miss", self.blob)

    @staticmethod
    def first_of(misses: "list[Miss]") -> "Miss | None":
        """The first step that another token won, or failing that, the first that was too close."""
        return min(misses, key=lambda miss: (miss.lead > 0, miss.step, miss.lead), default=None)


REPLY = Codec[Reply](Reply, {2: ReplyV2, 3: ReplyV3})
WRITES = Codec[Writes](Writes, {2: WritesV2})
MISS = Codec[Miss](Miss, {2: MissV2})
