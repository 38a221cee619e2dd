"""A loaded model with its cached states. It runs executors, and knows nothing of any store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from replaycert.abi.action import Action, default_layers
from replaycert.audit.run_audit import Witness
from replaycert.certs.context import Subject, Terms
from replaycert.certs.entries import Release, Verdict
from replaycert.certs.events import Trial
from replaycert.certs.protocol import Protocol
from replaycert.engine.executor import Executor
from replaycert.engine.pair import Pair
from replaycert.engine.replay import generate
from replaycert.errors import BadInput
from replaycert.runtime.contexts import Context, Contexts
from replaycert.tiers.shadow import Shadows


class Host:
    def __init__(self, pair: Pair, cache_bytes: int) -> None:
        self.pair = pair
        self.contexts = Contexts(pair, cache_bytes)
        self.shadows = Shadows(pair)
        self._lock = threading.RLock()

    @contextmanager
    def turn(self, threads: int | None = None) -> Iterator[None]:
        """Sole use of the model, whose hooks would otherwise fire in another thread's pass."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            own = torch.get_num_threads()
            try:
                if threads not in (None, own):
                    torch.set_num_threads(threads or own)
                yield
            finally:
                self.contexts.trim()
                if torch.get_num_threads() != own:
                    torch.set_num_threads(own)

    def context(self, subject: Subject, protocol: Protocol) -> Context:
        layers = protocol.layers or default_layers(self.pair.identity.depth)
        return self.contexts.get(subject.prompt_ids, layers)

    def commit(
        self, terms: Terms, subject: Subject, witness: Witness, action: Action, more: int
    ) -> tuple[Trial, Verdict, Release | None]:
        """Repeat a certified replay, and if it holds, make the text to release."""
        with self.turn(terms.environment.threads):
            self.require_same(terms)
            state = self.context(subject, terms.protocol).state
            executor = Executor(state, subject, terms.protocol, terms.model)
            final, verdict = executor.commit(witness, action)
            if verdict.status != "committed":
                self.contexts.clear()
                return final, verdict, None
            answer = subject.target_ids
            ids = generate(state, terms.protocol.serving, answer, action, more)
            continuation = self.pair.tokens.text_after(subject.prompt_ids + answer, ids)
        return final, verdict, Release(subject.salt, subject.target, continuation, ids)

    def require_same(self, terms: Terms) -> None:
        differences = terms.model.differences(self.pair.identity)
        differences += terms.environment.differences(self.pair.environment())
        if differences:
            raise BadInput(
                f"the certificate does not hold here, and stays unspent: {'; '.join(differences)}"
            )
