"""A loaded model for a study's steps, with the run audit's measurements around each use of it."""

import secrets
import typing
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.context import Subject, Terms
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import PRECISIONS, Protocol
from replaycert.engine.loading import ModelSource
from replaycert.engine.replay import replay
from replaycert.engine.state import State
from replaycert.runtime.host import Host
from replaycert.verdicts.plan import Isolation
from replaycert.verdicts.tried import Tried

CACHE_BYTES = 2**28


class Snapshots(typing.Protocol):
    def original(self, salt: bytes) -> bytes: ...
    def measure(self, salt: bytes) -> Measurement: ...


class Lab:
    def __init__(self, source: ModelSource, date: str) -> None:
        self.source, self.host = source, Host(source.load(), CACHE_BYTES)
        self.pair = self.host.pair
        self._date, self._salt = date, secrets.token_bytes(32)
        self._passes: list[Isolation] = []

    def subject(self, cell: Cell) -> Subject:
        return self.pair.tokens.subject(cell, self._salt, self._date)

    def state(self, subject: Subject, protocol: Protocol) -> State:
        (state := self.host.context(subject, protocol).state).prepare()
        return state

    @contextmanager
    def isolated(self, snapshots: Snapshots) -> Iterator[list[int]]:
        """Add to the list how often each write of the block's passes fired."""
        rng, before = self.pair.hash_rng(beyond_torch=False), snapshots.measure(self._salt)
        fired: list[int] = []
        yield fired
        self._passes.append(
            Isolation(
                snapshots.original(self._salt),
                before,
                snapshots.measure(self._salt),
                rng,
                self.pair.hash_rng(beyond_torch=False),
                sum(count != 1 for count in fired),
            )
        )

    def tried(self, state: State, subject: Subject, protocol: Protocol, action: Action) -> Tried:
        terms = Terms(
            self.pair.identity, self.pair.environment(), protocol, subject.digest, subject.utility
        )
        with self.isolated(state):
            fp32, bf16 = (replay(state, subject, protocol, action, p) for p in PRECISIONS)
        return Tried(terms, fp32, bf16)

    def take_passes(self) -> tuple[Isolation, ...]:
        passes, self._passes = tuple(self._passes), []
        return passes


def retargeted(cell: Cell, target: str) -> Cell:
    return replace(cell, target=target, candidates=())
