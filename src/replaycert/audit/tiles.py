"""A log as a folder in the C2SP tlog-tiles layout, with `blobs/` beside it.

    checkpoint           the signed note
    tile/entries/N       256 entries, each after its big-endian 16-bit length
    tile/L/N             256 hashes of complete subtrees of 256**L leaves
    stretch/N            in place of tile/ for a period: 256 entries of its range
    blobs/AB/CDEF...     a blob, under its digest in hexadecimal

A last tile of only W items is `N.p/W`. N is in groups of three digits, all but the last after `x`.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from replaycert.audit.checkpoint import MAX_NOTE_BYTES
from replaycert.audit.merkle import Frontier, Node
from replaycert.certs.entries import MAX_BLOB_BYTES, MAX_ENTRY_BYTES
from replaycert.errors import EvidenceError

HEIGHT = 8
WIDTH = 2**HEIGHT
HASH = 32


def tile_path(level: int | str, number: int, width: int) -> str:
    *high, low = f"{number:,}".split(",")
    name = "/".join([*(f"x{group:0>3}" for group in high), f"{low:0>3}"])
    return f"tile/{level}/{name}" + (f".p/{width}" if width < WIDTH else "")


def blob_path(digest: bytes) -> str:
    return f"blobs/{digest[:1].hex()}/{digest[1:].hex()}"


def range_path(number: int) -> str:
    return f"stretch/{number}"


def write_file(folder: Path, name: str, data: bytes) -> None:
    """Into a folder that is still a draft. Each part stays private if it is copied out of it."""
    for parent in reversed(Path(name).parents):
        (folder / parent).mkdir(mode=0o700, exist_ok=True)
    (folder / name).touch(mode=0o600)
    (folder / name).write_bytes(data)


def write_range(folder: Path, entries: Iterable[bytes]) -> None:
    bundled = map(_bundled, entries)
    for number, bundle in enumerate(iter(lambda: b"".join(islice(bundled, WIDTH)), b"")):
        write_file(folder, range_path(number), bundle)


def _bundled(entry: bytes) -> bytes:
    return len(entry).to_bytes(2) + entry


def write_tiles(folder: Path, entries: Iterable[bytes]) -> None:
    tree = Frontier()
    filling: defaultdict[int | str, list[bytes]] = defaultdict(list)
    written: defaultdict[int | str, int] = defaultdict(int)

    def flush(level: int | str) -> None:
        items = filling.pop(level)
        write_file(folder, tile_path(level, written[level], len(items)), b"".join(items))
        written[level] += 1

    for entry in entries:
        filling["entries"].append(_bundled(entry))
        for node in tree.append(entry)[::HEIGHT]:
            filling[node.level // HEIGHT].append(node.hash)
        for level in [level for level, items in filling.items() if len(items) == WIDTH]:
            flush(level)
    for level in list(filling):
        flush(level)


class Tiles:
    """Reads a stranger's folder. Nothing is read without a limit on its size."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._size = 0
        self._last_read: dict[int, tuple[int, bytes]] = {}

    def checkpoint(self) -> bytes:
        return self.require("checkpoint", "checkpoint", MAX_NOTE_BYTES)

    def blob(self, digest: bytes) -> bytes | None:
        return self._read("blob", blob_path(digest), MAX_BLOB_BYTES)

    def entries(self, size: int) -> Iterator[bytes]:
        self._size, self._last_read = size, {}
        for start in range(0, size, WIDTH):
            width = min(WIDTH, size - start)
            yield from self._bundle(tile_path("entries", start // WIDTH, width), width)

    def entry_range(self, count: int) -> Iterator[bytes]:
        for start in range(0, count, WIDTH):
            yield from self._bundle(range_path(start // WIDTH), min(WIDTH, count - start))

    def _bundle(self, name: str, width: int) -> Iterator[bytes]:
        bundle, end = self.require("tiles", name, width * (2 + MAX_ENTRY_BYTES)), 0
        for _ in range(width):
            begin = end + 2
            end = begin + int.from_bytes(bundle[end:begin])
            if end > len(bundle):
                raise EvidenceError("tiles", f"{name} is cut short")
            yield bundle[begin:end]
        if end != len(bundle):
            raise EvidenceError("tiles", f"{name} goes on after its last entry")

    def holds(self, node: Node) -> bool:
        """Whether the tiles of the tree that `entries` is reading agree with a node."""
        level, is_between_tiles = divmod(node.level, HEIGHT)
        if is_between_tiles:
            return True
        number, place = divmod(node.position, WIDTH)
        if self._last_read.get(level, (None,))[0] != number:
            width = min(WIDTH, (self._size >> node.level) - number * WIDTH)
            tile = self.require("tiles", tile_path(level, number, width), width * HASH)
            self._last_read[level] = number, tile
        return self._last_read[level][1][place * HASH : (place + 1) * HASH] == node.hash

    def require(self, check: str, name: str, limit: int) -> bytes:
        data = self._read(check, name, limit)
        if data is None:
            raise EvidenceError(check, f"the file {name} is missing")
        return data

    def _read(self, check: str, name: str, limit: int) -> bytes | None:
        path = f"{self.folder}/{name}"  # a Path costs more than the read
        try:
            facts = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(facts.st_mode) or facts.st_size > limit:
                raise EvidenceError(check, f"{name} is not a plain file of at most {limit:,} bytes")
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                return file.read(facts.st_size)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise EvidenceError(check, f"cannot read {name}: {error.strerror}") from error
