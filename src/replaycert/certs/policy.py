"""What a run must be, to be held to a policy. The daemon, the ledger and the verifier ask here."""

from typing import get_args

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.certs.chat import SYSTEM_ROLES, Effort, Message
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Utility
from replaycert.errors import BadInput
from replaycert.rules.policy import BLANK_LINE, Policy
from replaycert.rules.rule import USUAL_MAX_TOKENS
from replaycert.wire.v2 import JsonObject
from replaycert.wire.v3 import MAX_REPLY_TOKENS

EFFORTS = get_args(Effort)
"""The only texts that a template's setting may be, under a policy's system prompt."""


def under_policy(cell: Cell, policy: Policy, takes_system: bool) -> Cell:
    """A caller's cell as it is run. `takes_system` is whether the model's template has that role.

    A target is left as it is, for `require_kept` to judge.
    """
    if cell.rule:
        cell = replace(cell, rule=policy.tightened_by(cell.rule))
    elif not (cell.target or cell.candidates):
        is_limited = policy.rule.max_tokens < MAX_REPLY_TOKENS
        most = policy.rule.max_tokens if is_limited else USUAL_MAX_TOKENS
        cell = replace(cell, rule=replace(policy.rule, max_tokens=most))
    if policy.append and cell.messages:
        cell = replace(cell, messages=[_as_said(each, policy) for each in cell.messages])
    return cell if policy.system is None else _with_system(cell, policy.system, takes_system)


def _as_said(message: Message, policy: Policy) -> Message:
    """A model that finds the policy's text in its earlier turns would learn to write it too."""
    if message.role != "assistant" or not message.text:
        return message
    return replace(message, content=policy.without_appended(message.text))


def _with_system(cell: Cell, system: str, takes_system: bool) -> Cell:
    """It joins the caller's system message, since many templates take only one."""
    cell.check_prompt()  # or the policy's text would make an empty prompt pass
    if cell.subject is not None:  # or a refusal would tell the caller what the policy's text holds
        raise BadInput("a policy with a `system` prompt takes no `subject`")
    conversation = cell.conversation
    if conversation is None:
        return replace(cell, prompt=f"{system}{BLANK_LINE}{cell.prompt}")
    first, *rest = conversation.messages
    joins = first.role in SYSTEM_ROLES or (first.role == "user" and not takes_system)
    if joins and first.name is None:
        opening = [replace(first, content=BLANK_LINE.join(filter(None, [system, first.text])))]
    else:
        opening = [Message("system" if takes_system else "user", system), first]
    return replace(cell, prompt=None, messages=[*opening, *rest])


def _require_given(cell: Cell, policy: Policy) -> None:
    """That the template prints the whole message is checked where its ids are derived."""
    if policy.system is None:
        return
    opening = cell.prompt or ""
    if cell.messages:
        first = cell.messages[0]
        is_instruction = first.role in (*SYSTEM_ROLES, "user") and first.name is None
        opening = first.text if is_instruction else ""
    if not (opening + BLANK_LINE).startswith(policy.system + BLANK_LINE):
        raise BadInput(f"the prompt does not begin with the `system` of the policy {policy.name!r}")
    if why := why_settings_refused(cell.chat_template_kwargs, policy):
        raise BadInput(f"`chat_template_kwargs` {why}")


def why_settings_refused(settings: JsonObject | None, policy: Policy) -> str | None:
    if policy.system is None:
        return None
    for key, value in (settings or {}).items():
        if not (value is None or isinstance(value, int | float) or value in EFFORTS):
            return (
                f"may not set `{key}` to text, which a template could put before the system "
                f"prompt of the policy {policy.name!r}. Use a system message"
            )
    return None


def require_kept(subject: Subject, protocol: Protocol) -> None:
    """Whatever this run could release must keep its policy, if it has one."""
    if subject.policy is None:
        return
    require_whole_reply(protocol)
    policy, rule = subject.policy.policy, subject.cell.rule
    _require_given(subject.cell, policy)
    if subject.cell.sampling and subject.cell.sampling.top_logprobs:
        raise BadInput("no gate judges the tokens of `top_logprobs`, so a policy refuses it")
    if rule is not None:
        if not policy.is_kept_under(rule):
            raise BadInput(f"the rule is looser than the policy {policy.name!r}")
        return
    begun, joiner = subject.cell.begun, subject.cell.joiner
    before = "" if begun is None else begun + (" " if joiner is None else joiner)
    key = policy.breach_by_target(
        subject.target, len(subject.target_ids), protocol.limits.energy, before, subject.version
    )
    if key == "max_energy":
        raise BadInput(
            f"a target may take more energy than the policy {policy.name!r} allows. "
            "Give it as a rule, with `one_of`"
        )
    if key:
        raise BadInput(f"the target breaks `{key}` of the policy {policy.name!r}")


def require_whole_reply(protocol: Protocol) -> None:
    if not Utility.kind_of(protocol).decodes:
        raise BadInput(
            f"the protocol {protocol.name!r} selects from a list, and does not show what the "
            "model would say, so it is refused under a policy"
        )


def require_no_more(tokens: int) -> None:
    if tokens:
        raise BadInput("nothing certifies `more`, so it is refused under a policy")
