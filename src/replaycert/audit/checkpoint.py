"""C2SP checkpoints, signed with Ed25519, and the keys that sign and open them.

ORIGIN
SIZE
base64(ROOT)
rotation POSITION OLD NEW base64(signature by OLD)      one for each change of key, in order

— NAME base64(key id, signature over the lines above, by the newest key)

A checkpoint so carries its own way from any key that its log has had to the one that signed it.
"""

import re
from base64 import b64decode, b64encode
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from replaycert.errors import BadInput, EvidenceError

MAX_NOTE_BYTES = 2**21
"""C2SP asks that 16 signatures be accepted, and a post-quantum one can take 66 KB."""
MAX_ROTATIONS = 1000
ED25519 = b"\x01"

_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_LINE = r"[^\x00-\x1f]+\n"
_NOTE = re.compile(
    rf"(?P<body>(?P<origin>{_LINE})(?P<size>0|[1-9][0-9]{{0,17}})\n(?P<root>\S{{44}})\n"
    rf"(?P<extensions>(?:{_LINE})*))"
    r"\n(?P<signatures>(?:— [^\s+]+ \S+\n)+)"
)
_HANDOVER = re.compile(r"rotation (0|[1-9][0-9]{0,17}) (\S{1,1000}) (\S{1,1000}) (\S{88})")


class Handover(NamedTuple):
    """The key `old` says that `new` signs every checkpoint that covers the entry at `position`."""

    position: int
    old: str
    new: str
    signature: bytes = b""

    def message(self, origin: str) -> bytes:
        """It is one line, so its signature can never pass for that of a checkpoint."""
        return f"rotation {self.position} {self.old} {self.new} {origin}".encode()

    def __str__(self) -> str:
        return f"rotation {self.position} {self.old} {self.new} {_base64(self.signature)}"


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes
    handovers: tuple[Handover, ...] = ()

    def signer(self, key: "Verifier") -> "Verifier":
        """The key that signed it, given the one that opened it."""
        return Verifier.parse(self.handovers[-1].new) if self.handovers else key

    def first_key(self, key: "Verifier") -> "Verifier":
        """The one that opens every checkpoint of the log, given the one that opened this."""
        return Verifier.parse(self.handovers[0].old) if self.handovers else key

    def open_earlier(self, note: bytes, key: "Verifier") -> "Checkpoint":
        """A saved checkpoint, which a key that is now retired may have signed in its time.

        `key` opened this one. Believe the result only once this one is proved to extend it.
        """
        earlier = self.first_key(key).open(note)
        covered = tuple(each for each in self.handovers if each.position < earlier.size)
        if earlier.size <= self.size and earlier.handovers != covered:
            raise EvidenceError("rotation", "it and this log differ on which key was to sign it")
        return earlier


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
        """The checkpoint, if this key signed it, or one that this key has handed the log on to.

        Other keys' signatures are passed over.
        """
        try:
            parts = _NOTE.fullmatch(note.decode()) if len(note) <= MAX_NOTE_BYTES else None
            root = _unbase64(parts["root"]) if parts else b""
            if parts is None or len(root) != 32:
                raise ValueError("it is not a signed note of origin, size and root")
            lines = [line.split(" ") for line in parts["signatures"].split("\n")[:-1]]
            signatures = [(name, _unbase64(signature)) for _, name, signature in lines]
            handovers = _read_handovers(parts["extensions"])
        except (ValueError, BadInput) as error:
            raise EvidenceError("checkpoint", f"malformed: {error}") from error
        checkpoint = Checkpoint(parts["origin"][:-1], int(parts["size"]), root, handovers)
        if handovers:
            _check_handovers(str(self), checkpoint.origin, handovers)
            if handovers[-1].position >= checkpoint.size:
                raise EvidenceError("rotation", "the checkpoint does not cover its last rotation")
        key = checkpoint.signer(self)
        ours = {s[4:] for name, s in signatures if (name, s[:4]) == (key.name, key.key_id)}
        if not ours:
            raise EvidenceError("signature", f"the checkpoint is not signed by {key.name}")
        if not all(key.has_signed(parts["body"].encode(), signature) for signature in ours):
            raise EvidenceError("signature", "the checkpoint's signature is wrong")
        return checkpoint

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(self._public).verify(signature, message)
        except InvalidSignature:
            return False
        return True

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
        body += "".join(f"{handover}\n" for handover in checkpoint.handovers)
        signature = self.verifier.key_id + self._key.sign(body.encode())
        return f"{body}\n— {self.verifier.name} {_base64(signature)}\n".encode()

    def hand_over(self, origin: str, position: int, new: Verifier) -> Handover:
        handover = Handover(position, str(self.verifier), str(new))
        return handover._replace(signature=self._key.sign(handover.message(origin)))

    def secret(self) -> str:
        name, key_id = self.verifier.name, self.verifier.key_id.hex()
        return f"PRIVATE+KEY+{name}+{key_id}+{_base64(ED25519 + self._key.private_bytes_raw())}"


@lru_cache(maxsize=8)
def _read_handovers(extensions: str) -> tuple[Handover, ...]:
    lines = [line for line in extensions.split("\n") if line.startswith("rotation ")]
    if len(lines) > MAX_ROTATIONS:
        raise ValueError(f"it has more than {MAX_ROTATIONS:,} rotations")
    handovers = []
    for line in lines:
        parts = _HANDOVER.fullmatch(line)
        if parts is None:
            raise ValueError("a rotation is not a position, two keys and a signature")
        old, new = (str(Verifier.parse(key)) for key in (parts[2], parts[3]))
        handovers.append(Handover(int(parts[1]), old, new, _unbase64(parts[4])))
    return tuple(handovers)


@lru_cache(maxsize=8)  # each write opens a checkpoint, and these seldom change
def _check_handovers(trusted: str, origin: str, handovers: tuple[Handover, ...]) -> None:
    keys = [handovers[0].old, *(each.new for each in handovers)]
    if trusted not in keys:
        name = Verifier.parse(trusted).name
        raise EvidenceError("signature", f"the checkpoint is not signed by {name}, or a successor")
    is_chain = all(a.new == b.old and a.position < b.position for a, b in pairwise(handovers))
    if not is_chain or len(set(keys)) < len(keys):
        raise EvidenceError("rotation", "the rotations do not lead from each key to a new one")
    for each in handovers:
        if not Verifier.parse(each.old).has_signed(each.message(origin), each.signature):
            raise EvidenceError("rotation", "the old key did not sign the rotation", each.position)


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
