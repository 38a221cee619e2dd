"""A rule's trial against its private evidence, and the validator of its text."""

from replaycert.abi.action import Action
from replaycert.certs.events import Trial
from replaycert.certs.obey import Obey, ReplyFacts
from replaycert.certs.reply import Reply, Writes
from replaycert.certs.terms import Subject
from replaycert.rules.validator import breach


def is_the_action(trial: Trial, subject: Subject, action: Action) -> bool:
    return action.steps is not None and Writes.name_of(action, subject.salt) == trial.action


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
    return reply.ending != "limit" or size == obey.rule.max_tokens


def keeps_the_rule(subject: Subject, obey: Obey, action: Action, reply: Reply) -> bool:
    rule = subject.cell.rule
    if rule is None or (reply.ending == "newline" and subject.cell.conversation is not None):
        return False
    if obey.is_silenced(reply, action):
        return False
    try:
        return breach(rule, subject.text_of(reply)) is None
    except ValueError:
        return False
