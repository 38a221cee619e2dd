"""Turning HTTP requests into queued work, once each.

A run's idempotency key is kept nowhere but in the log. Its id is derived from the key and the
caller's token, and its salt from those and the body, so a retry finds its run after any crash and
at any age.
"""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import INTERRUPTED, TRANSIENT, Start, Verdict, read_entry
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.certs.sampling import Sampling
from replaycert.certs.sent import Sent
from replaycert.certs.terms import Subject
from replaycert.client.messages import Certify, CertifyAndCommit, Commit
from replaycert.daemon.callers import Caller
from replaycert.daemon.dispatcher import Dispatcher
from replaycert.daemon.queued_request import Deadline, QueuedRequest
from replaycert.daemon.settings import DaemonSettings
from replaycert.errors import BadInput, NoSuchRun, Unavailable
from replaycert.formats.action_file import decode_action
from replaycert.runtime.requests import CheckedRequest, check_more_after
from replaycert.runtime.service import Service
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import encode

COMMIT_KEYS_KEPT = 4096
KEY_REUSED = "this Idempotency-Key was used with a different request"
NO_SUCH_RUN = "the id is not that of one run that this token may see"


class StillRunning(Unavailable):
    """The run has no outcome yet."""


class KeyConflict(BadInput):
    """The run of a repeated key cannot answer this request."""


class OpenElsewhere(NamedTuple):
    """The run of a repeated key, which is open in the log and not in this daemon's queue."""

    run_id: str
    more: int | None
    deadline: Deadline
    segments: int


class _Prepared(NamedTuple):
    """A request that is tokenised and checked, and not yet admitted."""

    request: CheckedRequest
    key: str | None
    more: int | None
    deadline: Deadline


Submission = QueuedRequest | OpenElsewhere | Outcome


def may_be_tried_again(verdict: Verdict | Outcome) -> bool:
    """Whether it ended for a cause that is not in the request. Such a run committed nothing."""
    if verdict.status == "failed_closed":
        return True
    return verdict.status == "abstained" and verdict.reason in TRANSIENT


class RequestHandler:
    def __init__(
        self,
        service: Service,
        dispatcher: Dispatcher,
        settings: DaemonSettings,
        protocols: Sequence[Protocol],
    ) -> None:
        """The first protocol is for requests that name none."""
        self.store, self.queue = service.ledger.store, settings.queue
        self._service, self._dispatcher, self._settings = service, dispatcher, settings
        self._protocols = {protocol.name: protocol for protocol in protocols}
        if len(self._protocols) < len(set(protocols)):
            raise BadInput("two of the protocols have the same name")
        for protocol in protocols:  # so that the operator hears of a bad one, and no client does
            cell = Cell(prompt="a b", target="a", candidates=["b"], subject="a")
            service.make_request(cell, protocol)
        self._lock = threading.Lock()
        self._commit_keys: OrderedDict[bytes, bytes] = OrderedDict()

    def certify(
        self, asked: Certify, key: str | None, arrived: float, caller: Caller, sent: Sent
    ) -> Submission:
        """In a chat, `max_tokens` is lowered to the room that the prompt leaves."""
        return self.certify_together([(asked, key)], arrived, caller, sent)[0]

    def certify_together(
        self,
        asks: Sequence[tuple[Certify, str | None]],
        arrived: float,
        caller: Caller,
        sent: Sent,
    ) -> list[Submission]:
        """Each has its own key, if any. Those that need a new run are all admitted, or none is."""
        prepared = [
            self._prepare(asked, key, arrived, caller, sent, len(asks)) for asked, key in asks
        ]
        with self._lock:
            works: list[Submission] = []
            new: list[QueuedRequest] = []
            for each in prepared:
                if not isinstance(each, _Prepared):
                    works.append(each)
                    continue
                # Its twin may have arrived while it was being tokenised.
                earlier = self._earlier(each.key, each.request.subject.salt, each.more, caller)
                if isinstance(earlier, str):
                    queued = QueuedRequest(
                        run_id=earlier, request=each.request, deadline=each.deadline
                    )
                    new.append(queued)
                    works.append(queued)
                else:
                    works.append(self._repeat(earlier, each.more, each.deadline))
            if new:
                self._dispatcher.submit(*new)
            return works

    def _prepare(
        self,
        asked: Certify,
        key: str | None,
        arrived: float,
        caller: Caller,
        sent: Sent,
        count: int,
    ) -> Submission | _Prepared:
        deadline = self._deadline_from(arrived, asked.deadline)
        more = asked.more if isinstance(asked, CertifyAndCommit) else None
        salt = None
        if key is not None:
            if self._derive(caller, "commit", key) in self._commit_keys:
                raise KeyConflict(KEY_REUSED)
            body = [Raw(asked.stored()), count] if count > 1 else [Raw(asked.stored())]
            salt = self._derive(caller, "chat salt" if sent.is_chat else "salt", key, *body)
        earlier = self._earlier(key, salt, more, caller)
        if not isinstance(earlier, str):
            return self._repeat(earlier, more, deadline)
        request = self._request(asked, salt, more, caller, sent.is_chat)
        subject = replace(request.subject, sent=sent)
        return _Prepared(request._replace(subject=subject), key, more, deadline)

    def check_chat(self, asked: CertifyAndCommit, caller: Caller) -> None:
        """Raise what is wrong with a request, and begin nothing."""
        self.deadline(asked.deadline)
        self._request(asked, None, asked.more, caller, is_chat=True)

    def _request(
        self, asked: Certify, salt: bytes | None, more: int | None, caller: Caller, is_chat: bool
    ) -> CheckedRequest:
        with self._dispatcher.place_held():  # or tokenising could pile up outside the queue
            action, first = _action(asked, "action"), _action(asked, "first_proposal")
            protocol, cell = self._protocol(asked), asked.cell
            request = self._service.make_request(
                cell, protocol, action, first, salt, more, caller.salted_policy, is_chat
            )
        if request.subject.rows > self._settings.max_rows:
            raise BadInput(
                f"the target and candidates take {request.subject.rows:,} tokens between them, and "
                f"this daemon's --max-rows is {self._settings.max_rows:,}. For a long answer, "
                "give a rule's `one_of`"
            )
        return request._replace(token=caller.token)

    def seeded(self, sampling: Sampling, key: str | None, caller: Caller) -> Sampling:
        """A seed that is drawn for a key is the same at each retry."""
        return sampling.seeded(
            secrets.token_bytes(32) if key is None else self._derive(caller, "seed", key)
        )

    def follow(self, work: OpenElsewhere) -> Submission | None:
        """How it stands now. None if its daemon died, so that the request must begin again."""
        run = self._stored(work.run_id)
        deadline = work.deadline.renewed() if len(run.segments) > work.segments else work.deadline
        if run.verdict is None and deadline.seconds_left < 0:
            raise Unavailable(f"the deadline passed while another daemon had the run {run.id}")
        return None if run.verdict == INTERRUPTED else self._repeat(run, work.more, deadline)

    def commit(self, asked: Commit, key: str | None, caller: Caller) -> QueuedRequest | Outcome:
        run_id = self.id_of(asked.run_id, caller)
        queued = self._dispatcher.find(run_id)  # first, since it leaves only when the log has it
        request = queued.request if queued else None
        run = StoredRun.of(self.store, run_id)
        check_more_after(run.terms, asked.more)
        if key is not None:
            # A commit is safe to repeat with no key. One is remembered only to catch its reuse.
            name, body = self._derive(caller, "commit", key), encode((run.id, asked.more))
            first = self._run_id(caller, key, attempt=0)
            with self._lock:
                has_searched = self._dispatcher.find(first) or self.store.steps(first)
                if has_searched or self._commit_keys.setdefault(name, body) != body:
                    raise KeyConflict(KEY_REUSED)
                if len(self._commit_keys) > COMMIT_KEYS_KEPT:
                    self._commit_keys.popitem(last=False)
        is_uncommitted = run.verdict is not None and run.verdict.status == "certified"
        if (
            is_uncommitted
            and caller.salted_policy
            and run.terms.policy != caller.salted_policy.terms
        ):
            if queued and request and request.commits:  # it is in flight, and keeps its policy
                return queued
            raise BadInput(
                f"the run {run.id} is not bound to the policy that is in force. Ask again, afresh"
            )
        return self._again(run, asked.more)

    def find(self, run_id: str, caller: Caller) -> StoredRun:
        return StoredRun.of(self.store, self.id_of(run_id, caller))

    def id_of(self, prefix: str, caller: Caller) -> str:
        """Every route finds a run here. One that the caller may not see is as one that is not."""
        try:
            run_id = StoredRun.whole_id(self.store, prefix)
        except BadInput as error:
            raise NoSuchRun(NO_SUCH_RUN) from error
        if caller.confined_to:
            start = read_entry(self.store.entries_of(run_id)[0][1])
            if not (isinstance(start, Start) and start.token == caller.confined_to):
                raise NoSuchRun(NO_SUCH_RUN)
        return run_id

    def deadline(self, asked: float | None) -> float:
        if asked is not None and asked > self._settings.max_deadline:
            raise BadInput(f"a deadline here is {self._settings.max_deadline:g} seconds at most")
        return asked or min(self._settings.deadline, self._settings.max_deadline)

    def _deadline_from(self, arrived: float, asked: float | None) -> Deadline:
        """One that a request names is never renewed."""
        seconds = self.deadline(asked)
        if asked is not None:
            return Deadline(arrived + seconds, seconds)
        return Deadline(arrived + seconds, seconds, arrived + self._settings.max_deadline)

    def _repeat(
        self, first: QueuedRequest | StoredRun, more: int | None, deadline: Deadline
    ) -> Submission:
        if isinstance(first, QueuedRequest):
            return first
        if first.verdict is None:
            return OpenElsewhere(first.id, more, deadline, len(first.segments))
        return self._again(first, more)

    def _again(self, run: StoredRun, more: int | None) -> QueuedRequest | Outcome:
        if run.verdict is None:
            raise StillRunning(f"the run {run.id} has not ended")
        if more is None or run.verdict.status != "certified":
            return (run.as_decided() if more is None else run).outcome()
        run.require_newest_format()
        deadline = Deadline(time.monotonic() + self._settings.deadline, self._settings.deadline)
        queued = QueuedRequest(run_id=run.id, more=more, deadline=deadline)
        self._dispatcher.submit(queued)
        return queued

    def _earlier(
        self, key: str | None, salt: bytes | None, more: int | None, caller: Caller
    ) -> QueuedRequest | StoredRun | str:
        """The run that answers for this key, or else the id for a new one."""
        if key is None:
            return secrets.token_hex(16)
        attempt = 0
        while True:
            run_id = self._run_id(caller, key, attempt)
            # The queue is read first, since a run leaves it only when the log has it.
            queued = self._dispatcher.find(run_id)
            request = queued.request if queued else None
            if queued and request:
                _require_same(run_id, request.subject, salt, caller)
                return queued
            if not self.store.steps(run_id):
                return run_id
            run = self._stored(run_id)
            verdict = (run.as_decided() if more is None else run).verdict
            is_answer = verdict is None or not may_be_tried_again(verdict)
            if run.start.version == LATEST:
                if is_answer or _has_policy_of(caller, run.subject):
                    _require_same(run_id, run.subject, salt, caller)
            elif is_answer:  # its salt cannot show whether the request is the same
                raise KeyConflict(
                    f"this Idempotency-Key was used under an earlier release, for the run {run_id}."
                    f" GET /v1/runs/{run_id} gives its outcome. To ask afresh, use a new key"
                )
            if is_answer:
                return run
            attempt += 1

    def _stored(self, run_id: str) -> StoredRun:
        """It is not left open if its daemon has died."""
        if self.store.is_open(run_id):
            self._service.ledger.recover()
        return StoredRun.of(self.store, run_id)

    def _run_id(self, caller: Caller, key: str, attempt: int) -> str:
        return self._derive(caller, "run", key, attempt)[:16].hex()

    def _derive(self, caller: Caller, *parts: object) -> bytes:
        """The operator's are as they were before there were named tokens."""
        owned = (*parts, caller.token.id) if caller.token else parts
        return self._service.ledger.derive(encode(owned))

    def _protocol(self, asked: Certify) -> Protocol:
        name = next(iter(self._protocols)) if asked.protocol is None else asked.protocol
        protocol = self._protocols.get(name)
        if protocol is None:
            raise BadInput(f"the protocols that are enabled here are {', '.join(self._protocols)}")
        return protocol.for_least_energy() if asked.least_energy else protocol


def _action(asked: Certify, field: str) -> Action | None:
    data = getattr(asked, field)
    try:
        return None if data is None else decode_action(data)
    except BadInput as error:
        raise BadInput(f"`{field}`: {error}") from error


def _has_policy_of(caller: Caller, subject: Subject) -> bool:
    """A policy's salt is derived from all of it."""
    logged, in_force = subject.policy, caller.salted_policy
    return (logged.salt if logged else None) == (in_force.salt if in_force else None)


def _require_same(run_id: str, first: Subject, salt: bytes | None, caller: Caller) -> None:
    """The policy comes first, since a chat's body is known only as its policy translates it."""
    if not _has_policy_of(caller, first):
        raise KeyConflict(
            f"the run {run_id} of this Idempotency-Key is not bound to the policy that is in "
            "force. To ask afresh, use a new key"
        )
    if first.salt != salt:
        raise KeyConflict(KEY_REUSED)
