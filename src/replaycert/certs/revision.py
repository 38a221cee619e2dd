"""A model's revision on the hub, as a run logs it and as `--revision` takes it."""

import re
from typing import NamedTuple

WITH_BASE = re.compile(r"(.*)\+([0-9a-f]{40})")


class Revision(NamedTuple):
    """Written `OWN`, or for an adapter whose base is on the hub, `OWN+BASE`."""

    own: str | None = None
    """A branch, a tag or a commit. A folder has none."""
    base: str | None = None
    """The commit of an adapter's base."""

    @classmethod
    def parse(cls, text: str | None) -> "Revision":
        both = WITH_BASE.fullmatch(text or "")
        return cls(both[1] or None, both[2]) if both else cls(text or None)

    @property
    def text(self) -> str | None:
        return f"{self.own or ''}+{self.base}" if self.base else self.own


def is_at(found: str | None, wanted: str | None) -> bool:
    """Whether a logged revision agrees with as much as `wanted` states."""
    parts = zip(Revision.parse(found), Revision.parse(wanted), strict=True)
    return all(stated in (None, part) for part, stated in parts)
