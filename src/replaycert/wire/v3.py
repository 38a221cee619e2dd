"""Format version 3: the records that differ from version 2's. See docs/log-format.md."""

from typing import Any, Literal

import msgspec

from replaycert.wire import v1, v2


def renumbered(record: Any, **added: Any) -> Any:
    """An earlier record that differs only in its `version`, and in any fields added or retyped."""
    config = record.__struct_config__
    fields = [("version", Literal[3]), *added.items()]
    return msgspec.defstruct(record.__name__, fields, bases=(record,), frozen=True, tag=config.tag)


Subject = renumbered(v2.Subject)
Terms = renumbered(v2.Terms)


class StudyTrial(v2.StudyTrial, frozen=True):
    terms: Terms  # type: ignore[valid-type]


Entry: Any = (
    renumbered(v2.Start, terms=Terms)
    | renumbered(v1.Progress)
    | renumbered(v1.Decision)
    | renumbered(v1.Commit)
    | renumbered(v1.Seal)
    | renumbered(v1.Observation)
    | renumbered(v1.Conclusion, status=Literal["pass", "fail", "invalid", "fitted", "measured"])
)
