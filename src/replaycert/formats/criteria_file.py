"""Plan files: TOML that says what a cohort needs to pass."""

from os import PathLike
from pathlib import Path

import msgspec

from replaycert.errors import BadInput
from replaycert.formats.toml_file import settings_of
from replaycert.verdicts.plan import Criteria


def load_criteria(source: Criteria | str | PathLike[str]) -> Criteria:
    if isinstance(source, Criteria):
        return _checked(msgspec.to_builtins(source))
    with settings_of(Path(source), "plan") as settings:
        return _checked(settings)


def _checked(settings: object) -> Criteria:
    try:
        return msgspec.convert(settings, Criteria)
    except msgspec.ValidationError as error:
        raise BadInput(f"not pass criteria: {error}") from error
