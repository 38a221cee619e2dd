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
        if self.thought is None:  # where no form forces the joiner, a reply may go without
            return b"" if self.joiner.startswith(said) else said.removeprefix(self.joiner)
        start = self.thought.answer_start(said)
        return None if start is None else said[start:]
