"""What a `chat` token is not told: the policy's text, and what the model would have said.

No message is searched for secrets. An error is given only if the request earns it with no policy,
or is of a kind that is made of names and numbers, so a new error cannot leak.
"""

from collections.abc import Callable

from msgspec.structs import replace

from replaycert.certs.outcome import Outcome
from replaycert.daemon.callers import Caller
from replaycert.daemon.chat.events import ReplyEnded
from replaycert.daemon.problems import BadField
from replaycert.daemon.request_handler import KeyConflict
from replaycert.errors import BadInput, PromptTooLong

NO_REPLY = (
    "the policy leaves no reply to this request. It may ban what the request's form or tools "
    "need, or allow too few tokens for them. A `run` token under that policy is told the cause"
)


def is_withheld_from(caller: Caller) -> bool:
    return caller.scope == "chat" and caller.policy is not None


def error_to_tell(error: BadInput, caller: Caller, check_alone: Callable[[], None]) -> BadInput:
    """`check_alone` raises what the same request would with no policy."""
    if isinstance(error, KeyConflict | PromptTooLong):
        return error
    if isinstance(error, BadField):
        if caller.policy and caller.policy_bans_its_name:
            return BadField(error.field, error.why.replace(repr(caller.policy.name), "in force"))
        return error
    try:
        check_alone()
    except BadInput as own:
        return own
    return BadInput(NO_REPLY)


def outcome_to_tell(outcome: Outcome, caller: Caller) -> Outcome:
    """A refusal's cause may name a part of the policy's schema, or the tool that was called."""
    return replace(outcome, detail=None) if is_withheld_from(caller) else outcome


def ending_to_tell(ended: ReplyEnded, caller: Caller) -> ReplyEnded:
    if is_withheld_from(caller) and caller.policy_bans_its_name:
        return ended._replace(provenance=replace(ended.provenance, policy=None))
    return ended
