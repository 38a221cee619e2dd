"""Turning HTTP requests into queued work, once each.

A run's idempotency key is kept nowhere but in the log. Its id is derived from the key, and its
salt from the key and the body, so a retry finds its run after any crash and at any age.
"""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw

from replaycert.abi.action import Action
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.certs.sampling import Sampling
from replaycert.client.messages import Certify, CertifyAndCommit, Commit
from replaycert.daemon.callers import Caller
from replaycert.daemon.dispatcher import Dispatcher
from replaycert.daemon.queued_request import Deadline, QueuedRequest
from replaycert.daemon.settings import Settings
from replaycert.errors import BadInput, NoSuchRun, Unavailable
from replaycert.formats.action_file import decode_action
from replaycert.runtime.requests import Request, check_more_after
from replaycert.runtime.service import Service
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import encode
from replaycert.wire.v1 import PORTS

COMMIT_KEYS_KEPT = 4096
KEY_REUSED = "this Idempotency-Key was used with a different request"


class StillRunning(Unavailable):
    """The run has no outcome yet."""


class OpenElsewhere(NamedTuple):
    """The run of a repeated key, which is open in the log and not in this daemon's queue."""

    run_id: str
    more: int | None
    deadline: Deadline
    segments: int
    caller: Caller


class _Prepared(NamedTuple):
    """A request that is tokenised and checked, and not yet admitted."""

    request: Request
    key: str | None
    more: int | None
    deadline: Deadline


Work = QueuedRequest | OpenElsewhere | Outcome


def may_be_tried_again(verdict: Verdict | Outcome) -> bool:
    """Whether it ended for a cause that is not in the request. Such a run committed nothing."""
    if verdict.status == "failed_closed":
        return True
    return verdict.status == "abstained" and verdict.reason in ("cancelled", "deadline", "memory")


class Intake:
    def __init__(
        self,
        service: Service,
        dispatcher: Dispatcher,
        settings: Settings,
        protocols: Sequence[Protocol],
    ) -> None:
        """The first protocol is for requests that name none."""
        self.store, self.queue = service.ledger.store, settings.queue
        self._service, self._dispatcher, self._settings = service, dispatcher, settings
        self._protocols = {protocol.name: protocol for protocol in protocols}
        if len(self._protocols) < len(set(protocols)):
            raise BadInput("two of the protocols have the same name")
        for protocol in protocols:  # so that the operator hears of a bad one, and no client does
            cell = Cell(prompt="a", target="a", candidates=["b"])
            if protocol.layers and len(protocol.layers) != PORTS:  # it can serve only rules
                cell = Cell.parse({"prompt": "a", "rule": {"one_of": ["a"], "max_tokens": 4}})
            service.make_request(cell, protocol)
        self._lock = threading.Lock()
        self._commit_keys: OrderedDict[bytes, bytes] = OrderedDict()

    def certify(
        self, asked: Certify, key: str | None, arrived: float, caller: Caller, is_chat: bool = False
    ) -> Work:
        """In a chat, `max_tokens` is lowered to the room that the prompt leaves."""
        return self.certify_together([(asked, key)], arrived, caller, is_chat)[0]

    def certify_together(
        self,
        asks: Sequence[tuple[Certify, str | None]],
        arrived: float,
        caller: Caller,
        is_chat: bool = False,
    ) -> list[Work]:
        """Each has its own key, if any. Those that need a new run are all admitted, or none is."""
        prepared = [
            self._prepare(asked, key, arrived, caller, is_chat, len(asks)) for asked, key in asks
        ]
        with self._lock:
            works: list[Work] = []
            new: list[QueuedRequest] = []
            for each in prepared:
                if not isinstance(each, _Prepared):
                    works.append(each)
                    continue
                # Its twin may have arrived while it was being tokenised.
                earlier = self._earlier(each.key, each.request.subject.salt, each.more)
                if isinstance(earlier, str):
                    queued = QueuedRequest(
                        run_id=earlier, request=each.request, deadline=each.deadline
                    )
                    new.append(queued)
                    works.append(queued)
                else:
                    works.append(self._repeat(earlier, each.more, each.deadline, caller))
            if new:
                self._dispatcher.submit(*new)
            return works

    def _prepare(
        self,
        asked: Certify,
        key: str | None,
        arrived: float,
        caller: Caller,
        is_chat: bool,
        count: int,
    ) -> Work | _Prepared:
        deadline = self._deadline_from(arrived, asked.deadline)
        more = asked.more if isinstance(asked, CertifyAndCommit) else None
        salt = None
        if key is not None:
            if self._derive("commit", key) in self._commit_keys:
                raise BadInput(KEY_REUSED)
            body = [Raw(asked.stored()), count] if count > 1 else [Raw(asked.stored())]
            salt = self._derive("chat salt" if is_chat else "salt", key, *body)
        earlier = self._earlier(key, salt, more)
        if not isinstance(earlier, str):
            return self._repeat(earlier, more, deadline, caller)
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
        return _Prepared(request, key, more, deadline)

    def seeded(self, sampling: Sampling, key: str | None) -> Sampling:
        """A seed that is drawn for a key is the same at each retry."""
        return sampling.seeded(
            secrets.token_bytes(32) if key is None else self._derive("seed", key)
        )

    def follow(self, work: OpenElsewhere) -> Work | None:
        """How it stands now. None if its daemon died, so that the request must begin again."""
        run = self._stored(work.run_id)
        deadline = work.deadline.renewed() if len(run.segments) > work.segments else work.deadline
        if run.verdict is None and deadline.seconds_left < 0:
            raise Unavailable(f"the deadline passed while another daemon had the run {run.id}")
        if run.verdict == INTERRUPTED:
            return None
        return self._repeat(run, work.more, deadline, work.caller)

    def commit(self, asked: Commit, key: str | None, caller: Caller) -> QueuedRequest | Outcome:
        run = self.find(asked.run_id)
        check_more_after(run.terms, asked.more)
        if key is not None:
            # A commit is safe to repeat with no key. One is remembered only to catch its reuse.
            name, body = self._derive("commit", key), encode((run.id, asked.more))
            first = self._run_id(key, attempt=0)
            with self._lock:
                has_searched = self._dispatcher.find(first) or self.store.steps(first)
                if has_searched or self._commit_keys.setdefault(name, body) != body:
                    raise BadInput(KEY_REUSED)
                if len(self._commit_keys) > COMMIT_KEYS_KEPT:
                    self._commit_keys.popitem(last=False)
        return self._again(run, asked.more, caller)

    def find(self, run_id: str) -> StoredRun:
        return StoredRun.of(self.store, self.id_of(run_id))

    def id_of(self, prefix: str) -> str:
        try:
            return StoredRun.whole_id(self.store, prefix)
        except BadInput as error:
            raise NoSuchRun("the id is not that of one run in the log") from error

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
        self, first: QueuedRequest | StoredRun, more: int | None, deadline: Deadline, caller: Caller
    ) -> Work:
        if isinstance(first, QueuedRequest):
            return first
        if first.verdict is None:
            _require_bound(first, caller)
            return OpenElsewhere(first.id, more, deadline, len(first.segments), caller)
        return self._again(first, more, caller)

    def _again(self, run: StoredRun, more: int | None, caller: Caller) -> QueuedRequest | Outcome:
        _require_bound(run, caller)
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
        self, key: str | None, salt: bytes | None, more: int | None
    ) -> QueuedRequest | StoredRun | str:
        """The run that answers for this key, or else the id for a new one."""
        if key is None:
            return secrets.token_hex(16)
        attempt = 0
        while True:
            run_id = self._run_id(key, attempt)
            # The queue is read first, since a run leaves it only when the log has it.
            queued = self._dispatcher.find(run_id)
            request = queued.request if queued else None
            if queued and request:
                _require_same(request.subject.salt, salt)
                return queued
            if not self.store.steps(run_id):
                return run_id
            run = self._stored(run_id)
            verdict = (run.as_decided() if more is None else run).verdict
            is_answer = verdict is None or not may_be_tried_again(verdict)
            if run.start.version == LATEST:
                _require_same(run.subject.salt, salt)
            elif is_answer:  # its salt cannot show whether the request is the same
                raise BadInput(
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

    def _run_id(self, key: str, attempt: int) -> str:
        return self._derive("run", key, attempt)[:16].hex()

    def _derive(self, *parts: object) -> bytes:
        return self._service.ledger.derive(encode(parts))

    def _protocol(self, asked: Certify) -> Protocol:
        name = next(iter(self._protocols)) if asked.protocol is None else asked.protocol
        protocol = self._protocols.get(name)
        if protocol is None:
            raise BadInput(f"the protocols that are enabled here are {', '.join(self._protocols)}")
        return protocol.for_least_energy() if asked.least_energy else protocol


def _require_bound(run: StoredRun, caller: Caller) -> None:
    if caller.salted_policy and run.terms.policy != caller.salted_policy.terms:
        raise BadInput(
            f"the run {run.id} is not bound to the policy that is in force. Ask again, afresh"
        )


def _action(asked: Certify, field: str) -> Action | None:
    data = getattr(asked, field)
    try:
        return None if data is None else decode_action(data)
    except BadInput as error:
        raise BadInput(f"`{field}`: {error}") from error


def _require_same(salt: bytes, wanted: bytes | None) -> None:
    if salt != wanted:
        raise BadInput(KEY_REUSED)
