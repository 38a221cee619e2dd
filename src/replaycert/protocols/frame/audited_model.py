"""A loaded model for a study's steps, with the run audit's measurements around each use of it."""

import secrets
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import Isolation
from replaycert.certs.terms import Environment, Subject
from replaycert.engine.engine import Engine
from replaycert.engine.executor import measure_terms
from replaycert.engine.replay import replay_target, replayed_tree
from replaycert.engine.scheduler import SchedulerHandle
from replaycert.engine.state import State
from replaycert.model.source import BaseSource
from replaycert.protocols.frame.trial import StudyTrial
from replaycert.runtime.sizing import RunSize, in_batches
from replaycert.wire.codec import LATEST

T = TypeVar("T")
R = TypeVar("R")


class Snapshots(typing.Protocol):
    """A `State`, or whatever else keeps prompts' keys and values between passes."""

    def original(self, salt: bytes) -> bytes: ...
    def measure(self, salt: bytes, rehashes: bool = False) -> Measurement: ...


class AuditedModel:
    def __init__(
        self, source: BaseSource, engine: Engine, date: str, version: int = LATEST, threads: int = 0
    ) -> None:
        """`version` is the format whose rules give the token ids, where a study is replayed."""
        self.source, self.engine, self.version = source, engine, version
        self.threads = engine.client(threads=threads).threads
        self.largest_logit = 0.0
        """In any trial so far, with no action. BF16 rounds in proportion to it."""
        self._date = date
        self._salt = secrets.token_bytes(32)
        self._passes: list[Isolation] = []
        self._stopping = threading.Event()

    @property
    def environment(self) -> Environment:
        return self.engine.environment(self.threads)

    def client(self) -> SchedulerHandle:
        return self.engine.client(self._stopping.is_set, self.threads)

    def subject(self, cell: Cell) -> Subject:
        return self.engine.tokens.subject(cell, self._salt, self._date, self.version)

    def state(self, subject: Subject, protocol: Protocol) -> State:
        """With a client of its own, so that it may be used beside others."""
        abi, token = self.source.abi(protocol), subject.subject_token
        return State(self.engine, self.client(), subject.prompt_ids, abi, subject_token=token)

    def side_by_side(
        self, work: Callable[[T], R], items: Sequence[T], size_of: Callable[[T], RunSize]
    ) -> list[R]:
        """Each on a thread, so that their rows share passes. An error or Ctrl-C stops them all."""
        found: list[R] = []
        for batch in in_batches(items, size_of):
            with ThreadPoolExecutor(len(batch), "study") as threads:
                try:
                    begun = [threads.submit(work, item) for item in batch]
                    for ended in as_completed(begun):
                        ended.result()
                except BaseException:
                    self._stopping.set()
                    raise
            found += [each.result() for each in begun]
        return found

    @contextmanager
    def isolated(self, snapshots: Snapshots) -> Iterator[list[int]]:
        """Add to the list how often each write of the block's passes fired."""
        rng_before = self.engine.hash_rng(beyond_torch=False)
        original, before = snapshots.original(self._salt), snapshots.measure(self._salt)
        fired: list[int] = []
        yield fired
        isolation = Isolation(
            original=original,
            before=before,
            after=snapshots.measure(self._salt, rehashes=True),
            rng_before=rng_before,
            rng_after=self.engine.hash_rng(beyond_torch=False),
            misfired=len(fired) - fired.count(1),
        )
        self._passes.append(isolation)

    def trial(
        self, state: State, subject: Subject, protocol: Protocol, action: Action
    ) -> StudyTrial:
        terms = measure_terms(state, subject, protocol)
        with self.isolated(state):
            replayed = replay_target(state, subject, protocol, action)
        baseline = state.baselines(replayed_tree(state, subject, terms.utility))["fp32"]
        self.largest_logit = max(self.largest_logit, baseline.largest_logit)
        return StudyTrial(terms, replayed.fp32, replayed.bf16)

    def take_passes(self) -> tuple[Isolation, ...]:
        passes = tuple(self._passes)
        self._passes.clear()
        return passes
