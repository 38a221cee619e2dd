"""`/v1/responses`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from replaycert.daemon.bodies import Key, read_with_digest
from replaycert.daemon.callers import CurrentCaller
from replaycert.daemon.chat.delivery import deliver
from replaycert.daemon.chat.replies import ReplyService
from replaycert.daemon.problems import BadField
from replaycert.daemon.responses.output import ModelResponse
from replaycert.daemon.responses.request import (
    ResponseRequest,
    names_of_this_route,
    read_response_request,
)
from replaycert.daemon.responses.writer import ResponseWriter
from replaycert.daemon.schema import answers_in_chat, fails_in_chat, takes

NOT_STORED = "names a response, and none is stored. Its evidence is at /v1/runs/ID"


def responses_router(replies: ReplyService) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=fails_in_chat(401, 403))

    @router.post(
        "/responses",
        responses=answers_in_chat(ModelResponse),
        openapi_extra=takes(ResponseRequest),
    )
    async def respond(http: Request, caller: CurrentCaller, key: Key = None) -> Response:
        """Certify a reply, commit it, and give it as OpenAI's Responses API would."""
        body, digest = await read_with_digest(http, dict[str, Any])
        asked = await run_in_threadpool(read_response_request, body)
        writer = ResponseWriter(asked)
        with names_of_this_route():
            return await deliver(
                http, replies, caller, asked.chat, digest, asked.ignored, key, writer
            )

    @router.api_route("/responses/{rest:path}", methods=["GET", "DELETE"], include_in_schema=False)
    async def stored() -> Response:
        raise BadField("response_id", NOT_STORED)

    return router
