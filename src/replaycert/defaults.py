"""What the library and the command line use when nothing is named, and accept when it is."""

import os
from pathlib import Path

from replaycert.errors import BadInput

AnyPath = str | os.PathLike[str]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STORE = "replaycert-store"


def model_name(given: str) -> str:
    """A hub name as it is, and a folder by its whole path."""
    return str(Path(given).resolve()) if Path(given).is_dir() else given


def require_findable(model: str) -> None:
    """As far as can be told without asking the hub."""
    is_path = model.startswith(("/", ".", "~")) or model.count("/") > 1
    if is_path and not Path(model).is_dir():
        raise BadInput(f"cannot find the model {model!r}: there is no such folder")


def require_deadline(seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:
        raise BadInput(f"a deadline is a positive number of seconds, not {seconds}")


def store_path(given: AnyPath | None) -> Path:
    return Path(given or os.environ.get("REPLAYCERT_STORE") or STORE).expanduser()


def key_path(given: AnyPath | None) -> Path | None:
    """The signing key's file, if it is kept outside the store."""
    named = given or os.environ.get("REPLAYCERT_KEY_FILE")
    return Path(named).expanduser() if named else None
