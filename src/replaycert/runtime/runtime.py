"""The runtime: one model and one store, joined."""

import os
import threading
from collections.abc import Sequence
from typing import Any, Self, cast

from replaycert.abi.action import Action
from replaycert.audit.ledger import Ledger
from replaycert.audit.run import Run
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Verdict
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL, key_path, store_path
from replaycert.engine.loading import ModelSource
from replaycert.engine.probe import Finder
from replaycert.engine.replay import generate
from replaycert.errors import BadInput, EvidenceError
from replaycert.formats.protocol_file import load_protocol
from replaycert.runtime.events import log
from replaycert.runtime.host import Host
from replaycert.runtime.job import Job
from replaycert.runtime.requests import check_more, make_request, make_subject

AnyPath = str | os.PathLike[str]
AnyCell = Cell | dict[str, Any]


class Runtime:
    """Searches, certifies and commits. Threads may share one; they take turns at the model.

    The model's config and tokenizer are read at once, and its weights when they are first needed.
    """

    def __init__(
        self,
        model: AnyPath = MODEL,
        *,
        store: AnyPath | None = None,
        protocol: Protocol | AnyPath = "default",
        device: str = "cpu",
        revision: str | None = None,
        key_file: AnyPath | None = None,
        cache_bytes: int = 2**30,
    ) -> None:
        self.protocol = load_protocol(protocol)
        self._source = ModelSource(os.fspath(model), revision, device)
        self._ledger = Ledger(store_path(store), key_path(key_file))
        self._cache_bytes = cache_bytes
        self._loaded: Host | None = None
        self._loading = threading.Lock()

    def run(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
        more: int = 0,
    ) -> Outcome:
        """`certify`, and then `commit` if that gave a certificate."""
        check_more(more)
        outcome = self.certify(
            cell,
            action=action,
            first_proposal=first_proposal,
            finders=finders,
            protocol=protocol,
            deadline=deadline,
        )
        return self.commit(outcome.run_id, more=more) if outcome.status == "certified" else outcome

    def certify(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
    ) -> Outcome:
        """Search for a witness, or check `action`. No text is released.

        `first_proposal` is tried before any tier, and a miss escalates. `finders` replace those of
        the protocol, tier by tier. After `deadline` seconds the run abstains.
        """
        return self.start(
            cell,
            action=action,
            first_proposal=first_proposal,
            finders=finders,
            protocol=protocol,
            deadline=deadline,
        ).result()

    def start(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
    ) -> Job:
        """Begin what `certify` does, as a job that the caller steps."""
        if deadline is not None and not deadline > 0:
            raise BadInput(f"a deadline is a positive number of seconds, not {deadline}")
        chosen = self.protocol if protocol is None else load_protocol(protocol)
        subject = make_subject(self._source, cell)
        request = make_request(self._source, subject, chosen, finders, action, first_proposal)
        return Job(self._host, request, self._ledger, deadline)

    def commit(self, run_id: str, *, more: int = 0) -> Outcome:
        """Spend a certificate and release its text, with up to `more` uncertified tokens after it.

        A run that was committed before, or that has no certificate, gives its outcome again.
        """
        check_more(more)
        run = Run.find(self._ledger.store, run_id)
        if run.verdict is None or run.verdict.status != "certified":
            return run.outcome()
        self._ledger.require_signed(run.id)
        try:
            witness, subject = run.witness(), run.subject
            action = run.action(run.trials[-1])
        except EvidenceError as error:
            verdict = Verdict("failed_closed", error.check, run.verdict.tier)
            self._ledger.commit(run.id, None, verdict, None)
        else:
            self._ledger.commit(
                run.id, *self._host.commit(run.terms, subject, witness, action, more)
            )
        outcome = self.outcome(run.id)
        log.info("commit_decided", run_id=run.id, status=outcome.status, reason=outcome.reason)
        return outcome

    def outcome(self, run_id: str) -> Outcome:
        """The latest outcome of a run in the store."""
        return Run.find(self._ledger.store, run_id).outcome()

    def unsteered(self, cell: AnyCell, tokens: int = 8) -> str:
        """What the model says with no action, greedily. This is not logged."""
        check_more(tokens)
        subject, host = make_subject(self._source, cell), self._host
        with host.turn():
            state = host.context(subject, self.protocol).state
            state.prepare()
            ids = generate(state, self.protocol.serving, (), None, tokens)
        return self._source.tokens.text_after(subject.prompt_ids, ids)

    def recheck(self) -> bool:
        """Rehash the weights in memory. If they have changed, every later run fails closed."""
        with self._host.turn():
            return self._host.pair.rehash()

    def load(self) -> None:
        """Load the weights now, if they have not been."""
        with self._loading:
            if self._ledger.is_closed:
                raise BadInput("this runtime has been closed")
            if self._loaded is None:
                self._loaded = Host(self._source.load(), self._cache_bytes)
                log.info("model_loaded", model=self._source.name)

    def close(self) -> None:
        """Let go of the model and the store. A job left unfinished is closed as `interrupted`."""
        self._ledger.close()
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _host(self) -> Host:
        self.load()
        return cast(Host, self._loaded)
