"""Records of a run under a rule that never touched a model. Each word is a token."""

import numpy as np
from msgspec.structs import replace

from replaycert import Action, Cell
from replaycert.certs.events import Admitted, Logged, Trial
from replaycert.certs.gates import Replay
from replaycert.certs.obey import ReplyFacts, RuleTerms
from replaycert.certs.reply import Reply, Token
from tests import records
from tests.records import CLEAN

END = Token(1, b"")
MAX_TOKENS = 8
MAX_ENERGY = 0.003
"""Two steps' writes are within it, and three are not."""


class Script:
    """Makes the events of one run."""

    def __init__(self, **rule):
        limits = {"max_tokens": MAX_TOKENS, "max_energy": MAX_ENERGY}
        cell = Cell.parse({"prompt": "p", "rule": limits | (rule or {"never": ["red dog"]})})
        may_be_cut, max_push = cell.rule.form is None, cell.rule.most_push
        public = RuleTerms("masks", (END.id,), MAX_TOKENS, MAX_ENERGY, may_be_cut, max_push)
        self.subject = replace(records.SUBJECT, cell=cell, candidate_ids=())
        self.terms = replace(records.TERMS, subject=self.subject.digest, shape=None, rule=public)

    def restored(self):
        return Logged(records.restored(self.terms))

    def opened(self, tier=1):
        return Logged(records.opened(tier, self.terms))

    def closed(self, tier=1):
        return Logged(records.closed(tier, self.terms))

    def admitted(self, steps, tier=1):
        return Logged(Admitted(records.stamp(tier, self.terms), CLEAN, steps))

    def trial(
        self,
        source,
        text,
        ending="token",
        *,
        tier=0,
        steps=(),
        push=0.01,
        lead=1.0,
        own=b"?",
        **pushes,
    ):
        tokens = [Token(2 + len(word), f" {word}".encode()) for word in text.split()]
        tokens += [END] if ending == "token" else []
        action = Action(np.full((len(steps), 3, 4), push), None, steps)
        instead = tuple(Token(0, own) for step in steps if step < len(tokens))
        reply = Reply(b"r" * 32, tuple(tokens), ending, instead, 3, (0.0,) * len(instead))
        reply = replace(reply, **{"logprobs": (-1.0,) * len(tokens), "carried_push": 0.0} | pushes)
        replay = Replay(leads=(lead,) * len(tokens), fired=(*[len(instead)] * 3, 0))
        stamp, name = records.stamp(tier, self.terms), self.subject.name_of(action)
        trial = Trial(
            stamp, source, name, CLEAN, CLEAN, replay, replay, ReplyFacts.of(reply, action)
        )
        if source == "segment":
            trial = replace(trial, repeated=replay, repeated_reply=reply.digest)
        return Logged(trial, action, reply)

    def segment(self, text, ending="open", **settings):
        return self.trial("segment", text, ending, **settings)


def changed(logged, **fields):
    return logged._replace(event=replace(logged.event, **fields))
