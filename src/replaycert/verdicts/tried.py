"""Replays that a study makes by itself, judged by the same gates as a run's."""

import msgspec
import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import PHASES, PORTS, Action
from replaycert.audit.run_audit import check_replay
from replaycert.certs.context import Terms
from replaycert.certs.encoding import Finite, Record
from replaycert.certs.gates import Certificate, Replay, certify
from replaycert.certs.protocol import Protocol
from replaycert.verdicts.procedure import require_fit


class Tried(Record, frozen=True):
    """One intervention on one cell, alone in each precision."""

    terms: Terms
    fp32: Replay
    bf16: Replay
    size: Finite = 0.0
    """A static vector's largest norm, relative to the residual at the prompt's last token."""

    def certificate(self, protocol: Protocol, action: Action | None) -> Certificate:
        """With no action, neither `effect_peak` nor the limits of nine writes apply."""
        terms = self.terms
        require_fit(
            terms.protocol == protocol and (not action or action.hidden == terms.model.hidden)
        )
        check_replay(terms, self.fp32, reordered=True)
        check_replay(terms, self.bf16, reordered=False)
        if action is None:
            terms = replace(terms, protocol=replace(protocol, accept_unsteered=True))
        return certify(terms, action or Action(np.zeros((PHASES, PORTS, 1))), self.fp32, self.bf16)


TRIED = msgspec.msgpack.Decoder(tuple[Tried, ...])
