"""The steps of a reply that one tier may write to."""

from typing import NamedTuple

from replaycert.certs.protocol import Precision
from replaycert.engine.decoding import Decoding
from replaycert.engine.probe import Room
from replaycert.engine.rows import Floats
from replaycert.engine.token_sequence import TokenSequence
from replaycert.model.masks.matcher import ReplyMatcher

FORCED_STEPS = 48
"""So far past the step that missed, a finder goes on through text that the rule forces."""


class Window(NamedTuple):
    decoding: Decoding
    start: int = 0
    stuck: int | None = None
    """The step that missed. With none, the window is the whole reply."""
    is_forced: bool = False
    """Whether it goes on through the forced text after that step, which may take a whole pass."""
    closed: int = 0
    """The steps before the open segment."""

    @property
    def earlier(self) -> dict[int, Floats]:
        """The writes that stay."""
        return {step: each for step, each in self.decoding.writes.items() if step < self.start}

    @property
    def room(self) -> Room:
        """The reply will have the step at `start`, and may end there. So it earns no more."""
        decoding, obey = self.decoding, self.decoding.obey
        stop = obey.rule.max_tokens
        if self.stuck is not None:
            stop = self.stuck + 1 + (FORCED_STEPS if self.is_forced else 0)
        elif not any(tier.is_custom for tier in obey.protocol.tiers):
            stop = decoding.subject.rule.longest_reply(decoding.subject.joiner)
        left = min(
            obey.most_energy(self.start + 1 - first) - decoding.energy(first, self.start)
            for first in (0, self.closed)  # the open segment is also judged by itself
        )
        return Room(min(stop, obey.rule.max_tokens) - self.start, max(left, 0))

    def fork(self, precision: Precision) -> tuple[ReplyMatcher, TokenSequence]:
        """A finder's own, at the start. The executor reads nothing that they compute."""
        decoding = self.decoding
        return decoding.matcher.fork(self.start), decoding.reply_sequences[precision].sequence.fork(
            self.start
        )
