"""A loaded model with its cached states. It knows nothing of any store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import torch

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay, released_text
from replaycert.audit.run_audit import Certified, audit_commit
from replaycert.certs.entries import Release
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject, Terms
from replaycert.engine.executor import Executor
from replaycert.engine.loading.memory import is_out_of_memory
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.pacing import InHand, Paced, in_slices
from replaycert.engine.replay import generating
from replaycert.engine.reply.grammar import LOOSE_MASKS, MASKS
from replaycert.errors import BadInput, OutOfMemory
from replaycert.runtime.state_cache import CachedState, StateCache
from replaycert.tiers.probe_models import make_probe_models

UNSPENT = "the commit was not made, and the certificate stays unspent"


class ModelRunner:
    def __init__(self, pair: ModelPair, cache_bytes: int, slice_seconds: float = inf) -> None:
        """Long work gives the model up at its first pause after `slice_seconds`."""
        self.slice_seconds = slice_seconds
        self.pair = pair
        self.states = StateCache(pair, cache_bytes)
        self.probe_models = make_probe_models(pair)
        self._lock = threading.RLock()

    @contextmanager
    def turn(self, threads: int = 0) -> Iterator[None]:
        """Sole use of the model, whose hooks would otherwise fire in another thread's pass.

        `threads` is a run's own count. A portable run has none.
        """
        with self._lock, torch.inference_mode(False), torch.no_grad():
            own = torch.get_num_threads()
            try:
                if threads not in (0, own):
                    torch.set_num_threads(threads)
                yield
            finally:
                self.states.trim()
                if torch.get_num_threads() != own:
                    torch.set_num_threads(own)

    @contextmanager
    def refusing_without_memory(self, what: str) -> Iterator[None]:
        """For work that cannot abstain. `what` says how things then stand."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.states.clear()
            raise OutOfMemory(f"there was not enough memory: {what}") from error

    def rehashed(self) -> tuple[bytes, bytes]:
        """The digest of the weights in memory as they were loaded, and as they are now."""
        with self.turn():
            return self.pair.rehashed()

    def cached_state(self, subject: Subject, protocol: Protocol) -> CachedState:
        model = self.pair.identity
        return self.states.get(subject.prompt_ids, protocol.abi(model.depth, model.hidden))

    def final_replay(
        self, terms: Terms, subject: Subject, certified: Certified, witness: Action, more: int
    ) -> Paced[FinalReplay]:
        """Repeat a certified replay, and if it holds, generate `more` tokens after the answer."""
        work = self._repeat(terms, subject, certified, witness, more)
        in_hand = InHand(in_slices(self.slice_seconds, work))
        while True:
            with self.turn(terms.environment.threads), self.refusing_without_memory(UNSPENT):
                if not in_hand.go_on():
                    return in_hand.result
            yield

    def _repeat(
        self, terms: Terms, subject: Subject, certified: Certified, witness: Action, more: int
    ) -> Paced[FinalReplay]:
        self._require_same(terms)
        state = self.cached_state(subject, terms.protocol).state
        executor = Executor(state, subject, terms.protocol, terms.model)
        trial = yield from executor.repeat(witness, certified)
        if audit_commit(certified, trial).status != "committed":
            self.states.clear()
            return FinalReplay(trial, None)
        text = released_text(certified, subject)
        if subject.cell.rule is not None:
            return FinalReplay(trial, Release(subject.salt, text, "", ()))
        answer = subject.target_ids
        ids = yield from generating(state, terms.protocol.serving, answer, witness, more)
        before = subject.prompt_ids + answer
        continuation = self.pair.tokens.text_after(before, ids)
        return FinalReplay(trial, Release(subject.salt, text, continuation, ids))

    def _require_same(self, terms: Terms) -> None:
        differences = terms.model.differences(self.pair.identity)
        differences += terms.environment.differences(self.pair.environment())
        if terms.rule and terms.rule.masks not in (MASKS, LOOSE_MASKS):
            differences.append(f"masks were from {terms.rule.masks} and are from {MASKS}")
        if differences:
            raise BadInput(
                f"the certificate does not hold here, and stays unspent: {'; '.join(differences)}"
            )
