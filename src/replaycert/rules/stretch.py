"""The stretch of a message that a form holds for, which need not be all of the reply."""

from typing import NamedTuple


class Stretch(NamedTuple):
    joiner: bytes = b""
    """The reply begins with this, and the form does not read it."""

    def read(self, said: bytes) -> bytes | None:
        """The text that the form has read once a reply has said this. None if no form is open."""
        return said[len(self.joiner) :]
