"""Plan files: TOML that says what a cohort, or a check, needs to pass."""

from os import PathLike
from pathlib import Path
from typing import TypeVar

import msgspec

from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.toml_file import settings_of

C = TypeVar("C", bound=msgspec.Struct)


def load_criteria(source: C | AnyPath, kind: type[C]) -> C:
    if not isinstance(source, str | PathLike):
        return _checked(msgspec.to_builtins(source), kind)
    with settings_of(Path(source), "plan") as settings:
        return _checked(settings, kind)


def _checked(settings: object, kind: type[C]) -> C:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"not pass criteria: {error}") from error
