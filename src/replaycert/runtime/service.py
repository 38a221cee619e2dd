"""A runtime for a process that lives for weeks: it checks requests early, and can reload."""

import gc

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.ledger import Ledger
from replaycert.certs.cell import Cell
from replaycert.certs.chat import Conversation
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity, SaltedPolicy
from replaycert.engine.pacing import InHand
from replaycert.errors import BadInput, EvidenceError
from replaycert.rules.policy import Policy
from replaycert.runtime.job import Job
from replaycert.runtime.requests import Request, make_request, make_subject, today
from replaycert.runtime.runtime import Runtime
from replaycert.wire.encoding import encode
from replaycert.wire.v1 import PORTS

SLICE_SECONDS = 0.05
BYTES_IN_BOTH_PRECISIONS = 4 + 2
BYTES_IN_FLOAT64 = 8
ACTIVATIONS = 12
"""Roughly what a block keeps of one row for the backward pass, in widths of the residual."""
ACTION_COPIES = 6
"""Roughly how many float64 actions of a whole reply a finder and its probe keep."""


class Service(Runtime):
    _first_loaded: ModelIdentity | None = None
    _slice_seconds = SLICE_SECONDS

    @property
    def model_name(self) -> str:
        return self._source.name

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    @property
    def cache_bytes(self) -> int:
        return self._cache_bytes

    def cached_bytes(self) -> int:
        return self._loaded.states.size if self._loaded else 0

    def working_bytes(self, request: Request) -> int:
        """About what a search holds between its steps: its snapshots, and its probe's graphs."""
        config = self._source.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        depth, subject = config.num_hidden_layers, request.subject
        past_of_a_token = depth * 2 * heads * width
        snapshots, rule = len(subject.prompt_ids) * past_of_a_token, subject.cell.rule
        if rule is not None:  # no graph outlives its step, but the reply's past and writes do
            pasts = 2 * snapshots + rule.max_tokens * past_of_a_token
            steered = 0 if rule.any_text else rule.max_tokens
            actions = ACTION_COPIES * steered * PORTS * config.hidden_size
            return int(pasts * BYTES_IN_BOTH_PRECISIONS + actions * BYTES_IN_FLOAT64)
        graphs = subject.rows * (2 * config.vocab_size + depth * ACTIVATIONS * config.hidden_size)
        return int((2 * snapshots + graphs) * BYTES_IN_BOTH_PRECISIONS)  # a graph copies the past

    def make_request(
        self,
        cell: Cell,
        protocol: Protocol,
        action: Action | None = None,
        first_proposal: Action | None = None,
        salt: bytes | None = None,
        more: int | None = None,
        policy: SaltedPolicy | None = None,
    ) -> Request:
        """Everything that can be refused without the weights. Any thread may call this.

        With `more`, the run is to be committed.
        """
        subject = replace(make_subject(self._source, cell, salt), policy=policy)
        return make_request(
            self._source,
            subject,
            protocol,
            action=action,
            first_proposal=first_proposal,
            commits=more is not None,
            more=more or 0,
        )

    def salted(self, policy: Policy, protocol: Protocol) -> SaltedPolicy:
        """The policy as this log holds it. It is refused if no run here could keep it."""
        salted = SaltedPolicy(self._ledger.derive(encode(("policy", policy))), policy)
        try:
            cell = self.fitted(Cell(prompt="a", rule=policy.rule))
            self.make_request(cell, protocol, policy=salted)
        except BadInput as error:
            raise BadInput(f"the policy {policy.name!r} cannot be served: {error}") from error
        return salted

    def fitted(self, cell: Cell) -> Cell:
        """With no more `max_tokens` than its prompt leaves room for."""
        cell, tokens = Cell.parse(cell), self._source.tokens
        if cell.rule is None:
            return cell
        prompt = tokens.prompt(cell.conversation or cell.prompt or "", today(), cell.joiner)
        most = min(cell.rule.max_tokens, tokens.window - len(prompt.ids))
        return replace(cell, rule=replace(cell.rule, max_tokens=most))

    def can_prompt_with(self, conversation: Conversation) -> bool:
        """Whether the model's chat template prints all of it."""
        try:
            self._source.tokens.prompt(conversation, today())
        except BadInput:
            return False
        return True

    def committing(self, run_id: str, more: int) -> InHand[Outcome]:
        """`commit`, for the caller to take on a slice at a time."""
        return InHand(self._committing(run_id, more))

    def begin(self, request: Request, run_id: str, deadline: float) -> Job:
        return Job(self._runner, request, self._ledger, deadline, run_id)

    def reload(self) -> None:
        """Load the weights afresh. They must be the ones that were loaded first."""
        self._loaded = self._for_commits = None
        gc.collect()  # or two copies would be in memory at once
        identity = self._runner.pair.identity
        self._first_loaded = self._first_loaded or identity
        if self._first_loaded.differences(identity) or not self.recheck():
            self._loaded = None
            raise EvidenceError("weights", "the model's files are not those that were first loaded")
