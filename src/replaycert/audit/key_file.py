"""The signing key on disk."""

import secrets
from pathlib import Path

from replaycert.audit.checkpoint import Signer
from replaycert.audit.private_file import create_once, read_secret
from replaycert.errors import BadInput


def make_signer(path: Path) -> None:
    name = f"replaycert/{secrets.token_hex(8)}"
    create_once(path, Signer(name, secrets.token_bytes(32)).secret())


def load_signer(path: Path) -> Signer:
    text = read_secret(path)
    try:
        return Signer.parse(text)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
