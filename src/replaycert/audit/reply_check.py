"""A rule's trial against its private evidence, and the validator of its text."""

from replaycert.abi.action import Action
from replaycert.certs.events import Trial
from replaycert.certs.obey import Obey, ReplyFacts
from replaycert.certs.reply import Reply, Writes
from replaycert.certs.terms import Subject
from replaycert.rules.validator import breach
from replaycert.wire.encoding import digest


def is_the_action(trial: Trial, subject: Subject, action: Action) -> bool:
    named = digest("writes", Writes.blob_of(action, subject.salt))
    return action.steps is not None and named == trial.action


def is_the_reply(trial: Trial, obey: Obey, action: Action, reply: Reply) -> bool:
    """Whether the public facts are those of these bytes, and the reply ends as it says."""
    facts, size = trial.reply, len(reply.tokens)
    if facts != ReplyFacts.of(reply, action) or len(reply.instead) != facts.steered:
        return False
    if any(len(half.leads) not in (0, size) for half in (trial.fp32, trial.bf16)):
        return False
    if reply.ending == "miss":
        return True
    at_ends = [step for step, token in enumerate(reply.ids) if token in obey.rule.ends]
    if at_ends != ([size - 1] if reply.ending == "token" else []):
        return False
    return size == obey.rule.max_tokens if reply.ending == "limit" else size > 0


def keeps_the_rule(subject: Subject, obey: Obey, action: Action, reply: Reply) -> bool:
    rule = subject.cell.rule
    if rule is None or (reply.ending == "newline" and subject.cell.conversation is not None):
        return False
    if obey.rule.may_be_cut and was_steered_to_its_end(obey, action, reply):
        return False
    try:
        return breach(rule, reply.text(subject.joiner)) is None
    except ValueError:
        return False


def was_steered_to_its_end(obey: Obey, action: Action, reply: Reply) -> bool:
    """Saying nothing more keeps any `never`, and is not how one is to be met."""
    if reply.ending != "token" or len(reply.tokens) - 1 not in (action.steps or ()):
        return False
    return reply.instead[-1].id not in obey.rule.ends
