"""Waiting for a request's outcome, whichever daemon runs it, for as long as its client does."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from replaycert.audit.piece_reader import PieceReader
from replaycert.audit.store import Store
from replaycert.certs.outcome import Outcome, Piece
from replaycert.certs.sent import Sent
from replaycert.client.messages import Certify
from replaycert.daemon.callers import Caller
from replaycert.daemon.dispatcher import Dispatcher
from replaycert.daemon.queued_request import QueuedRequest
from replaycert.daemon.request_handler import OpenElsewhere, RequestHandler, Submission
from replaycert.errors import Unavailable
from replaycert.runtime.service import RunIdTaken

T = TypeVar("T")

POLL_SECONDS = 0.2
LONG_POLL_SECONDS = 20


class PendingOutcome:
    def __init__(
        self,
        handler: RequestHandler,
        submit: Callable[[], Submission],
        work: Submission | None = None,
    ) -> None:
        """Submits the request, unless that has given `work` already, so make it in a thread.

        It is submitted again if another daemon logs its key first, or dies while running it.
        """
        self._handler, self._submit = handler, submit
        self._work = work or submit()

    @classmethod
    def together(
        cls,
        handler: RequestHandler,
        asks: Sequence[tuple[Certify, str | None]],
        arrived: float,
        caller: Caller,
        sent: Sent,
    ) -> list["PendingOutcome"]:
        """The runs of one chat request, each with its own key. All are admitted, or none is."""
        works = handler.certify_together(asks, arrived, caller, sent)
        return [
            cls(handler, partial(handler.certify, asked, key, arrived, caller, sent), work)
            for (asked, key), work in zip(asks, works, strict=True)
        ]

    async def outcome(self) -> Outcome:
        while not isinstance(self._work, Outcome):
            self._work = await self._after(self._work)
        return self._work

    async def pieces(self) -> AsyncIterator[Piece]:
        """Each from the first, as soon as the log holds it. When they end, `outcome` is ready.

        If another daemon dies with the run, the new attempt must repeat what was given already.
        """
        given: list[Piece] = []
        store = self._handler.store
        reader, place = PieceReader(self._work.run_id, store.blobs), 0
        while True:
            await self.started()
            work = self._work
            if reader.run_id != work.run_id:
                reader, place = PieceReader(work.run_id, store.blobs), 0
            news = work.news if isinstance(work, QueuedRequest) else None
            for piece in await run_in_threadpool(reader.read, store):
                if place == len(given):
                    given.append(piece)
                    yield piece
                elif piece != given[place]:
                    raise Unavailable("the run was interrupted, and began again with another reply")
                place += 1
            if isinstance(work, Outcome):
                return
            if news:
                await asyncio.wrap_future(news)
            else:
                self._work = await self._after(work)

    async def started(self) -> str | Outcome:
        """The run's id once the log has its start, or its outcome if it has ended."""
        while isinstance(self._work, QueuedRequest):
            await asyncio.wrap_future(self._work.started)
            if not self._work.result.done():
                return self._work.run_id
            self._work = await self._after(self._work)
        return self._work if isinstance(self._work, Outcome) else self._work.run_id

    def abandon(self) -> None:
        if isinstance(self._work, QueuedRequest):
            self._work.abandon()

    async def _after(self, work: QueuedRequest | OpenElsewhere) -> Submission:
        if isinstance(work, OpenElsewhere):
            await asyncio.sleep(POLL_SECONDS)
            found = await run_in_threadpool(self._handler.follow, work)
            return found or await run_in_threadpool(self._submit)
        try:
            return await asyncio.wrap_future(work.result)
        except RunIdTaken:
            return await run_in_threadpool(self._submit)


async def until_logged(store: Store, dispatcher: Dispatcher, run_id: str, step: int) -> None:
    """Wait a while for the run's entry of this step, unless none is to come."""
    queued = dispatcher.find(run_id)
    news = queued.news if queued else None
    if await run_in_threadpool(store.steps, run_id) > step:
        return
    if news:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(news), LONG_POLL_SECONDS)
    else:  # another daemon may have it
        await asyncio.sleep(POLL_SECONDS)


async def while_connected(request: Request, awaited: Awaitable[T]) -> T:
    """Raises `ClientDisconnect` if the client hangs up first. The body must have been read."""
    waiting, listening = asyncio.ensure_future(awaited), asyncio.ensure_future(_hung_up(request))
    try:
        await asyncio.wait([waiting, listening], return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            raise ClientDisconnect
        return waiting.result()
    finally:
        waiting.cancel()
        listening.cancel()


async def _hung_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
