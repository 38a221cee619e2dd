"""The prefix cache: snapshots of recent prompts, whose blocks later prompts share."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.backend import Backend
from replaycert.engine.memo import SingleFlight
from replaycert.engine.rows import Context, Floats, Integers, Rows, Site, Write
from replaycert.engine.scheduler import SchedulerHandle
from replaycert.kernels.records import SLOTS
from replaycert.wire.v1 import Ids

MOST_PROMPTS = 256

StaticVectors = Sequence[tuple[Site, Floats]]
"""Vectors that are added at every position."""


class _CachedPrefix(NamedTuple):
    ids: Integers
    snapshot: Context


class PrefixCache:
    """Only rows that it asked for itself enter it, so nothing that a run wrote can."""

    def __init__(self, backend: Backend, budget: int, static: StaticVectors = ()) -> None:
        """A study of a vector has one of its own, with that vector as `static`."""
        self.static = static
        self._backend, self._budget = backend, budget
        self._entries: dict[tuple[Precision, int, Ids], _CachedPrefix] = {}
        """Oldest first. On stock kernels the key has the thread count, which changes bits."""
        self._lock, self._claims = threading.RLock(), SingleFlight()

    @property
    def size(self) -> int:
        with self._lock:
            parts: dict[int, int] = {}
            for entry in self._entries.values():
                parts |= self._backend.parts_of(entry.snapshot)
        return sum(parts.values())

    def snapshots(
        self, client: SchedulerHandle, ids: Ids, precisions: Sequence[Precision] = PRECISIONS
    ) -> dict[Precision, Context]:
        """Sealed contexts of these tokens, each a run's own handle on shared blocks."""
        tokens = np.array(ids, np.int64)

        def would_repeat(other: Ids) -> bool:
            """Half of this prompt or more, and not only what is cached already."""
            shared = self._shared(tokens, np.array(other, np.int64))
            cached = (len(self._longest(each, client.threads, tokens)) for each in precisions)
            return 2 * shared >= len(ids) and shared > min(cached)

        with self._claims.claim(client, ids, would_repeat):
            found = {p: self._longest(p, client.threads, tokens) for p in precisions}
            unread = [p for p in precisions if len(found[p]) < len(ids)]
            read = client.run(*(self._rest(found[precision], ids) for precision in unread))
            found |= {precision: each.kept for precision, each in zip(unread, read, strict=True)}
            for precision, context in found.items():
                whole = client.restore(context)
                snapshot = replace(whole, base=None, owners=frozenset(), is_snapshot=True)
                if self._backend.seal(snapshot) == self._backend.inspect(snapshot, rehashes=False):
                    self._keep(
                        self._key(precision, client.threads, ids), _CachedPrefix(tokens, snapshot)
                    )
                found[precision] = replace(snapshot)
        client.hold(*found.values())
        return found

    def known(self, ids: Ids, threads: int) -> int:
        """How many of these tokens would not be read again now."""
        return len(self._longest("fp32", threads, np.array(ids, np.int64)))

    def drop_oldest(self) -> bool:
        """Returns whether there was any."""
        with self._lock:
            if not self._entries:
                return False
            del self._entries[next(iter(self._entries))]
            return True

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _rest(self, known: Context, ids: Ids) -> Rows:
        rest = ids[len(known) :]
        writes = [Write(site, range(len(rest)), v, relative=False) for site, v in self.static]
        return Rows(known, rest, writes=writes, logits_from=len(rest), keeps=True)

    def _longest(self, precision: Precision, threads: int, tokens: Integers) -> Context:
        kind = self._key(precision, threads, ())[:2]
        with self._lock:
            entries = [entry for key, entry in self._entries.items() if key[:2] == kind]
        best = max(entries, key=lambda entry: self._shared(tokens, entry.ids), default=None)
        shared = self._shared(tokens, best.ids) if best else 0
        return replace(best.snapshot).cut(shared) if best and shared else Context(precision)

    def _shared(self, tokens: Integers, other: Integers) -> int:
        """All of an equal prompt. Of another, whole blocks, so that no digest depends on this."""
        size = min(len(tokens), len(other))
        differing = np.flatnonzero(tokens[:size] != other[:size])
        if not len(differing) and len(tokens) == len(other):
            return size
        if not self._backend.is_portable:
            return 0
        return (int(differing[0]) if len(differing) else size) // SLOTS * SLOTS

    def _key(self, precision: Precision, threads: int, ids: Ids) -> tuple[Precision, int, Ids]:
        return precision, 0 if self._backend.is_portable else threads, ids

    def _keep(self, key: tuple[Precision, int, Ids], entry: _CachedPrefix) -> None:
        if sum(self._backend.parts_of(entry.snapshot).values()) > self._budget:
            return  # it would drive out all the others, and then itself
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = entry
            while len(self._entries) > MOST_PROMPTS or self.size > self._budget:
                self.drop_oldest()
