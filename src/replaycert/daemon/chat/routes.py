"""`/v1/chat/completions` and `/v1/models`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from replaycert.daemon.bodies import Key, as_json, read_body
from replaycert.daemon.chat.completion import (
    Completion,
    Exchange,
    ServedModel,
    ServedModels,
    chunks_of,
    completion_of,
)
from replaycert.daemon.chat.plain_messages import TemplateTakes
from replaycert.daemon.chat.request import ChatRequest, read_request
from replaycert.daemon.chat.translation import translate
from replaycert.daemon.intake import Intake
from replaycert.daemon.problems import refusal_of
from replaycert.daemon.schema import fails_in_chat, gives, takes
from replaycert.daemon.waiting import PendingOutcome, while_connected
from replaycert.runtime.service import Service
from replaycert.wire.v2 import JsonObject

KEEP_ALIVE_SECONDS = 3
SHORT_DEADLINE_SECONDS = 10
"""A stream with no longer than this needs no keep-alive, so its status waits for its outcome."""
EVENTS = "text/event-stream"
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[bytes], on_end: Callable[[], None]) -> None:
        """`on_end` is called however it ends. `events` may never begin, if the client is gone."""
        super().__init__(events, media_type=EVENTS, headers=UNBUFFERED)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()


def chat_router(intake: Intake, service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=fails_in_chat(401, 403))
    served = ServedModel(id=service.model_name, created=int(time.time()))
    template_takes = TemplateTakes.of(service.prompt_text)
    answers = gives(Completion)
    answers[200]["content"][EVENTS] = {}

    def begin(body: JsonObject, key: str | None) -> tuple[ChatRequest, Exchange, PendingOutcome]:
        arrived = time.monotonic()
        request, ignored = read_request(body)
        if request.model not in (None, served.id):
            ignored.append("model")
        asked, offer = translate(request, intake.policy, template_takes)
        exchange = Exchange(offer, ignored, intake.policy)
        submit = partial(intake.certify, asked, key, arrived, is_chat=True)
        return request, exchange, PendingOutcome(intake, submit)

    async def completed(pending: PendingOutcome, exchange: Exchange) -> Completion:
        """An outcome is read back from the store, so its commit is durable."""
        outcome = await pending.outcome()
        run = await run_in_threadpool(intake.find, outcome.run_id)
        return await run_in_threadpool(completion_of, outcome, run.start.time // 1000, exchange)

    @router.post(
        "/chat/completions",
        responses=answers | fails_in_chat(400, 408, 413, 429, 503),
        openapi_extra=takes(ChatRequest),
    )
    async def chat(http: Request, key: Key = None) -> Response:
        """Certify a reply, commit it, and give it as the OpenAI API would."""
        body = await read_body(http, dict[str, Any])
        request, exchange, pending = await run_in_threadpool(begin, body, key)
        completing = asyncio.ensure_future(completed(pending, exchange))

        def stop_waiting() -> None:
            completing.cancel()
            if key is None:  # with a key, a retry can still get the answer
                pending.abandon()

        if not request.stream or intake.deadline(request.deadline) <= SHORT_DEADLINE_SECONDS:
            try:
                completion = await while_connected(http, completing)
            finally:
                stop_waiting()
            if not request.stream:
                return as_json(completion)
        usage_apart = bool(request.stream_options.include_usage)
        return EventStream(_events(completing, usage_apart), on_end=stop_waiting)

    @router.get("/models", responses=gives(ServedModels))
    async def models() -> Response:
        return as_json(ServedModels(data=[served]))

    @router.get("/models/{name:path}", responses=gives(ServedModel) | fails_in_chat(404))
    async def model(name: str) -> Response:
        if name != served.id:
            raise HTTPException(404, f"the only model here is {served.id}")
        return as_json(served)

    return router


async def _events(
    completing: asyncio.Future[Completion], usage_apart: bool
) -> AsyncIterator[bytes]:
    while not completing.done():
        yield b": certifying\n\n"
        await asyncio.wait([completing], timeout=KEEP_ALIVE_SECONDS)
    try:
        documents: list[Any] = chunks_of(completing.result(), usage_apart)
    except Exception as error:  # the status has been sent, so the stream must carry it
        documents = [refusal_of(error).in_chat()]
    for document in documents:
        yield b"data: " + msgspec.json.encode(document) + b"\n\n"
    yield b"data: [DONE]\n\n"
