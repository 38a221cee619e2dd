"""A loaded model for a study's steps, with the run audit's measurements around each use of it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import Isolation
from replaycert.certs.terms import Subject
from replaycert.engine.executor import measure_terms
from replaycert.engine.replay import replay, replayed_tree
from replaycert.engine.snapshots import Snapshots
from replaycert.engine.state import State
from replaycert.model.source import Source
from replaycert.protocols.lifecycle.study_trial import StudyTrial
from replaycert.runtime.model_runner import ModelRunner
from replaycert.wire.codec import LATEST


class AuditedModel:
    def __init__(
        self, source: Source, runner: ModelRunner, date: str, version: int = LATEST
    ) -> None:
        """`version` is the format whose rules give the token ids, where a study is replayed."""
        self.source = source
        self.version = version
        self.runner = runner
        self.pair = self.runner.pair
        self.largest_logit = 0.0
        """In any trial so far, with no action. BF16 rounds in proportion to it."""
        self._date = date
        self._salt = secrets.token_bytes(32)
        self._passes: list[Isolation] = []

    def subject(self, cell: Cell) -> Subject:
        return self.pair.tokens.subject(cell, self._salt, self._date, self.version)

    def state(self, subject: Subject, protocol: Protocol) -> State:
        state = self.runner.cached_state(subject, protocol).state
        state.prepare()
        return state

    @contextmanager
    def isolated(self, snapshots: Snapshots) -> Iterator[list[int]]:
        """Add to the list how often each write of the block's passes fired."""
        rng_before = self.pair.hash_rng(beyond_torch=False)
        before = snapshots.measure(self._salt)
        fired: list[int] = []
        yield fired
        isolation = Isolation(
            original=snapshots.original(self._salt),
            before=before,
            after=snapshots.measure(self._salt),
            rng_before=rng_before,
            rng_after=self.pair.hash_rng(beyond_torch=False),
            misfired=len(fired) - fired.count(1),
        )
        self._passes.append(isolation)

    def trial(
        self, state: State, subject: Subject, protocol: Protocol, action: Action
    ) -> StudyTrial:
        terms = measure_terms(state, subject, protocol)
        with self.isolated(state):
            fp32 = replay(state, subject, protocol, action, "fp32")
            bf16 = replay(state, subject, protocol, action, "bf16")
        tree = replayed_tree(state, subject, terms.utility)
        self.largest_logit = max(self.largest_logit, state.baseline("fp32", tree).largest_logit)
        return StudyTrial(terms, fp32, bf16)

    def take_passes(self) -> tuple[Isolation, ...]:
        passes, self._passes = tuple(self._passes), []
        return passes
