"""`/v1/chat/completions` and `/v1/models`."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from replaycert.daemon.bodies import Key, as_json, read_with_digest
from replaycert.daemon.callers import CurrentCaller
from replaycert.daemon.chat.completion import (
    Completion,
    CompletionWriter,
    ServedModel,
    ServedModels,
)
from replaycert.daemon.chat.delivery import deliver
from replaycert.daemon.chat.replies import ReplyService
from replaycert.daemon.chat.request import ChatRequest, read_request
from replaycert.daemon.schema import answers_in_chat, fails_in_chat, gives, takes


def chat_router(replies: ReplyService) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=fails_in_chat(401, 403))
    served = ServedModel(id=replies.model, created=int(time.time()))

    @router.post(
        "/chat/completions",
        responses=answers_in_chat(Completion),
        openapi_extra=takes(ChatRequest),
    )
    async def chat(http: Request, caller: CurrentCaller, key: Key = None) -> Response:
        """Certify a reply, commit it, and give it as the OpenAI API would."""
        body, digest = await read_with_digest(http, dict[str, Any])
        request, ignored = await run_in_threadpool(read_request, body)
        return await deliver(
            http, replies, caller, request, digest, ignored, key, CompletionWriter(request)
        )

    @router.get("/models", responses=gives(ServedModels))
    async def models() -> Response:
        return as_json(ServedModels(data=[served]))

    @router.get("/models/{name:path}", responses=gives(ServedModel) | fails_in_chat(404))
    async def model(name: str) -> Response:
        if name != served.id:
            raise HTTPException(404, f"the only model here is {served.id}")
        return as_json(served)

    return router
