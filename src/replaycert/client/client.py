"""The client. It builds each outcome from proved log entries, and not from the reply."""

import re
import secrets
import time
from math import inf
from typing import Any, Self, TypeVar

import httpx2
import msgspec
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.merkle import check_consistency
from replaycert.audit.piece_reader import PieceReader
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import AnyCell, Cell
from replaycert.certs.chat import SYSTEM_ROLES
from replaycert.certs.entries import CommitAttempt, Decision, Entry
from replaycert.certs.outcome import Outcome, Piece
from replaycert.certs.policy import under_policy
from replaycert.certs.protocol import Protocol
from replaycert.certs.stream import Stream
from replaycert.client.messages import MAX_MORE, TOKEN, Consistency, Head, Problem, Proof
from replaycert.client.proved_run import ProvedRun
from replaycert.errors import BadInput, EvidenceError, NoSuchRun, Unavailable
from replaycert.formats.action_file import encode_action
from replaycert.wire.encoding import encode

T = TypeVar("T")

CONNECT_SECONDS = 10
TRY_AGAIN = 409, 429, 502, 503, 504


class _StatusBody(msgspec.Struct):
    run_id: str
    status: str


class Client:
    """Talks to `replaycert serve`. Threads may share one.

    `key` is the log's verifier key. Without it, the key that the daemon first names is kept.
    A daemon that is busy or restarting is tried again for up to `patience` seconds.
    """

    def __init__(
        self,
        url: str,
        token: str,
        *,
        key: str | None = None,
        patience: float = 60,
        timeout: float = 3700,
    ) -> None:
        if not isinstance(token, str) or not TOKEN.fullmatch(token.strip()):
            raise BadInput("a token is one word of 8 or more ASCII characters")
        self._key = None if key is None else Verifier.parse(key)
        self._patience, self._has_connected = patience, False
        try:
            self._http = httpx2.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {token.strip()}"},
                timeout=httpx2.Timeout(timeout, connect=CONNECT_SECONDS),
                trust_env=url.startswith("https:"),  # a proxy could read a token sent in the clear
            )
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise BadInput(f"the server's URL is malformed: {error}") from error
        if self._http.base_url.scheme not in ("http", "https"):
            raise BadInput(f"a server's URL begins with http:// or https://, and {url!r} does not")

    def run(self, cell: AnyCell, **options: Any) -> Outcome:
        """As `Runtime.run`. The options are those of `POST /v1/run`, and `idempotency_key`."""
        return self._outcome_of("/v1/run", cell, options)

    def stream(self, cell: AnyCell, **options: Any) -> Stream:
        """As `Runtime.stream`. Each piece is proved to be in the log before it is given."""
        parsed = Cell.parse(cell)
        reply = self._ask("/v1/run", parsed, options, Prefer="respond-async")
        return Stream(_RemoteRun(self, reply.run_id, parsed, options))

    def certify(self, cell: AnyCell, **options: Any) -> Outcome:
        return self._outcome_of("/v1/certify", cell, options)

    def submit(self, cell: AnyCell, *, commit: bool = False, **options: Any) -> str:
        """Begin a run and return its id, for `outcome` and `cancel`."""
        path = "/v1/run" if commit else "/v1/certify"
        return self._ask(path, Cell.parse(cell), options, Prefer="respond-async").run_id

    def commit(self, run_id: str, *, more: int = 0) -> Outcome:
        run_id = _checked(run_id)
        reply = self._call(_StatusBody, "POST", "/v1/commit", {"run_id": run_id, "more": more})
        return self._proved(reply, run_id).outcome()

    def protocol_of(self, run_id: str) -> Protocol:
        """The protocol that a run is logged under, whether or not it has ended."""
        reply = self._call(_StatusBody, "GET", _path(run_id))
        return self._logged(reply.run_id, run_id).terms.protocol

    def outcome(self, run_id: str) -> Outcome | None:
        """None while the run goes on."""
        reply = self._call(_StatusBody, "GET", _path(run_id))
        return None if reply.status == "running" else self._proved(reply, run_id).outcome()

    def cancel(self, run_id: str) -> Outcome:
        """The outcome is an abstention, unless the run had ended."""
        return self._proved(
            self._call(_StatusBody, "POST", f"{_path(run_id)}/cancel"), run_id
        ).outcome()

    def checkpoint(self, since: str | None = None) -> str:
        """The latest checkpoint, proved to extend an earlier one if that is given."""
        key = self._verifier()
        note = self._call(Head, "GET", "/v1/checkpoint").checkpoint
        new = self._opened(note, key)
        old = new.open_earlier(f"{since.strip()}\n".encode(), key) if since else None
        if old and old.size:
            if old.size > new.size:
                raise EvidenceError("since", f"the log had {old.size} entries and has {new.size}")
            found = self._call(Consistency, "GET", f"/v1/consistency?old={old.size}&new={new.size}")
            check_consistency(old.size, new.size, found.proof, old.root, new.root)
        return note

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _outcome_of(self, path: str, given: AnyCell, options: dict[str, Any]) -> Outcome:
        cell = Cell.parse(given)
        reply = self._ask(path, cell, options)
        run = self._proved(reply, reply.run_id)
        _require_asked(run, cell, options)
        return run.outcome()

    def _ask(self, path: str, cell: Cell, options: dict[str, Any], **headers: str) -> _StatusBody:
        headers["Idempotency-Key"] = options.pop("idempotency_key", None) or secrets.token_hex(16)
        if not 0 < (options.get("deadline") or 1) < inf:  # JSON would send NaN as null
            raise BadInput("a deadline is a positive number of seconds")
        if options.get("more", 0) > MAX_MORE:
            raise BadInput(f"a daemon gives {MAX_MORE} further tokens at most")
        sent = {k: encode_action(v) if isinstance(v, Action) else v for k, v in options.items()}
        return self._call(_StatusBody, "POST", path, cell.to_dict() | sent, headers)

    def _logged(self, run_id: str, asked: str) -> StoredRun:
        if not run_id.startswith(_checked(asked)):
            raise EvidenceError("inclusion", "the proof is not of this run")
        proved = ProvedRun(run_id)
        self._extend(proved)
        return proved.so_far()

    def _extend(self, run: ProvedRun) -> list[Entry]:
        """After its first proof, the daemon waits a while for more."""
        key = self._verifier()  # before the request, since another thread may learn of a newer one
        proof = self._call(Proof, "GET", f"{_path(run.id)}/proof?step={run.steps}")
        return run.extend(proof, self._opened(proof.checkpoint, key))

    def _opened(self, note: str, key: Verifier) -> Checkpoint:
        """Once it has seen a rotation, the client believes the retired key no more."""
        checkpoint = key.open(note.encode())
        if str(self._key) in (each.old for each in checkpoint.handovers):
            self._key = checkpoint.signer(key)
        return checkpoint

    def _proved(self, reply: _StatusBody, asked: str) -> StoredRun:
        run = self._logged(reply.run_id, asked)
        if reply.status == "certified":  # another client may have been quick to commit it
            run = run.as_decided()
        if run.verdict is None or run.verdict.status != reply.status:
            raise EvidenceError("verdict", f"the log does not show the run as {reply.status}")
        return run

    def _verifier(self) -> Verifier:
        self._key = self._key or Verifier.parse(self._call(Head, "GET", "/v1/checkpoint").key)
        return self._key

    def _call(
        self,
        kind: type[T],
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
    ) -> T:
        """Every request is safe to repeat: it reads, commits, cancels or has an idempotency key."""
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json"} | (headers or {})
        gives_up = inf
        while True:
            try:
                response = self._http.request(method, path, content=content, headers=headers)
            except httpx2.HTTPError as error:
                why, pause = f"cannot reach {self._http.base_url.join(path)}: {error}", 1.0
                never_there = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
                if never_there and not self._has_connected:
                    raise Unavailable(why) from error
            else:
                if response.is_success:
                    self._has_connected = True
                    return _read(response, kind)
                why, pause = _refusal(response)
            self._has_connected = True
            gives_up = min(gives_up, time.monotonic() + self._patience)
            if time.monotonic() + pause > gives_up:
                raise Unavailable(why)
            time.sleep(pause)


class _RemoteRun:
    """A daemon's run, read through its proofs as it goes on."""

    def __init__(self, client: Client, run_id: str, cell: Cell, options: dict[str, Any]) -> None:
        self.run_id = run_id
        self._client, self._cell, self._options = client, cell, options
        self._proved = ProvedRun(run_id)
        self._reader = PieceReader(run_id, self._proved.blobs)
        self._status = "running"
        self._is_abandoned = False

    def next_pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        while not pieces and self._status in ("running", "certified"):
            if (
                self._status == "certified"
            ):  # this waits for its commit, or after a restart makes it
                body = {"run_id": self.run_id, "more": self._options.get("more", 0)}
                if not self._is_abandoned:
                    self._client._call(_StatusBody, "POST", "/v1/commit", body)
                self._status = "ended"
            is_first = not self._proved.steps
            entries = self._client._extend(self._proved)
            if entries and isinstance(entries[-1], Decision | CommitAttempt):
                self._status = entries[-1].verdict.status
            if is_first or self._status != "running":
                _require_asked(self._proved.so_far(), self._cell, self._options)
            pieces = self._reader.see(entries)
        return pieces

    def abandon(self) -> None:
        self._is_abandoned = True
        self._client._call(_StatusBody, "POST", f"{_path(self.run_id)}/cancel")

    def result(self) -> Outcome:
        return self._proved.so_far().outcome()


def _require_asked(run: StoredRun, cell: Cell, options: dict[str, Any]) -> None:
    if run.subject.policy:
        logged = run.subject.cell.messages
        takes_system = logged is not None and logged[0].role in SYSTEM_ROLES
        cell = under_policy(cell, run.subject.policy.policy, takes_system)
    if cell.sampling:
        cell = replace(cell, sampling=cell.sampling.seeded(run.subject.salt))
    action = options.get("action")
    names = {run.terms.protocol.name, run.terms.protocol.name.removesuffix("-least-energy")}
    if (
        encode(run.subject.cell) != encode(cell)
        or (action and not _has_tried_only(run, action))
        or options.get("protocol") not in (None, *names)
    ):
        raise EvidenceError("binding", "the run that was logged is not the one asked for")


def _refusal(response: httpx2.Response) -> tuple[str, float]:
    """Why the request was refused and how long to wait, if it is worth asking again."""
    is_ours = response.headers.get("Content-Type") == "application/problem+json"
    detail = _read(response, Problem).detail if is_ours else "it is not a ReplayCert daemon's reply"
    why = f"{response.url.path} answered {response.status_code}: {detail}"
    if response.status_code in TRY_AGAIN:
        pause = response.headers.get("Retry-After", "")
        return why, float(pause) if pause.isdecimal() else 1.0
    if response.is_server_error:
        raise Unavailable(why)
    raise NoSuchRun(why) if response.status_code in (404, 410) else BadInput(why)


def _read(response: httpx2.Response, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        what = f"{response.url} answered {response.status_code}, and not as ReplayCert does"
        raise Unavailable(what) from error


def _path(run_id: str) -> str:
    return f"/v1/runs/{_checked(run_id)}"


def _checked(run_id: str) -> str:
    if not isinstance(run_id, str) or not re.fullmatch("[0-9a-f]{6,32}", run_id.strip().lower()):
        raise BadInput("a run id is 6 to 32 hexadecimal digits")
    return run_id.strip().lower()


def _has_tried_only(run: StoredRun, action: Action) -> bool:
    try:
        action = action.for_ports(run.terms.abi, run.terms.model.depth)
    except BadInput:
        return False
    return all(run.action(trial) == action for trial in run.trials)
