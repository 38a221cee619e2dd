"""The signing key on disk, and its replacement.

A rotation writes the new key to FILE.next-ID, then logs it, and then moves it to FILE. What FILE
held is kept as FILE.ID, since another store or a backup may still be under it. A key is looked for
in all three, so a crash at any point leaves the store's own to be found.
"""

import secrets
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from replaycert.audit.checkpoint import Signer, Verifier
from replaycert.audit.private_file import create_once, move_durably, read_secret, replace_secret
from replaycert.errors import BadInput

KEY_FILE = "signing.key"
DERIVING = "\nDERIVING+KEY+"


class SigningKey(NamedTuple):
    signer: Signer
    deriving: bytes
    """Salts and idempotent run ids come from it, so each key hands it on to the next."""

    def successor(self) -> "SigningKey":
        return SigningKey(_new_signer(), self.deriving)

    def text(self) -> str:
        return f"{self.signer.secret()}{DERIVING}{self.deriving.hex()}"


def make_key(path: Path) -> None:
    create_once(path, _new_signer().secret())


def read_key(path: Path) -> SigningKey:
    text, _, handed_on = read_secret(path).partition(DERIVING)
    try:
        signer = Signer.parse(text)
        own = blake3(signer.secret().encode(), derive_key_context="replaycert v1 derived").digest()
        deriving = bytes.fromhex(handed_on) or own
        if len(deriving) != len(own):
            raise BadInput("its second line is damaged")
    except (BadInput, ValueError) as error:
        raise BadInput(f"{path}: {error}") from error
    return SigningKey(signer, deriving)


def find_key(path: Path, wanted: Verifier) -> SigningKey | None:
    for place in (_pending_file(path, wanted), path, kept_file(path, wanted)):  # as a key moves
        try:
            key = read_key(place)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise BadInput(f"cannot read the signing key {place}: {error.strerror}") from error
        if str(key.signer.verifier) == str(wanted):
            return key
    return None


def stage_key(path: Path, key: SigningKey) -> None:
    """Before the log names it."""
    try:
        replace_secret(_pending_file(path, key.signer.verifier), key.text(), like=path)
    except OSError as error:
        raise BadInput(
            f"cannot write a new key beside {path}: {error.strerror}. If that is read-only, "
            "rotate a copy of the key file, and then install the copy"
        ) from error


def settle_key(path: Path, current: Verifier) -> None:
    """Once the log names it, and under the store's write lock."""
    pending = _pending_file(path, current)
    if pending.exists():
        replaced = read_key(path)
        if str(replaced.signer.verifier) != str(current):
            replace_secret(kept_file(path, replaced.signer.verifier), replaced.text(), like=path)
        move_durably(pending, path.resolve())


def kept_file(path: Path, key: Verifier) -> Path:
    return Path(f"{path.resolve()}.{key.key_id.hex()}")


def _pending_file(path: Path, key: Verifier) -> Path:
    return Path(f"{path.resolve()}.next-{key.key_id.hex()}")


def _new_signer() -> Signer:
    return Signer(f"replaycert/{secrets.token_hex(8)}", secrets.token_bytes(32))
