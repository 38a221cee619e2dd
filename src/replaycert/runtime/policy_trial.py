"""Running prompts under a draft policy, and without it, in a log that is then thrown away."""

import secrets
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from msgspec.structs import replace

from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.runtime.requests import CheckedRequest
from replaycert.runtime.service import Service
from replaycert.runtime.sizing import RunSize, in_batches
from replaycert.runtime.template_samples import (
    takes_messages,
)
from replaycert.runtime.topics import flagging

PromptStatus = Literal["kept", "steered", "withheld"]


class PromptResult(NamedTuple):
    subject: Subject
    """Of the run without the policy's rule."""
    own: str
    """What the model said there, with any reasoning."""
    topics: list[str]
    """All that flag the request."""
    outcome: Outcome
    """Under the policy."""

    @property
    def fate(self) -> PromptStatus:
        if self.outcome.text is None:
            return "withheld"
        under_policy = self.outcome.reasoning or "", self.outcome.text
        return "kept" if under_policy == self.subject.parts_of(self.own) else "steered"


class PolicyTrial:
    def __init__(self, service: Service, policy: Policy) -> None:
        self._service, self._policy = service, policy
        self._salted = service.salted(policy, service.protocol)
        self._is_stopping = threading.Event()

    @property
    def can_chat(self) -> bool:
        return takes_messages(self._service.prompt_text)

    def request(self, cell: Cell) -> CheckedRequest:
        """As the daemon would make it. It needs no weights."""
        service = self._service
        return service.make_request(
            cell, service.protocol, more=0, policy=self._salted, fits_window=True
        )

    def topics_of(self, cell: Cell) -> list[str]:
        if not self._policy.topics:
            return []
        shared = self._service.share_model()
        [topics] = flagging(shared.engine(shared.source, None), self._policy.topics, [cell])
        return [each.name for each in topics]

    def run(self, cells: Sequence[Cell]) -> Iterator[PromptResult]:
        """In order. The runs of a group share passes."""
        self._service.load()
        pairs = ((cell, self.request(cell)) for cell in cells)
        for group in in_batches(pairs, lambda pair: RunSize.of(pair[1].subject)):
            with ThreadPoolExecutor(len(group), "trial") as threads:
                try:
                    yield from threads.map(lambda pair: self._try(*pair), group)
                except BaseException:
                    self._is_stopping.set()
                    raise

    def _try(self, cell: Cell, request: CheckedRequest) -> PromptResult:
        run = self._finished(request)
        outcome = run.outcome()
        if outcome.text is None or outcome.steered or self._policy.rule.form:
            run = self._finished(self._without_policy(cell, request.subject))
        own = run.release.text if run.release else run.partial_text or ""
        return PromptResult(run.subject, own, self.topics_of(cell), outcome)

    def _without_policy(self, asked: Cell, subject: Subject) -> CheckedRequest:
        """With the same system prompt, seed and length, and any rule of the cell's own."""
        held = subject.rule
        rule = replace(
            asked.rule or Rule(any_text=True), max_tokens=held.max_tokens, stop=held.stop
        )
        return self._service.make_request(
            replace(subject.cell, rule=rule), self._service.protocol, more=0, fits_window=True
        )

    def _finished(self, request: CheckedRequest) -> StoredRun:
        job = self._service.begin(request, secrets.token_hex(16), None)
        while job.step():
            if self._is_stopping.is_set():
                job.abandon()
        return StoredRun.of(self._service.ledger.store, job.run_id)


@contextmanager
def open_trial(
    policy: Policy, model: str, revision: str | None, device: str, protocol: Protocol
) -> Iterator[PolicyTrial]:
    """Its log has a key of its own, whatever key the environment names."""
    with (
        TemporaryDirectory(prefix="replaycert-trial-") as folder,
        Service(
            model,
            revision=revision,
            device=device,
            protocol=protocol,
            store=Path(folder, "store"),
            key_file=Path(folder, "signing.key"),
        ) as service,
    ):
        yield PolicyTrial(service, policy)
