"""Why a reply that the masks allowed is not released."""

from typing import Literal, NamedTuple, get_args

Reason = Literal["length", "validator", "push"]
REASONS: tuple[Reason, ...] = get_args(Reason)


class Refusal(NamedTuple):
    reason: Reason
    """That of the run's abstention."""
    cause: str
    """It holds nothing of the reply, which is not released."""
