"""The signing key on disk: made once, whole or not at all, and readable by its owner alone."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from replaycert.audit.checkpoint import Signer
from replaycert.errors import BadInput

MAX_BYTES = 4096


def make_signer(path: Path) -> None:
    name = f"replaycert/{secrets.token_hex(8)}"
    create_once(path, Signer(name, secrets.token_bytes(32)).secret())


def load_signer(path: Path) -> Signer:
    text = read_secret(path)
    try:
        return Signer.parse(text)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def create_once(path: Path, text: str) -> None:
    """Write a private file durably, unless it exists. Of two racing processes, the first wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", dir=path.parent, prefix=f".{path.name}."
    ) as draft:
        draft.write(text + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_secret(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            raise BadInput(f"others can use {path}. Run: chmod 600 {path}")
        return file.read(MAX_BYTES).strip()
