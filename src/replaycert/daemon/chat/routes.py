"""`/v1/chat/completions` and `/v1/models`."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from replaycert.certs.outcome import Outcome
from replaycert.daemon.bodies import Key, as_json, read_body
from replaycert.daemon.chat.completion import (
    Completion,
    Exchange,
    ServedModel,
    ServedModels,
    chunks_of,
    completion_of,
)
from replaycert.daemon.chat.plain_messages import (
    SAMPLE_WITH_SYSTEM,
    SAMPLE_WITH_TOOLS,
    TemplateTakes,
)
from replaycert.daemon.chat.request import ChatRequest, read_request
from replaycert.daemon.chat.translation import translate
from replaycert.daemon.intake import Intake
from replaycert.daemon.problems import refusal_of
from replaycert.daemon.queued_request import QueuedRequest
from replaycert.daemon.schema import fails_in_chat, gives, takes
from replaycert.runtime.service import Service
from replaycert.wire.v2 import JsonObject

KEEP_ALIVE_SECONDS = 3
EVENTS = "text/event-stream"
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Work = QueuedRequest | Outcome


def chat_router(intake: Intake, service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=fails_in_chat(401, 403))
    served = ServedModel(id=service.model_name, created=int(time.time()))
    template_takes = TemplateTakes(
        tools=service.can_prompt_with(SAMPLE_WITH_TOOLS),
        system=service.can_prompt_with(SAMPLE_WITH_SYSTEM),
    )
    answers = gives(Completion)
    answers[200]["content"][EVENTS] = {}

    def begin(body: JsonObject, key: str | None) -> tuple[ChatRequest, Exchange, Work]:
        request, ignored = read_request(body)
        if request.model not in (None, served.id):
            ignored.append("model")
        asked, offer = translate(request, intake.policy, template_takes)
        exchange = Exchange(offer, ignored, intake.policy)
        return request, exchange, intake.certify(asked, key, is_chat=True)

    async def completed(work: Work, exchange: Exchange) -> Completion:
        """An outcome is read back from the store, so its commit is durable."""
        outcome = work if isinstance(work, Outcome) else await asyncio.wrap_future(work.result)
        run = await run_in_threadpool(intake.find, outcome.run_id)
        return await run_in_threadpool(completion_of, outcome, run.start.time // 1000, exchange)

    @router.post(
        "/chat/completions",
        responses=answers | fails_in_chat(400, 408, 409, 413, 429, 503),
        openapi_extra=takes(ChatRequest),
    )
    async def chat(http: Request, key: Key = None) -> Response:
        """Certify a reply, commit it, and give it as the OpenAI API would."""
        body = await read_body(http, dict[str, Any])
        request, exchange, work = await run_in_threadpool(begin, body, key)
        if not request.stream:
            return as_json(await completed(work, exchange))
        usage_apart = bool(request.stream_options.include_usage)
        events = _events(
            work, partial(completed, work, exchange), usage_apart, may_be_retried=key is not None
        )
        return StreamingResponse(events, media_type=EVENTS, headers=UNBUFFERED)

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
    work: Work,
    completed: Callable[[], Awaitable[Completion]],
    usage_apart: bool,
    may_be_retried: bool,
) -> AsyncIterator[bytes]:
    completing = asyncio.ensure_future(completed())
    try:
        while not completing.done():
            yield b": certifying\n\n"
            await asyncio.wait([completing], timeout=KEEP_ALIVE_SECONDS)
    finally:
        has_hung_up = completing.cancel()
        if has_hung_up and isinstance(work, QueuedRequest) and not may_be_retried:
            work.is_cancelled = True
    try:
        documents: list[Any] = chunks_of(completing.result(), usage_apart)
    except Exception as error:  # the status has been sent, so the stream must carry it
        documents = [refusal_of(error).in_chat()]
    for document in documents:
        yield b"data: " + msgspec.json.encode(document) + b"\n\n"
    yield b"data: [DONE]\n\n"
