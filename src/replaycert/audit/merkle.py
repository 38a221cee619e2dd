"""RFC 6962 Merkle trees over SHA-256: roots, and proofs of inclusion and consistency."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from replaycert.errors import EvidenceError

EMPTY_ROOT = sha256().digest()

Nodes = Callable[[int, int], bytes]
"""(level, index) -> the hash of that complete subtree of 2**level leaves."""


class Node(NamedTuple):
    level: int
    position: int
    hash: bytes


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def parent_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


class Frontier:
    """The complete subtrees on a tree's right edge: enough to append, and to give the root."""

    def __init__(self, size: int = 0, peaks: Sequence[bytes] = ()) -> None:
        self.size = size
        self._peaks = list(peaks)

    @classmethod
    def of(cls, nodes: Nodes, size: int) -> "Frontier":
        return cls(size, [nodes(*peak) for peak in _peaks(0, size)])

    def append(self, entry: bytes) -> list[Node]:
        """Add a leaf, and return every subtree that it completes."""
        node = Node(0, self.size, leaf_hash(entry))
        completed = [node]
        while node.position % 2:
            joined = parent_hash(self._peaks.pop(), node.hash)
            node = Node(node.level + 1, node.position // 2, joined)
            completed.append(node)
        self._peaks.append(node.hash)
        self.size += 1
        return completed

    @property
    def peaks(self) -> Sequence[bytes]:
        return self._peaks

    @property
    def root(self) -> bytes:
        return _fold(self._peaks) if self._peaks else EMPTY_ROOT


def prove_inclusion(nodes: Nodes, index: int, size: int) -> list[bytes]:
    return [_range_hash(nodes, *sibling) for sibling in _siblings(index, index + 1, size)]


def check_inclusion(
    leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> None:
    if not 0 <= index < size or len(leaf) != len(EMPTY_ROOT):
        raise EvidenceError("inclusion", f"a log of {size} entries has no such entry {index}")
    siblings = _siblings(index, index + 1, size)
    if len(proof) != len(siblings):
        raise EvidenceError("inclusion", "the proof has the wrong length")
    for (start, _), sibling in zip(siblings, proof, strict=True):
        leaf = parent_hash(sibling, leaf) if start < index else parent_hash(leaf, sibling)
    if leaf != root:
        raise EvidenceError("inclusion", "the proof does not lead to the signed root")


def prove_consistency(nodes: Nodes, old: int, new: int) -> list[bytes]:
    return [_range_hash(nodes, *span) for span in _consistency_spans(old, new)]


def check_consistency(
    old: int, new: int, proof: Sequence[bytes], old_root: bytes, new_root: bytes
) -> None:
    if not 0 < old <= new:
        raise EvidenceError("consistency", f"no proof leads from {old} entries to {new}")
    spans = _consistency_spans(old, new)
    if len(proof) != len(spans):
        raise EvidenceError("consistency", "the proof has the wrong length")
    before = after = old_root
    for (start, end), part in zip(spans, proof, strict=True):
        if end == old:  # the old tree's last subtree, where it is not the whole of it
            before = after = part
        elif start < old:
            before, after = parent_hash(part, before), parent_hash(part, after)
        else:
            after = parent_hash(after, part)
    if (before, after) != (old_root, new_root):
        raise EvidenceError("consistency", "the log does not extend the earlier checkpoint")


def prove_range(nodes: Nodes, first: int, end: int, size: int) -> tuple[list[bytes], list[bytes]]:
    """The largest subtrees before some leaves, and those after them, each from the left."""
    before = [nodes(*peak) for peak in _peaks(0, first)]
    return before, [_range_hash(nodes, *span) for span in _spans_after(end, size)]


def check_range(tree: Frontier, size: int, after: Sequence[bytes], root: bytes) -> None:
    """`tree` was begun with the subtrees before the leaves, and has had them appended."""
    if len(after) != len(_spans_after(tree.size, size)):
        raise EvidenceError("inclusion", "the proof has the wrong length")
    subtrees = iter([*tree.peaks, *after])

    def joined(low: int, high: int) -> bytes:
        is_complete = (high - low).bit_count() == 1
        if low >= tree.size or (high <= tree.size and is_complete):
            return next(subtrees)
        middle = _middle(low, high)
        return parent_hash(joined(low, middle), joined(middle, high))

    if (joined(0, size) if size else EMPTY_ROOT) != root:
        raise EvidenceError("inclusion", "the entries are not a whole range of the signed log")


def _spans_after(end: int, size: int) -> list[tuple[int, int]]:
    return [span for span in _siblings(end - 1, end, size) if span[0] >= end] if end else []


def _middle(low: int, high: int) -> int:
    return low + (1 << (high - low - 1).bit_length() - 1)


def _consistency_spans(old: int, new: int) -> list[tuple[int, int]]:
    if old == new:
        return []
    start = old & (old - 1)
    return ([(start, old)] if start else []) + _siblings(start, old, new)


def _siblings(start: int, end: int, size: int) -> list[tuple[int, int]]:
    """The ranges of leaves beside the path from one subtree up to the root."""
    siblings, low, high = [], 0, size
    while (low, high) != (start, end):
        middle = _middle(low, high)
        if start < middle:
            siblings.append((middle, high))
            high = middle
        else:
            siblings.append((low, middle))
            low = middle
    return siblings[::-1]


def _peaks(start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        level = (end - start).bit_length() - 1
        yield level, start >> level
        start += 1 << level


def _range_hash(nodes: Nodes, start: int, end: int) -> bytes:
    return _fold([nodes(*peak) for peak in _peaks(start, end)])


def _fold(peaks: Sequence[bytes]) -> bytes:
    root = peaks[-1]
    for peak in reversed(peaks[:-1]):
        root = parent_hash(peak, root)
    return root
