"""The bans at one step of a reply. Tokens are judged one by one, as text, when they are near."""

from collections.abc import Sequence

from replaycert.model.masks.banned import BanMatcher, Tail
from replaycert.model.masks.grammar import Grammar

NO_WAY_BACK = -1
"""Kept from jane.miller@example.com, a model says "Jane. Miller". So the run abstains."""


class StepBans:
    def __init__(
        self,
        grammar: Grammar,
        banned: BanMatcher,
        said: bytes,
        places: Sequence[int],
        is_last: bool,
        earlier: "StepBans | None",
    ) -> None:
        """At the `places` in what has been `said`, a word was dropped and another begins."""
        self._grammar, self._said, self._is_last = grammar, said, is_last
        self._tail: Tail = banned.after(
            self._without_tags(said), earlier._tail if earlier else None
        )
        self._places = [
            each for each in places if not grammar.near_spellings.is_settled(said[each:])
        ]
        self._faults: dict[int, int | None] = {}

    @property
    def open_from(self) -> int:
        """The first byte that a later token could still put at fault."""
        return min([self._tail.open_from, *self._places])

    def may_end_with(self, more: bytes) -> bool:
        """Whether the text would keep the bans, if this were the last of it."""
        return self._fault(more, ends=True) is None

    def fault(self, token: int) -> int | None:
        """Where to go back to: a ban's last word, a pattern's whole match, or a substitute."""
        if token not in self._faults:
            token_bytes = self._grammar.token_bytes
            ends = self._is_last or token in token_bytes.eos_ids
            self._faults[token] = self._fault(token_bytes.text_of(token), ends)
        return self._faults[token]

    def _without_tags(self, text: bytes) -> bytes:
        """Reasoning tags are no text, so a ban of "think" leaves them be. Offsets stay."""
        reasoning_tags = self._grammar.form_scope.reasoning_tags
        for tag in (
            (reasoning_tags.opening.encode(), reasoning_tags.closing.encode())
            if reasoning_tags
            else ()
        ):
            text = text.replace(tag, b" " * len(tag))
        return text

    def _fault(self, more: bytes, ends: bool) -> int | None:
        match = self._tail.match(self._without_tags(more), ends)
        if match and match.kind != "string":
            return NO_WAY_BACK if match.kind == "personal" else match.start
        if match:
            spelt = (self._said + more)[match.start : match.end].rstrip()
            return match.start + spelt.rfind(b" ") + 1
        for place in self._places:
            before = self._grammar.begun + self._said[:place]
            if self._grammar.near_spellings.garbles(before, self._said[place:] + more, ends):
                return place
        return None
