"""Replays that a study makes by itself, judged by the same gates as a run's."""

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.checks import check_replays
from replaycert.certs.gates import Certificate, Replay, certify
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Terms
from replaycert.verify.study_kind import require
from replaycert.wire import v1, v2, v3
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Finite


class StudyTrial(Record, frozen=True):
    """One intervention on one cell, alone in each precision."""

    terms: Terms
    fp32: Replay
    bf16: Replay
    size: Finite = 0.0
    """A static vector's largest norm, relative to the residual at the prompt's last token."""

    def certificate(self, protocol: Protocol, action: Action | None) -> Certificate:
        """With no action, neither `effect_peak` nor the limits of an action apply."""
        terms = self.terms
        require_fit(terms.protocol == protocol)
        require_fit(action is None or action.values.shape == terms.abi.shape)
        check_replays(terms, self.fp32, self.bf16)
        if action is None:
            terms = replace(terms, protocol=replace(protocol, accept_unsteered=True))
            action = Action.zero(terms.abi._replace(hidden=1))
        return certify(terms, action, self.fp32, self.bf16)


STUDY_TRIALS = Codec[tuple[StudyTrial, ...]](
    tuple[StudyTrial, ...],
    {
        1: tuple[v1.StudyTrialV1, ...],
        2: tuple[v2.StudyTrialV2, ...],
        3: tuple[v3.StudyTrialV3, ...],
    },
)


def require_fit(holds: bool) -> None:
    require(holds, "what a step found does not fit what it asked")
