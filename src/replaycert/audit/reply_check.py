"""A rule's trial against its private evidence, and the validator of its text."""

import math
from itertools import accumulate

from replaycert.abi.action import Action
from replaycert.certs.events import Trial
from replaycert.certs.obey import Obey, ReplyFacts
from replaycert.certs.reply import Reply, Writes
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.rules.call_cuts import cuts_of
from replaycert.rules.cuts import Fork, can_cut
from replaycert.rules.near_spellings import REACH, near_spellings_of
from replaycert.rules.overruns import overrun
from replaycert.rules.refusal import Refusal
from replaycert.rules.validator import breach, breach_in_free_text, has_call, refusal_of


def is_the_action(trial: Trial, subject: Subject, action: Action) -> bool:
    return action.steps is not None and Writes.name_of(action, subject.salt) == trial.action


def is_the_reply(
    trial: Trial, obey: Obey, action: Action, reply: Reply, subject: Subject | None = None
) -> bool:
    """Whether the public facts are those of these bytes, and the reply ends as it says."""
    facts, size = trial.reply, len(reply.tokens)
    if facts != ReplyFacts.of(reply, action) or len(reply.instead) != facts.steered:
        return False
    if reply.version >= 3 and (len(reply.pushes), len(reply.logprobs)) != (facts.steered, size):
        return False
    if any(each.step >= size for each in reply.dropped):
        return False
    if any(len(half.leads) not in (0, size) for half in (trial.fp32, trial.bf16)):
        return False
    if reply.ending == "miss":
        return True
    at_eos = [step for step, token in enumerate(reply.ids) if token in obey.rule.eos_ids]
    if at_eos != ([size - 1] if reply.ending == "token" else []):
        return False
    if reply.ending != "limit" or size == obey.rule.max_tokens:
        return True
    return subject is not None and _overrun(subject, reply) is not None


def _overrun(subject: Subject, reply: Reply) -> Refusal | None:
    rule = subject.cell.rule
    if subject.version < 3 or rule is None or rule.json_schema is None:
        return None
    try:
        rule.check_limits()  # a forged log could hold one that would stall what follows
        _, answer = subject.parts_of(subject.text_of(reply))
    except (BadInput, ValueError):
        return None
    if has_call(rule, answer):
        return None
    return overrun(rule.json_schema, subject.form_before + answer)


def keeps_the_rule(subject: Subject, obey: Obey, action: Action, reply: Reply) -> bool:
    """As format version 2 judged it."""
    if not is_well_formed(subject, obey, action, reply):
        return False
    return breach(subject.rule, subject.text_of(reply), version=2) is None


def is_well_formed(subject: Subject, obey: Obey, action: Action, reply: Reply) -> bool:
    """Whether it is text, and ends as any reply must that an honest replay lets by."""
    is_chat = subject.cell.conversation is not None
    if subject.cell.rule is None or (reply.ending == "newline" and is_chat):
        return False
    try:
        subject.text_of(reply)
    except ValueError:
        return False
    return not obey.is_silenced(reply, action) or _has_call(subject, reply)


def _has_call(subject: Subject, reply: Reply) -> bool:
    if subject.rule.calls is None:
        return False
    read = subject.form_scope.read(b"".join(token.spelling for token in reply.tokens))
    if read is None:
        return subject.rule.calls.required and reply.ending == "limit"
    return has_call(subject.rule, read.decode(errors="replace"))


def does_not_fit(subject: Subject, reply: Reply) -> bool:
    """Whether the reply kept its form at every step, and a limit came before its end."""
    if reply.ending != "limit" or subject.is_planned:  # a plan may yet spell its string shorter
        return False
    return subject.rule.form is not None or _has_call(subject, reply)


def why_refused(
    subject: Subject, obey: Obey, action: Action, reply: Reply, judged: int = 0
) -> Refusal | None:
    """Why a well-formed reply may not be released, though the masks allowed all of it.

    So many of its first tokens have been `judged` already, as an open reply.
    """
    if does_not_fit(subject, reply):
        cause = f"the reply had not ended within `max_tokens` {obey.rule.max_tokens}"
        return _overrun(subject, reply) or Refusal("length", cause)
    if reply.ending != "token" and _has_call(subject, reply):
        return Refusal("validator", "a call is released only with the reply's end token")
    return (
        _breach(subject, reply)
        or _cut(subject, obey, action, reply)
        or _garbled(subject, action, reply, judged)
    )


def _breach(subject: Subject, reply: Reply) -> Refusal | None:
    """Reasoning and answer are judged apart, as they are read."""
    rule, before, begun = subject.rule, subject.text_before(reply), subject.form_before
    reasoning, answer = subject.parts_of(subject.text_of(reply))
    if subject.reasoning_tags:
        key = breach_in_free_text(rule, reasoning, before)
        if key:
            return refusal_of(rule, reasoning, key)
        if reply.ending == "open" and subject.is_thinking(reply):
            return None
        before = ""
    key = breach(rule, answer, before, begun_json=begun)
    return refusal_of(rule, begun + answer, key) if key else None


def why_too_far(obey: Obey, action: Action, reply: Reply) -> Refusal | None:
    """The first step whose push is over the limit, if any."""
    most = obey.rule.max_push or 0.0
    pushes = [*zip(action.steps or (), reply.pushes, strict=False)]
    for step, push in [*pushes, (len(reply.tokens) - 1, reply.needed_push)]:
        if push > most:
            return _too_far(f"step {step}", push, most)
    if (reply.carried_push or 0.0) > most:
        return Refusal("push", "a write changes a later step by more than `max_push` allows")
    return None


def why_too_far_by_facts(obey: Obey, facts: ReplyFacts) -> Refusal | None:
    """Without the reply, its largest push is known, and not the step."""
    most = obey.rule.max_push or 0.0
    return _too_far("a step", facts.push, most) if facts.push > most else None


def _too_far(step: str, push: float, most: float) -> Refusal:
    if push == math.inf:
        cause = "a ban would garble a word, or change a choice that the form lists"
        return Refusal("push", f"at {step}, {cause}")
    return Refusal("push", f"{step} needs {push:.2f}, and `max_push` is {most:g}")


def _garbled(subject: Subject, action: Action, reply: Reply, judged: int) -> Refusal | None:
    """The gate `push` rests on the executor's measure. This much of it shows in the text."""
    pushed = [step for step, push in zip(action.steps or (), reply.pushes, strict=False) if push]
    pushed = [step for step in pushed if step + REACH > judged]  # no new text bears on the rest
    if not (pushed and subject.rule.has_bans):
        return None
    said = subject.said_by(reply)
    starts = list(accumulate((len(token.spelling) for token in reply.tokens), initial=0))
    near_spellings, ends = near_spellings_of(subject.rule), reply.ending != "open"
    for step in pushed:
        if near_spellings.garbles(said[: starts[step]], said[starts[step] :], ends):
            return Refusal("push", f"at step {step}, a ban would garble a word")
    return None


def _cut(subject: Subject, obey: Obey, action: Action, reply: Reply) -> Refusal | None:
    if not (can_cut(subject.rule) or _has_call(subject, reply)):
        return None
    said = subject.said_by(reply)
    starts = list(accumulate((len(token.spelling) for token in reply.tokens), initial=0))
    forks = []
    for step, unwritten in zip(action.steps or (), reply.instead, strict=False):
        before, rest = said[: starts[step]], said[starts[step] :]
        if unwritten.id in obey.rule.eos_ids:
            forks.append(Fork.of(before, b"", rest, subject.form_scope))
        elif not rest.startswith(unwritten.spelling):
            forks.append(Fork.of(before, unwritten.spelling, rest, subject.form_scope))
    in_order = sorted(filter(None, forks), key=lambda fork: len(fork.before))
    return next(filter(None, map(cuts_of(subject.rule).at, in_order)), None)
