"""The one request of both APIs: submitted, and then told as events."""

import re
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate

from fastapi.concurrency import run_in_threadpool
from msgspec.structs import replace

from replaycert.certs.outcome import Outcome, Piece
from replaycert.certs.sent import Sent
from replaycert.client.messages import CertifyAndCommit
from replaycert.daemon.callers import Caller
from replaycert.daemon.chat.endings import ending_of, require_answer
from replaycert.daemon.chat.events import (
    CallDelta,
    ContentDelta,
    Logprob,
    ReasoningDelta,
    ReplyDelta,
    ReplyEvent,
    ReplyOpened,
)
from replaycert.daemon.chat.logprobs import logprobs_in
from replaycert.daemon.chat.plain_messages import TemplateTakes
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.chat.translation import translate
from replaycert.daemon.chat.withholding import (
    ending_to_tell,
    error_to_tell,
    is_withheld_from,
    outcome_to_tell,
)
from replaycert.daemon.problems import BadField
from replaycert.daemon.request_handler import RequestHandler
from replaycert.daemon.waiting import PendingOutcome
from replaycert.errors import BadInput
from replaycert.rules.call_splitter import CallSplitter
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.runtime.service import Service

NEVER_WORDS = re.compile(r"(`never` and )?`(\$\.rule\.)?never_words")
CALL_ID_LENGTH = 9
"""Mistral's templates take no other."""


class ReplyService:
    def __init__(self, handler: RequestHandler, service: Service) -> None:
        self.handler, self.model = handler, service.model_name
        self._template_takes = TemplateTakes.of(service.prompt_text)

    def submit(
        self, request: ChatRequest, sent: Sent, ignored: list[str], key: str | None, caller: Caller
    ) -> list["PendingReply"]:
        """One for each choice. It raises what is known at once. Call it in a thread."""
        arrived, handler = time.monotonic(), self.handler
        ignored = [*ignored, *request.unused_sampling]
        if request.reasoning_effort not in (None, "none") and not self._template_takes.thinking:
            ignored.append("reasoning_effort")
        if request.model not in (None, self.model):
            ignored.append("model")
        if request.n > handler.queue:
            raise BadField("n", f"is at most {handler.queue} here, which is the daemon's --queue")
        try:
            asked = translate(request, caller.policy, self._template_takes)
            runs = self._submit_each(asked, request.n, key, arrived, caller, sent)
        except BadInput as error:
            if is_withheld_from(caller):
                raise error_to_tell(error, caller, lambda: self._check_alone(request)) from None
            if _is_about_bad_words(str(error), caller.policy):
                raise BadInput(NEVER_WORDS.sub("`bad_words", str(error))) from error
            raise
        return [PendingReply(handler, caller, run, request, asked.rule, ignored) for run in runs]

    def _check_alone(self, request: ChatRequest) -> None:
        self.handler.check_chat(
            translate(request, None, self._template_takes), Caller(scope="chat")
        )

    def _submit_each(
        self,
        asked: CertifyAndCommit,
        count: int,
        key: str | None,
        arrived: float,
        caller: Caller,
        sent: Sent,
    ) -> list[PendingOutcome]:
        handler, sampling = self.handler, asked.sampling
        sampling = sampling and handler.seeded(sampling, key, caller)
        asks = []
        for choice in range(count):
            one = replace(asked, sampling=sampling and replace(sampling, choice=choice))
            # No header holds a newline, so no client's key is that of another's choice.
            asks.append((one, f"{key}\n{choice}" if key is not None and choice else key))
        return PendingOutcome.together(handler, asks, arrived, caller, sent)


def _is_about_bad_words(message: str, policy: Policy | None) -> bool:
    """The rule holds them as `never_words`, beside any of the policy's."""
    is_policys = policy and any(f"bans {word!r}" in message for word in policy.rule.never_words)
    return bool(NEVER_WORDS.search(message)) and not is_policys


class PendingReply:
    def __init__(
        self,
        handler: RequestHandler,
        caller: Caller,
        run: PendingOutcome,
        request: ChatRequest,
        rule: Rule | None,
        ignored: list[str],
    ) -> None:
        self._handler, self._caller, self._run = handler, caller, run
        self._request, self._ignored = request, ignored
        self._splitter = CallSplitter(rule)
        self._calls = 0

    def abandon(self) -> None:
        self._run.abandon()

    async def events(self) -> AsyncIterator[ReplyEvent]:
        """`ReplyOpened`, what the model said, and `Ended`. The log holds each before it is given.

        Unless it is streamed, nothing that the model said is given if its run does not commit.
        """
        opened, tokens = None, 0
        given: list[ReplyDelta] = []
        waiting: list[ReplyDelta] = []
        spellings: list[bytes] = []
        async for piece in self._run.pieces():
            opened = opened or await self._opened()
            waiting += await run_in_threadpool(self._said_in, piece)
            spellings += [token.spelling for token in piece.tokens]
            if self._request.stream:
                tokens += len(piece.tokens)
                for event in [opened, *waiting] if waiting and not given else waiting:
                    yield event
                given, waiting = given + waiting, []
        outcome = outcome_to_tell(await self._run.outcome(), self._caller)
        require_answer(outcome)
        if not given:
            yield opened or await self._opened()
        if outcome.text is not None:
            waiting += await run_in_threadpool(self._said_at_end, outcome)
            for event in waiting:
                yield event
            given, tokens = given + waiting, len(outcome.reply_ids or ())
        ended = ending_of(outcome, given, tokens, self._caller.policy, self._ignored)
        if any(isinstance(each, ReasoningDelta) for each in given):
            count = await run_in_threadpool(self._reasoning_tokens, outcome.run_id, spellings)
            ended = ended._replace(reasoning_tokens=count)
        yield ending_to_tell(ended, self._caller)

    def _reasoning_tokens(self, run_id: str, spellings: list[bytes]) -> int:
        reasoning_tags = self._handler.find(run_id, self._caller).subject.reasoning_tags
        start = reasoning_tags.answer_start(b"".join(spellings)) if reasoning_tags else 0
        if start is None:
            return len(spellings)
        return bisect_right(list(accumulate(map(len, spellings))), start)

    async def _opened(self) -> ReplyOpened:
        started = await self._run.started()
        run_id = started.run_id if isinstance(started, Outcome) else started
        start = (await run_in_threadpool(self._handler.find, run_id, self._caller)).start
        return ReplyOpened(run_id, start.time // 1000, start.terms.model.name)

    def _said_in(self, piece: Piece) -> list[ReplyDelta]:
        said: list[ReplyDelta] = [ReasoningDelta(piece.reasoning)] if piece.reasoning else []
        said += self._read(piece.text)
        if not self._request.logprobs:
            return said
        policy = self._caller.policy
        stops = [*self._request.stops, *(policy.rule.stop if policy else ())]
        return _with_logprobs(said, logprobs_in(piece, stops))

    def _read(self, text: str) -> Iterator[ReplyDelta]:
        """The answer's released text as events."""
        if content := self._splitter.add(text):
            yield ContentDelta(content)

    def _said_at_end(self, outcome: Outcome) -> list[ReplyDelta]:
        """What `_read` held back, once the run has committed."""
        rest, calls = self._splitter.end()
        called = [self._called(outcome.run_id, *call) for call in calls]
        return [ContentDelta(rest), *called] if rest else [*called]

    def _called(self, run_id: str, name: str, arguments: str) -> CallDelta:
        self._calls += 1
        return CallDelta(f"{run_id[: CALL_ID_LENGTH - 3]}{self._calls - 1:03x}", name, arguments)


def _with_logprobs(said: list[ReplyDelta], logprobs: list[Logprob]) -> list[ReplyDelta]:
    if said and isinstance(said[-1], ContentDelta):
        return [*said[:-1], ContentDelta(said[-1].text, logprobs)]
    return [*said, ContentDelta("", logprobs)] if logprobs else said
