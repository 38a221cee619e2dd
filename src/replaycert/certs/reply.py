"""The private evidence of a trial: a rule's reply and writes, and where a trial missed."""

import codecs
from typing import Literal

from replaycert.abi.action import Action
from replaycert.wire import v2
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record, digest
from replaycert.wire.v1 import Count, Digest, Finite

Ending = Literal["token", "newline", "limit", "miss"]
"""At an end token, at a newline after a raw prompt, at `max_tokens`, or at a step that missed."""


class Token(Record, frozen=True):
    id: Count
    spelling: bytes

    @property
    def text(self) -> str:
        """For a person to read. Part of a character shows as U+FFFD."""
        return self.spelling.decode(errors="replace")


class Reply(Record, frozen=True):
    """Its salt is its own, since a caller knows the subject's before the reply is released."""

    salt: Digest
    tokens: tuple[Token, ...]
    ending: Ending
    instead: tuple[Token, ...]
    """At each steered step that it reached, what the model would have said with no write there."""

    @property
    def blob(self) -> bytes:
        return REPLY.write(self, 2)

    @property
    def digest(self) -> bytes:
        return digest("reply", self.blob)

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(token.id for token in self.tokens)

    def text(self, joiner: str) -> str:
        """Raises `ValueError` unless the tokens spell the joiner, and then UTF-8."""
        *spellings, last = [token.spelling for token in self.tokens]
        if self.ending == "newline":
            spellings.append(last[: last.index(b"\n")])
        elif self.ending != "token":
            spellings.append(last)
        # The limit may fall inside a character, which is then left out.
        decoder = codecs.getincrementaldecoder("utf-8")()
        text = decoder.decode(b"".join(spellings), final=self.ending != "limit")
        if not text.startswith(joiner):
            raise ValueError("the reply does not follow the joiner")
        return text[len(joiner) :]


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


REPLY = Codec[Reply](Reply, {2: v2.Reply})
WRITES = Codec[Writes](Writes, {2: v2.Writes})
MISS = Codec[Miss](Miss, {2: v2.Miss})
