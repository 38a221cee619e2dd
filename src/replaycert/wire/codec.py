"""Between live records and stored bytes.

A live class may be renamed, and may gain a field whose default is what older versions meant. The
stored class of a version alone decides that version's bytes.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from replaycert.errors import BadInput, NewerFormat
from replaycert.wire.encoding import decode, decode_part, encode

T = TypeVar("T")

LATEST = 3
"""The only version that is written."""


class _Versioned(msgspec.Struct):
    version: int


_VERSIONED = msgspec.msgpack.Decoder(_Versioned)


class Codec(Generic[T]):
    """One kind of record. A version with no stored class of its own keeps the one before it."""

    def __init__(self, live: Any, stored: Mapping[int, Any]) -> None:
        self._live: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(live)
        self._stored = {number: msgspec.msgpack.Decoder(kind) for number, kind in stored.items()}

    def read(self, data: bytes, version: int) -> T:
        decode(data, self._stored_in(version))
        return decode_part(data, self._live)

    def write(self, record: T, version: int) -> bytes:
        """Refuses a record that would not read back whole, so no setting is silently dropped."""
        live = encode(record)
        try:
            data = encode(self._stored_in(version).decode(live))
            is_whole = data == live or _values(encode(self._live.decode(data))) == _values(live)
        except msgspec.ValidationError as error:
            raise BadInput(f"format version {version} cannot store this: {error}") from error
        if not is_whole:
            raise BadInput(f"format version {version} cannot store a setting that came after it")
        return data

    def write_oldest(self, record: T) -> bytes:
        """In the first version that holds it, so that its digest outlives later ones."""
        *earlier, last = sorted(self._stored)
        for version in earlier:
            with suppress(BadInput):
                return self.write(record, version)
        return self.write(record, last)

    def _stored_in(self, version: int) -> msgspec.msgpack.Decoder[Any]:
        """An earlier version than any gets the first, whose own check then refuses the record."""
        known = [number for number in self._stored if number <= version]
        return self._stored[max(known, default=min(self._stored))]


def version_of(data: bytes) -> int:
    """The version that a record names. Believe `NewerFormat` only of bytes that are signed."""
    version = decode_part(data, _VERSIONED).version
    if version > LATEST:
        raise NewerFormat(f"format version {version}")
    return version


def _values(data: bytes) -> object:
    return msgspec.msgpack.decode(data)
