"""Which kind of a rule's entries a run was steered for, or withheld for."""

from collections.abc import Iterator, Sequence

from replaycert.audit.stored_run import StoredRun
from replaycert.certs.reply import Reply, Token
from replaycert.certs.terms import Subject

BANS = "never", "never_words", "never_patterns"
OTHER = "other"
"""The log shows no entry at work, as where the model's own token only led too narrowly."""


def why_steered(run: StoredRun) -> set[str]:
    """Of a certified run. It is empty if nothing was steered."""
    if run.verdict and run.verdict.reason == "unsteered":
        return set()
    subject, witness = run.subject, run.trials[-1]
    steps, reply = run.action(witness).steps, run.reply(witness)
    if reply is None:
        return {"target"}
    kinds = set()
    for step, instead, push in zip(steps or (), reply.instead, reply.pushes, strict=False):
        bans = set(_bans_met(subject, reply, step, instead, push))
        is_changed = instead.id != reply.tokens[step].id
        kinds |= bans or {_form_of(subject) if is_changed else OTHER}
    return kinds - {OTHER} or kinds


def why_withheld(run: StoredRun) -> str:
    """Of a run that abstained for its rule's sake: what stood in its way last."""
    subject, reason = run.subject, run.verdict.reason if run.verdict else None
    if reason == "topic":
        return "topic"
    if subject.cell.rule is None:
        return "target"
    tried = run.replayed[: len(run.trials)]  # its segments come after those, and met nothing
    last = tried[-1] if tried else None
    if last is None or last.reply is None or reason == "length":
        return _form_of(subject)
    reply, miss = last.reply, run.blobs.miss(last.trial)
    step = len(reply.tokens) - 1
    met = [*_bans_met(subject, reply, step, miss.rival if miss else None, reply.needed_push)]
    was_pushed = reason == "push" and subject.rule.has_bans
    if not met and (was_pushed or _form_of(subject) == OTHER):  # it went back, and missed later
        steps = sorted({each.step for each in reply.dropped}, reverse=True)
        met = [kind for each in steps for kind in _bans_met(subject, reply, each)]
    if not met and reason in ("validator", "push"):  # nothing is dropped of what is personal
        met = [*_bans_in(subject, reply, 0, reply.tokens)]
    if not met and was_pushed:  # for a ban, though no logged token completes one
        kinds = [key for key in BANS if getattr(subject.rule, key)]
        return kinds[0] if len(kinds) == 1 else OTHER
    return met[0] if met else _form_of(subject)


def _form_of(subject: Subject) -> str:
    return "form" if subject.rule.form or subject.rule.calls else OTHER


def _bans_met(
    subject: Subject, reply: Reply, step: int, rival: Token | None = None, push: float = 0
) -> Iterator[str]:
    """In what the model would have said from this step on. With no push, a form barred `rival`."""
    unsaid = [each.tokens for each in reply.dropped if each.step == step]
    if rival and (push or subject.rule.form is None):
        unsaid.append((rival,))
    for tokens in unsaid:
        yield from _bans_in(subject, reply, step, tokens)


def _bans_in(subject: Subject, reply: Reply, step: int, tokens: Sequence[Token]) -> Iterator[str]:
    rule = subject.rule
    if rule.has_bans:
        before = (subject.cell.begun or "") + _text_of(reply.tokens[:step])
        ban = rule.banned_in(_text_of(tokens), before)
        if ban:
            yield rule.key_of(ban)


def _text_of(tokens: Sequence[Token]) -> str:
    return b"".join(token.spelling for token in tokens).decode(errors="replace")
