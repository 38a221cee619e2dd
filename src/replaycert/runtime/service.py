"""A runtime for a process that lives for weeks: it checks requests early, and can reload."""

import gc

from replaycert.abi.action import Action
from replaycert.audit.ledger import Ledger
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity
from replaycert.errors import EvidenceError
from replaycert.runtime.job import Job
from replaycert.runtime.requests import Request, make_request, make_subject
from replaycert.runtime.runtime import Runtime
from replaycert.wire.v1 import PORTS

BYTES_IN_BOTH_PRECISIONS = 4 + 2
BYTES_IN_FLOAT64 = 8
ACTIVATIONS = 12
"""Roughly what a block keeps of one row for the backward pass, in widths of the residual."""
ACTION_COPIES = 6
"""Roughly how many float64 actions of a whole reply a finder and its probe keep."""


class Service(Runtime):
    _first_loaded: ModelIdentity | None = None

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
            actions = ACTION_COPIES * rule.max_tokens * PORTS * config.hidden_size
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
    ) -> Request:
        """Everything that can be refused without the weights. Any thread may call this.

        With `more`, the run is to be committed.
        """
        subject = make_subject(self._source, cell, salt)
        return make_request(
            self._source,
            subject,
            protocol,
            action=action,
            first_proposal=first_proposal,
            commits=more is not None,
            more=more or 0,
        )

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
