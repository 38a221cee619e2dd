"""What a `chat` token is not told: the policy's text, and what the model would have said.

No message is searched for secrets. An error is given only if the request earns it with no policy,
or is of a kind that is made of names and numbers, so a new error cannot leak.
"""

from collections.abc import Callable

from msgspec.structs import replace

from replaycert.certs.outcome import Outcome
from replaycert.daemon.callers import Caller
from replaycert.daemon.chat.events import Ended
from replaycert.daemon.chat.request import BadField
from replaycert.daemon.intake import KeyConflict
from replaycert.errors import BadInput, PromptTooLong
from replaycert.rules.policy import Policy

NO_REPLY = (
    "the policy leaves no reply to this request. It may ban what the request's form or tools "
    "need, or allow too few tokens for them. A `run` token under that policy is told the cause"
)


def withheld_policy(caller: Caller) -> Policy | None:
    return caller.policy if caller.scope == "chat" else None


def error_to_tell(error: BadInput, policy: Policy, check_alone: Callable[[], None]) -> BadInput:
    """`check_alone` raises what the same request would with no policy."""
    if isinstance(error, KeyConflict | PromptTooLong):
        return error
    if isinstance(error, BadField):
        name = repr(policy.name)
        why = error.why.replace(name, "in force") if _bans_its_name(policy) else error.why
        return BadField(error.field, why)
    try:
        check_alone()
    except BadInput as own:
        return own
    return BadInput(NO_REPLY)


def outcome_to_tell(outcome: Outcome, caller: Caller) -> Outcome:
    """A refusal's cause may name a part of the policy's schema, or the tool that was called."""
    return replace(outcome, detail=None) if withheld_policy(caller) else outcome


def ending_to_tell(ended: Ended, caller: Caller) -> Ended:
    policy = withheld_policy(caller)
    if policy and _bans_its_name(policy):
        return ended._replace(receipt=replace(ended.receipt, policy=None))
    return ended


def _bans_its_name(policy: Policy) -> bool:
    """As one that is called "no Acme" does."""
    return policy.rule.banned_in(policy.name) is not None
