"""Snapshots under audit: their digest when they were made, and the model as it is found now."""

from collections.abc import Iterable

from replaycert.certs.events import Measurement
from replaycert.engine.hashing import hash_tensors
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.past import AnyPast, tensors_in
from replaycert.wire.encoding import hasher


class Snapshots:
    """The base of whatever keeps a prompt's keys and values between passes."""

    def __init__(self, pair: ModelPair) -> None:
        self.pair = pair
        self.is_spoilt = False
        """Whether anything kept here was computed under a foreign hook or a changed weight."""
        self._original = b""

    def pasts(self) -> Iterable[AnyPast]:
        raise NotImplementedError

    @property
    def is_sealed(self) -> bool:
        return bool(self._original)

    @property
    def snapshot_bytes(self) -> int:
        return sum(part.nbytes for past in self.pasts() for part in tensors_in(past))

    def seal(self) -> None:
        """Take the snapshots as they stand for the originals. They are never written again."""
        self._original = self._hash()

    def is_intact(self) -> bool:
        return not self.is_spoilt and self._hash() == self._original

    def original(self, salt: bytes) -> bytes:
        return _salted(salt, self._original)

    def measure(self, salt: bytes) -> Measurement:
        found = self._hash()
        if self.is_spoilt:
            found += b"spoilt"
        return Measurement(_salted(salt, found), self.pair.count_hooks(), self.pair.count_changes())

    def note_tampering(self) -> None:
        if self.pair.count_hooks() or self.pair.count_changes():
            self.is_spoilt = True

    def _hash(self) -> bytes:
        tensors = (part for past in self.pasts() for part in tensors_in(past))
        return hash_tensors(hasher("snapshot"), tensors).digest()


def _salted(salt: bytes, snapshots: bytes) -> bytes:
    # Anyone with the model could test a guessed prompt against an unsalted digest.
    return hasher("snapshot").update(salt + snapshots).digest()
