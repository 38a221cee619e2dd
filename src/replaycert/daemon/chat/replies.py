"""The one request of both APIs: submitted, and then told as events."""

import time
from collections.abc import AsyncIterator, Iterator
from functools import partial

from fastapi.concurrency import run_in_threadpool

from replaycert.certs.outcome import Outcome
from replaycert.daemon.chat.endings import ending_of, require_answer
from replaycert.daemon.chat.events import Called, Content, Event, Opened, Said
from replaycert.daemon.chat.plain_messages import TemplateTakes
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.chat.tools import Offer
from replaycert.daemon.chat.translation import translate
from replaycert.daemon.intake import Intake
from replaycert.daemon.waiting import PendingOutcome
from replaycert.runtime.service import Service

CALL_ID_LENGTH = 9
"""Mistral's templates take no other."""


class Replies:
    def __init__(self, intake: Intake, service: Service) -> None:
        self.intake, self.model = intake, service.model_name
        self._template_takes = TemplateTakes.of(service.prompt_text)

    def submit(
        self, request: ChatRequest, ignored: list[str], key: str | None
    ) -> list["PendingReply"]:
        """One for each choice. It raises what is known at once. Call it in a thread."""
        arrived, intake = time.monotonic(), self.intake
        if request.model not in (None, self.model):
            ignored = [*ignored, "model"]
        asked, offer = translate(request, intake.policy, self._template_takes)
        run = PendingOutcome(intake, partial(intake.certify, asked, key, arrived, is_chat=True))
        return [PendingReply(intake, run, request, offer, ignored)]


class PendingReply:
    def __init__(
        self,
        intake: Intake,
        run: PendingOutcome,
        request: ChatRequest,
        offer: Offer,
        ignored: list[str],
    ) -> None:
        self._intake, self._run = intake, run
        self._request, self._offer, self._ignored = request, offer, ignored

    def abandon(self) -> None:
        self._run.abandon()

    async def events(self) -> AsyncIterator[Event]:
        """`Opened`, what the model said, and `Ended`. The log holds each before it is given."""
        outcome = await self._run.outcome()
        require_answer(outcome)
        yield await run_in_threadpool(self._opened, outcome.run_id)
        said = await run_in_threadpool(list, self._read(outcome))
        for event in said:
            yield event
        yield ending_of(outcome, said, self._intake.policy, self._ignored)

    def _opened(self, run_id: str) -> Opened:
        start = self._intake.find(run_id).start
        return Opened(run_id, start.time // 1000, start.terms.model.name)

    def _read(self, outcome: Outcome) -> Iterator[Said]:
        """Released text as events. Reasoning is split off first, and then the calls."""
        if not outcome.text:
            return
        calls = self._offer.calls_in(outcome.text, outcome.rule)
        for number, call in enumerate(calls):
            yield Called(f"{outcome.run_id[: CALL_ID_LENGTH - 3]}{number:03x}", *call)
        if not calls:
            yield Content(outcome.text)
