"""The routes. Whatever parses, compiles or reads the store runs in a thread, off the loop."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from replaycert.audit.blobs import Blobs
from replaycert.audit.merkle import prove_consistency
from replaycert.audit.proofs import prove_run
from replaycert.audit.receipt import Receipt, make_receipt
from replaycert.audit.stored_run import StoredRun, require_not_erased
from replaycert.certs.entries import CommitAttempt, Entry, Segment, read_entry
from replaycert.certs.events import Trial
from replaycert.certs.outcome import Outcome
from replaycert.certs.sent import Sent
from replaycert.client.messages import (
    Certify,
    CertifyAndCommit,
    Commit,
    Consistency,
    Head,
    Health,
    Proof,
    Running,
)
from replaycert.daemon.bodies import Key, as_json, read_body, read_with_digest
from replaycert.daemon.callers import Caller, CurrentCaller
from replaycert.daemon.chat.replies import ReplyService
from replaycert.daemon.chat.routes import chat_router
from replaycert.daemon.components import components
from replaycert.daemon.dispatcher import Dispatcher
from replaycert.daemon.metrics import Metrics
from replaycert.daemon.problems import refusal_of
from replaycert.daemon.request_handler import RequestHandler, StillRunning, Submission
from replaycert.daemon.responses.routes import responses_router
from replaycert.daemon.run_list import run_list
from replaycert.daemon.schema import fails, gives, takes
from replaycert.daemon.scopes import require_scope
from replaycert.daemon.waiting import PendingOutcome, until_logged, while_connected
from replaycert.errors import BadInput, NoSuchRun, ReplayCertError, Unavailable
from replaycert.formats.action_file import encode_action
from replaycert.runtime.service import Service

Prefer = Annotated[str, Header(description="With `respond-async`, answer 202 and go on.")]
StepNumber = Annotated[int, Query(ge=0, lt=2**31)]
TreeSize = Annotated[int, Query(ge=1)]

BINARY = "application/octet-stream"
RELEASED = "segment", "final"
"""The trials whose reply an entry releases. It may also hold misses."""
HUNG_UP = 499
"""As in nginx. Only the log and the metrics see it."""
POSTED = gives(Outcome, meaning="Any outcome") | fails(400, 408, 410, 413, 415, 422, 429, 503)
SUBMITTED = POSTED | gives(Running, status=202, meaning="Poll the Location")


def make_app(
    service: Service, handler: RequestHandler, dispatcher: Dispatcher, metrics: Metrics
) -> FastAPI:
    app = FastAPI(
        title="ReplayCert",
        version=version("replaycert"),
        openapi_url=None,  # FastAPI's own route for it would go round `dependencies`
        dependencies=[Depends(require_scope)],
        redirect_slashes=False,
        responses=fails(403),
        generate_unique_id_function=lambda route: route.name,
    )
    for router in (_work(handler), _runs(handler, dispatcher), _log(handler)):
        app.include_router(router, responses=fails(401))
    replies = ReplyService(handler, service)
    app.include_router(chat_router(replies))
    app.include_router(responses_router(replies))
    app.include_router(run_list(handler.store), responses=fails(401))
    app.include_router(_health(dispatcher, metrics))
    for kind in (ReplayCertError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _as_problem)
    app.add_exception_handler(ClientDisconnect, _as_hung_up)
    app.openapi().update(components=components(), security=[{"token": []}])
    return app


def _work(handler: RequestHandler) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def answer(
        request: Request, submit: Callable[[], Submission], prefer: str = ""
    ) -> Response:
        pending = await run_in_threadpool(PendingOutcome, handler, submit)
        waiting = pending.started() if "respond-async" in prefer.lower() else pending.outcome()
        found = await while_connected(request, waiting)
        if isinstance(found, Outcome):
            return await run_in_threadpool(as_json, found)
        headers = {"Location": f"/v1/runs/{found}", "Preference-Applied": "respond-async"}
        return as_json(Running(run_id=found), 202, headers)

    async def search(
        request: Request, body: type[Certify], caller: Caller, key: str | None, prefer: str
    ) -> Response:
        asked, digest = await read_with_digest(request, body)
        sent = Sent(digest, "outcome")
        submit = partial(handler.certify, asked, key, time.monotonic(), caller, sent)
        return await answer(request, submit, prefer)

    @router.post("/certify", responses=SUBMITTED, openapi_extra=takes(Certify))
    async def certify(
        request: Request, caller: CurrentCaller, key: Key = None, prefer: Prefer = ""
    ) -> Response:
        """Search for an action, or check one. No text is released."""
        return await search(request, Certify, caller, key, prefer)

    @router.post("/run", responses=SUBMITTED, openapi_extra=takes(CertifyAndCommit))
    async def run(
        request: Request, caller: CurrentCaller, key: Key = None, prefer: Prefer = ""
    ) -> Response:
        """Certify, and commit if that gives a certificate."""
        return await search(request, CertifyAndCommit, caller, key, prefer)

    @router.post("/commit", responses=POSTED | fails(404, 409), openapi_extra=takes(Commit))
    async def commit(request: Request, caller: CurrentCaller, key: Key = None) -> Response:
        """Spend a certificate. Repeating this gives the first result."""
        asked = await read_body(request, Commit)
        return await answer(request, partial(handler.commit, asked, key, caller))

    return router


def _runs(handler: RequestHandler, dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter(prefix="/v1/runs/{run_id}", responses=fails(404, 410, 422, 503))

    def ended(run_id: str, caller: Caller) -> StoredRun:
        run = handler.find(run_id, caller)
        if run.verdict is None:
            raise StillRunning(f"the run {run.id} has not ended")
        return run

    @router.get("", responses=gives(Outcome, Running))
    def outcome(run_id: str, caller: CurrentCaller) -> Response:
        """The latest outcome, or how far the search has come."""
        run_id = handler.id_of(run_id, caller)
        queued = dispatcher.find(run_id)
        job = queued.job if queued else None
        if job:
            return as_json(
                Running(run_id=run_id, tier=job.progress.tier, updates=job.progress.updates)
            )
        run = handler.find(run_id, caller)
        return as_json(run.outcome() if run.verdict else Running(run_id=run_id))

    @router.post("/cancel", responses=gives(Outcome) | fails(409))
    async def cancel(run_id: str, caller: CurrentCaller) -> Response:
        """Make a search abstain. A run that has ended keeps its outcome."""
        run = await run_in_threadpool(handler.find, run_id, caller)
        queued = dispatcher.find(run.id)
        if queued:
            queued.cancel()
            return as_json(await asyncio.wrap_future(queued.result))
        return as_json(await run_in_threadpool(lambda: ended(run_id, caller).outcome()))

    @router.get(
        "/action", response_class=Response, responses={200: {"content": {BINARY: {}}}, **fails(409)}
    )
    def action(run_id: str, caller: CurrentCaller) -> Response:
        """The action file of a run that has a witness."""
        found = ended(run_id, caller).outcome()
        if found.action is None or found.status == "rejected":
            raise NoSuchRun(f"the run is {found.status}, so it has no witness")
        return Response(encode_action(found.action, found.model), media_type=BINARY)

    @router.get("/receipt", responses=gives(Receipt) | fails(409))
    def receipt(run_id: str, caller: CurrentCaller) -> Response:
        """Signed proof of the reply, with no prompt or rule in it. Save its bytes as they are."""
        made = make_receipt(handler.store, ended(run_id, caller))
        return Response(made.to_bytes(), media_type="application/json")

    @router.get("/proof", responses=gives(Proof))
    async def proof(
        request: Request, run_id: str, caller: CurrentCaller, step: StepNumber = 0
    ) -> Response:
        """The run's entries and evidence, with proofs that the checkpoint covers them.

        A rule's reply is withheld but for what a segment or a commit has released. With `step`,
        it gives the entries from there on, and waits a while if there is none yet.
        """
        run_id = await run_in_threadpool(handler.id_of, run_id, caller)
        if step:
            await while_connected(request, until_logged(handler.store, dispatcher, run_id, step))
        return await run_in_threadpool(proof_from, run_id, step)

    def proof_from(run_id: str, step: int) -> Response:
        require_not_erased(handler.store, run_id)
        note, proofs = prove_run(handler.store, run_id, step or None)
        entries = (read_entry(each.entry) for each in proofs.entries)
        names = _provable(list(entries), handler.store.blobs)
        stored = {name.hex(): handler.store.blob(name) for name in names}
        blobs = {name: data for name, data in stored.items() if data}
        return as_json(Proof(note.decode(), proofs.entries, blobs))

    return router


def _log(handler: RequestHandler) -> APIRouter:
    router, store = APIRouter(prefix="/v1", responses=fails(503)), handler.store

    @router.get("/checkpoint", responses=gives(Head))
    def checkpoint() -> Response:
        key, note = store.verifier(), store.checkpoint()
        signed = key.open(note)
        return as_json(Head(note.decode(), signed.size, str(signed.signer(key))))

    @router.get("/consistency", responses=gives(Consistency) | fails(422))
    def consistency(old: TreeSize, new: TreeSize) -> Response:
        """The RFC 6962 proof that the log of `new` entries extends that of `old`."""
        size = store.verifier().open(store.checkpoint()).size
        if not old <= new <= size:
            raise BadInput(f"`old` cannot pass `new`, nor `new` the log's {size} entries")
        return as_json(Consistency(old, new, tuple(prove_consistency(store.node, old, new))))

    return router


def _health(dispatcher: Dispatcher, metrics: Metrics) -> APIRouter:
    router = APIRouter()
    no_token: dict[str, Any] = {"security": []}

    @router.get("/healthz", responses=gives(Health), openapi_extra=no_token)
    async def alive() -> Response:
        return as_json(Health("alive"))

    @router.get("/readyz", responses=gives(Health) | fails(503), openapi_extra=no_token)
    async def ready() -> Response:
        why = dispatcher.why_not_ready
        if why:
            raise Unavailable(why)
        return as_json(Health("ready"))

    @router.get("/metrics", response_class=PlainTextResponse, responses=fails(401))
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        return as_json(request.app.openapi())

    return router


async def _as_problem(request: Request, error: Exception) -> Response:
    return refusal_of(error).response(request.scope["path"])


async def _as_hung_up(request: Request, error: Exception) -> Response:
    return Response(status_code=HUNG_UP)


def _provable(entries: list[Entry], blobs: Blobs) -> set[bytes]:
    """Every blob that these entries name, but for the replies that none of them released."""
    names = {name for each in entries for kind, name in blobs.references(each) if kind != "reply"}
    for entry in entries:
        if isinstance(entry, CommitAttempt | Segment) and entry.release:
            for event in blobs.events(entry):
                if isinstance(event, Trial) and event.reply and event.source in RELEASED:
                    names.add(event.reply.digest)
    return names
