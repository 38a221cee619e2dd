"""Replies over HTTP, whole or streamed: hang-ups, keep-alives, and errors after the status."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Protocol

import msgspec
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from replaycert.certs.sent import Sent
from replaycert.daemon.bodies import as_json
from replaycert.daemon.callers import Caller
from replaycert.daemon.chat.events import ReplyEnded, ReplyEvent, WholeReply
from replaycert.daemon.chat.replies import PendingReply, ReplyService
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.problems import HttpRefusal, refusal_of
from replaycert.daemon.schema import EVENTS
from replaycert.daemon.waiting import while_connected

KEEP_ALIVE_SECONDS = 3
SHORT_DEADLINE_SECONDS = 10
"""A stream with no longer than this needs no keep-alive, so its status waits for its first text."""
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
KEEP_ALIVE = b": certifying\n\n"


class ApiWriter(Protocol):
    """One API's shapes, for one request."""

    def whole(self, replies: Sequence[WholeReply]) -> object:
        """The body of a plain reply, from each choice in order."""

    def streamed(self, choice: int, event: ReplyEvent) -> Iterable[bytes]:
        """The server-sent events for this one. Those of the last `ReplyEnded` close the stream."""

    def failed(self, refusal: HttpRefusal) -> Iterable[bytes]:
        """Those that close a stream with an error, which may come before any event."""


def server_sent(document: object, name: str | None = None) -> bytes:
    named = f"event: {name}\n".encode() if name else b""
    return named + b"data: " + msgspec.json.encode(document) + b"\n\n"


async def deliver(
    http: Request,
    replies: ReplyService,
    caller: Caller,
    request: ChatRequest,
    body_digest: bytes,
    ignored: list[str],
    key: str | None,
    writer: ApiWriter,
) -> Response:
    """Submit the request and answer it. `ignored` names its fields that have no effect."""
    sent = Sent(body_digest, "stream" if request.stream else "message")
    pending = await run_in_threadpool(replies.submit, request, sent, ignored, key, caller)
    feed = Feed(pending, outlives_client=key is not None)  # so that a retry can get the answer
    try:
        if not request.stream:
            whole = await while_connected(http, feed.gathered())
            return as_json(await run_in_threadpool(writer.whole, whole))
        is_short = replies.handler.deadline(request.deadline) <= SHORT_DEADLINE_SECONDS
        first = await while_connected(http, feed.next()) if is_short else None
    except BaseException:
        feed.close()
        raise
    return EventStream(_stream(feed, writer, first), on_end=feed.close)


class Feed:
    """The events of all of a request's choices, each with its number, as they come."""

    def __init__(self, replies: Sequence[PendingReply], outlives_client: bool) -> None:
        self._replies, self._outlives_client = replies, outlives_client
        self._queue = asyncio.Queue[tuple[int, ReplyEvent] | Exception]()
        self._tasks = [asyncio.ensure_future(self._follow(*each)) for each in enumerate(replies)]
        self.choices_open = len(replies)

    async def next(self) -> tuple[int, ReplyEvent]:
        item = await self._queue.get()
        if isinstance(item, Exception):
            raise item
        if isinstance(item[1], ReplyEnded):
            self.choices_open -= 1
        return item

    async def gathered(self) -> list[WholeReply]:
        events: list[list[ReplyEvent]] = [[] for _ in self._replies]
        while self.choices_open:
            choice, event = await self.next()
            events[choice].append(event)
        return list(map(WholeReply.of, events))

    def close(self) -> None:
        for task, reply in zip(self._tasks, self._replies, strict=True):
            task.cancel()
            if not self._outlives_client:
                reply.abandon()

    async def _follow(self, choice: int, reply: PendingReply) -> None:
        try:
            async for event in reply.events():
                self._queue.put_nowait((choice, event))
        except Exception as error:
            self._queue.put_nowait(error)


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


async def _stream(
    feed: Feed, writer: ApiWriter, first: tuple[int, ReplyEvent] | None
) -> AsyncIterator[bytes]:
    try:
        yield b"".join(writer.streamed(*first)) if first else KEEP_ALIVE
        while feed.choices_open:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    choice, event = await feed.next()
            except TimeoutError:
                yield KEEP_ALIVE
            else:
                yield b"".join(writer.streamed(choice, event))
    except Exception as error:  # the status has been sent, so the stream must carry it
        yield b"".join(writer.failed(refusal_of(error)))
