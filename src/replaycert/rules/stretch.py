"""The stretch of a message that a form holds for, which need not be all of the reply."""

from typing import NamedTuple

from replaycert.rules.thought import Thought


class Stretch(NamedTuple):
    joiner: bytes = b""
    """The reply begins with this, and the form does not read it, unless it follows `begun`."""
    begun: bytes = b""
    """The caller's text, which the form reads before the reply."""
    thought: Thought | None = None

    def read(self, said: bytes) -> bytes | None:
        """The text that the form has read once a reply has said this. None if no form is open."""
        if self.begun:
            return self.begun + said
        start = self.thought.answer_start(said) if self.thought else len(self.joiner)
        return None if start is None else said[start:]
