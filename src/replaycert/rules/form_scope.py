"""The stretch of a message that a form holds for, which need not be all of the reply."""

from typing import NamedTuple

from replaycert.rules.reasoning import ReasoningTags


class FormScope(NamedTuple):
    joiner: bytes = b""
    """The reply begins with this, and the form does not read it, unless it follows `begun`."""
    begun: bytes = b""
    """The caller's text, which the form reads before the reply."""
    reasoning_tags: ReasoningTags | None = None

    def read(self, said: bytes) -> bytes | None:
        """The text that the form has read once a reply has said this. None if no form is open."""
        if self.begun:
            return self.begun + said
        if self.reasoning_tags is None:  # where no form forces the joiner, a reply may go without
            return b"" if self.joiner.startswith(said) else said.removeprefix(self.joiner)
        start = self.reasoning_tags.answer_start(said)
        return None if start is None else said[start:]
