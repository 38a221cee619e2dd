"""Canonical msgpack and BLAKE3 names.

A record is a map whose keys stand in the order of its stored class, with every field present.
A reader re-encodes what it decoded and demands the same bytes, so each record has one spelling.
"""

from typing import Literal, TypeVar

import msgspec
from blake3 import blake3

from replaycert.errors import EvidenceError

T = TypeVar("T")

Domain = Literal[
    "action",
    "binding",
    "files",
    "inputs",
    "miss",
    "observation",
    "plan",
    "policy",
    "protocol",
    "release",
    "replay",
    "reply",
    "request",
    "rng",
    "salt",
    "snapshot",
    "statement",
    "subject",
    "tokenizer",
    "trajectory",
    "weights",
    "writes",
]
PUBLIC_BEFORE_VERSION_3: tuple[Domain, ...] = ("action", "observation", "plan", "trajectory")


def is_private(domain: Domain, version: int) -> bool:
    """Whether such a blob is salted, so that a redacted export withholds it."""
    return version >= 3 or domain not in PUBLIC_BEFORE_VERSION_3


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of the live records. A `Codec` turns one into stored bytes, and back."""


def encode(record: object) -> bytes:
    return msgspec.msgpack.encode(record)


def decode(data: bytes, decoder: msgspec.msgpack.Decoder[T]) -> T:
    record = decode_part(data, decoder)
    if encode(record) != data:
        raise EvidenceError("encoding", "the record is not in canonical form")
    return record


def decode_part(data: bytes, decoder: msgspec.msgpack.Decoder[T]) -> T:
    """Read only the fields that the decoder names. This shows nothing about canonical form."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EvidenceError("encoding", str(error)) from error


def hasher(domain: Domain, max_threads: int = 1) -> blake3:
    return blake3(derive_key_context=f"replaycert v1 {domain}", max_threads=max_threads)


def digest(domain: Domain, data: bytes) -> bytes:
    return hasher(domain).update(data).digest()
