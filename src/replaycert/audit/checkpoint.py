"""C2SP checkpoints, signed with Ed25519, and the keys that sign and open them.

ORIGIN
SIZE
base64(ROOT)

— NAME base64(key id, signature over the three lines above)
"""

import re
from base64 import b64decode, b64encode
from hashlib import sha256
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from replaycert.errors import BadInput, EvidenceError

MAX_NOTE_BYTES = 2**21
"""C2SP asks that 16 signatures be accepted, and a post-quantum one can take 66 KB."""
ED25519 = b"\x01"

_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_LINE = r"[^\x00-\x1f]+\n"
_NOTE = re.compile(
    rf"(?P<body>(?P<origin>{_LINE})(?P<size>0|[1-9][0-9]{{0,17}})\n(?P<root>\S{{44}})\n(?:{_LINE})*)"
    r"\n(?P<signatures>(?:— [^\s+]+ \S+\n)+)"
)


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes


class Verifier:
    """A public key, written `NAME+HEXID+base64(0x01, key)`."""

    def __init__(self, name: str, public: bytes) -> None:
        self.name = name
        self.key_id = sha256(name.encode() + b"\n" + ED25519 + public).digest()[:4]
        self._public = public

    @classmethod
    def parse(cls, text: str) -> Self:
        name, key_id, public = _split_key(text, "a verifier key, which `log key` prints")
        verifier = cls(name, public)
        if verifier.key_id != key_id:
            raise BadInput("the verifier key is mistyped: its id does not match its name and key")
        return verifier

    def open(self, note: bytes) -> Checkpoint:
        """The checkpoint, if this key signed it. Other keys' signatures are passed over."""
        try:
            parts = _NOTE.fullmatch(note.decode()) if len(note) <= MAX_NOTE_BYTES else None
            root = _unbase64(parts["root"]) if parts else b""
            if parts is None or len(root) != 32:
                raise ValueError("it is not a signed note of origin, size and root")
            lines = [line.split(" ") for line in parts["signatures"].split("\n")[:-1]]
            signatures = [(name, _unbase64(signature)) for _, name, signature in lines]
        except ValueError as error:
            raise EvidenceError("checkpoint", f"malformed: {error}") from error
        ours = {s[4:] for name, s in signatures if (name, s[:4]) == (self.name, self.key_id)}
        if not ours:
            raise EvidenceError("signature", f"the checkpoint is not signed by {self.name}")
        try:
            for signature in ours:
                key = Ed25519PublicKey.from_public_bytes(self._public)
                key.verify(signature, parts["body"].encode())
        except InvalidSignature as error:
            raise EvidenceError("signature", "the checkpoint's signature is wrong") from error
        return Checkpoint(parts["origin"][:-1], int(parts["size"]), root)

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{_base64(ED25519 + self._public)}"


class Signer:
    """A private key, written `PRIVATE+KEY+NAME+HEXID+base64(0x01, seed)`."""

    def __init__(self, name: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = Verifier(name, self._key.public_key().public_bytes_raw())

    @classmethod
    def parse(cls, text: str) -> Self:
        _, _, rest = text.partition("PRIVATE+KEY+")
        name, key_id, seed = _split_key(rest, "a signing key")
        signer = cls(name, seed)
        if signer.verifier.key_id != key_id:
            raise BadInput("the signing key is damaged: its id does not match its name and key")
        return signer

    def sign(self, checkpoint: Checkpoint) -> bytes:
        body = f"{checkpoint.origin}\n{checkpoint.size}\n{_base64(checkpoint.root)}\n"
        signature = self.verifier.key_id + self._key.sign(body.encode())
        return f"{body}\n— {self.verifier.name} {_base64(signature)}\n".encode()

    def secret(self) -> str:
        name, key_id = self.verifier.name, self.verifier.key_id.hex()
        return f"PRIVATE+KEY+{name}+{key_id}+{_base64(ED25519 + self._key.private_bytes_raw())}"


def _split_key(text: str, wanted: str) -> tuple[str, bytes, bytes]:
    parts = _KEY.fullmatch(text.strip())
    key = b64decode(parts[3]) if parts else b""
    if parts is None or not key.startswith(ED25519):
        raise BadInput(f"this is not {wanted}")
    return parts[1], bytes.fromhex(parts[2]), key[1:]


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _unbase64(text: str) -> bytes:
    # Base64 has spare bits, and a change to them must not pass unseen.
    data = b64decode(text, validate=True)
    if _base64(data) != text:
        raise ValueError("its base64 is not canonical")
    return data
