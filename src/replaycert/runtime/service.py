"""A runtime for a process that lives for weeks: it checks requests early, and can reload."""

import gc

import torch
from msgspec import Raw
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay
from replaycert.audit.ledger import Ledger
from replaycert.certs.cell import Cell
from replaycert.certs.chat import Conversation
from replaycert.certs.policy import under_policy
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import UNSALTED_POLICY, ModelIdentity, SaltedPolicy
from replaycert.certs.topics import require_fitted_on
from replaycert.engine.rows import Context, Rows
from replaycert.errors import BadInput, EvidenceError, StoreError, Unavailable
from replaycert.lazy import cached_property
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.runtime.final_replay import replay_stored
from replaycert.runtime.job import Job
from replaycert.runtime.requests import CheckedRequest, make_request, make_subject
from replaycert.runtime.runtime import Runtime
from replaycert.runtime.template_samples import (
    takes_system,
)
from replaycert.wire.encoding import encode
from replaycert.wire.v1 import Ids

TIMED_ROWS = 64


class RunIdTaken(Unavailable):
    """Another process on the store began a run of this id first."""


class Service(Runtime):
    _first_loaded: ModelIdentity | None = None

    @property
    def model_name(self) -> str:
        return self._source.name

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    @property
    def shared_bytes(self) -> int:
        """What the `working_bytes` of runs may come to: as much as the KV cache may hold."""
        return self._loaded.scheduler.capacity if self._loaded else 0

    @property
    def rows_a_second(self) -> float | None:
        engine = self._loaded
        return engine.scheduler.throughput.rows_a_second if engine else None

    def known_tokens(self, prompt_ids: Ids) -> int:
        """How much of a prompt is in the prefix cache."""
        engine = self._loaded
        return engine.prefixes.known(prompt_ids, torch.get_num_threads()) if engine else 0

    def cached_bytes(self) -> int:
        engine = self._loaded
        return engine.prefixes.size if engine else 0

    def clear_prefix_cache(self) -> None:
        engine = self._loaded
        if engine:
            engine.prefixes.clear()

    def make_request(
        self,
        cell: Cell,
        protocol: Protocol,
        action: Action | None = None,
        first_proposal: Action | None = None,
        salt: bytes | None = None,
        more: int | None = None,
        policy: SaltedPolicy | None = None,
        fits_window: bool = False,
    ) -> CheckedRequest:
        """Everything that can be refused without the weights. Any thread may call this.

        With `more`, the run is to be committed.
        """
        if policy:
            cell = self._under(policy.policy, cell)
        subject = make_subject(self._source, cell, salt, fits_window=fits_window)
        return make_request(
            self._source,
            replace(subject, policy=policy),
            protocol,
            action=action,
            first_proposal=first_proposal,
            commits=more is not None,
            more=more or 0,
        )

    def _under(self, policy: Policy, cell: Cell) -> Cell:
        if policy.system is None:
            return under_policy(cell, policy, takes_system=False)
        cell = under_policy(cell, policy, self._takes_system)
        raw = "" if cell.conversation else cell.prompt or ""
        for token in self._source.tokens.special_tokens_in(raw + (cell.joiner or "")):
            raise BadInput(
                f"the prompt holds the special token {token!r}, which could set aside the system "
                f"prompt of the policy {policy.name!r}. Give `messages`"
            )
        return cell

    @cached_property
    def _takes_system(self) -> bool:
        return takes_system(self.prompt_text)

    def salted(self, policy: Policy, protocol: Protocol) -> SaltedPolicy:
        """The policy as this log holds it. It is refused if no run here could keep it."""
        stored = Raw(UNSALTED_POLICY.write_oldest(policy))  # so that no later key changes its salt
        salted = SaltedPolicy(self._ledger.derive(encode(("policy", stored))), policy)
        try:
            asked = Rule(any_text=True, max_tokens=policy.rule.max_tokens)
            cell = Cell(prompt="a", rule=asked)
            self.make_request(cell, protocol, policy=salted, fits_window=True)
            if policy.topics:  # only the weights give their digest
                require_fitted_on(self._first_loaded or self._engine.identity, policy.topics)
        except BadInput as error:
            raise BadInput(f"the policy {policy.name!r} cannot be served: {error}") from error
        return salted

    def prompt_text(self, conversation: Conversation, date: str) -> str | None:
        """None unless the model's chat template prints all of it."""
        try:
            return self._source.tokens.prompt(conversation, date).text
        except BadInput:
            return None

    def begin(self, request: CheckedRequest, run_id: str, deadline: float | None) -> Job:
        try:
            return Job(self._engine, request, self._ledger, deadline, run_id)
        except StoreError as error:
            if self._ledger.store.steps(run_id):
                raise RunIdTaken(f"another daemon has begun the run {run_id}") from error
            raise

    def replay(self, run_id: str, more: int) -> FinalReplay | None:
        """The first half of `commit`. Its caller may still leave the certificate uncommitted."""
        return replay_stored(self._ledger.signed_run(run_id), self._engine_for, more)

    def reload(self) -> None:
        """Load the weights afresh. They must be the ones that were loaded first."""
        self._unload()
        gc.collect()  # or two copies would be in memory at once
        identity = self._engine.identity
        self._first_loaded = self._first_loaded or identity
        if self._first_loaded.differences(identity) or not self.recheck():
            self._unload()
            raise EvidenceError("weights", "the model's files are not those that were first loaded")
        self._time_a_pass()

    def _time_a_pass(self) -> None:
        """So that the very first requests are admitted by a measured throughput."""
        size = min(TIMED_ROWS, self._source.tokens.window or TIMED_ROWS)
        self._engine.client().run(Rows(Context("fp32"), (0,) * size, logits_from=size - 1))
