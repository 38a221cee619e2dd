"""Canonical msgpack and BLAKE3 names.

A record is a map whose keys stand in the order of its class's fields, with every field present.
A reader re-encodes what it decoded and demands the same bytes, so each record has one spelling.
"""

import sys
from typing import Annotated, Literal, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Meta

from replaycert.errors import EvidenceError

T = TypeVar("T")

Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # shuts out NaN too
Count = Annotated[int, Meta(ge=0, le=2**31)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]

Domain = Literal[
    "action",
    "binding",
    "files",
    "inputs",
    "observation",
    "plan",
    "protocol",
    "release",
    "replay",
    "rng",
    "snapshot",
    "subject",
    "trajectory",
    "weights",
]
PRIVATE: tuple[Domain, ...] = ("subject", "release", "inputs")
"""The blobs that hold text and token ids. They are salted, and an export may withhold them."""


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of everything that is encoded."""


def encode(record: object) -> bytes:
    return msgspec.msgpack.encode(record)


def decode(data: bytes, decoder: msgspec.msgpack.Decoder[T]) -> T:
    try:
        record = decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EvidenceError("encoding", str(error)) from error
    if encode(record) != data:
        raise EvidenceError("encoding", "the record is not in canonical form")
    return record


def hasher(domain: Domain, max_threads: int = 1) -> blake3:
    return blake3(derive_key_context=f"replaycert v1 {domain}", max_threads=max_threads)


def digest(domain: Domain, data: bytes) -> bytes:
    return hasher(domain).update(data).digest()
