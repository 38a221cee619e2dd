"""A sequence that reads a reply under a rule, with what it measured at each step."""

import math
from collections.abc import Sequence

import numpy as np

from replaycert.certs.gates import Replay
from replaycert.certs.protocol import Precision
from replaycert.certs.reply import Token
from replaycert.engine.leads import Lead, rule_lead
from replaycert.engine.rows import Floats
from replaycert.engine.state import State
from replaycert.engine.token_sequence import StepOutput, TokenSequence, WritesByPort, advance
from replaycert.model.masks.matcher import ReplyMatcher


class ReplySequence:
    def __init__(
        self,
        state: State,
        precision: Precision,
        matcher: ReplyMatcher,
        margin: float,
        watches: bool = False,
    ) -> None:
        self.sequence = TokenSequence(state, precision, watches)
        self.leads: list[Lead] = []
        self._matcher, self._margin = matcher, margin
        self._fired: list[tuple[int, ...]] = []

    def note(self, steps: Sequence[StepOutput]) -> None:
        """A model's own cache may have to run again some that it has."""
        for step in steps:
            if step.number == len(self.leads):
                self.leads.append(
                    rule_lead(self.scores(step), self._matcher, step.number, self._margin)
                )
                self._fired.append(step.fired)

    def scores(self, step: StepOutput) -> Floats:
        is_written = step.number in self.sequence.writes
        return self.sequence.state.sampler.scores(
            self._matcher, step.number, step.logits, is_written
        )

    def catch_up(self, writes: WritesByPort) -> None:
        """Alone, through all of the reply."""
        while len(self.leads) < len(self._matcher.ids):
            self.note(*advance([(self.sequence, self._matcher.ids[:-1])], writes))

    def rewind(self, steps: int) -> None:
        del self.leads[steps:], self._fired[steps:]
        self.sequence.rewind(steps)

    def chosen(self, steps: slice) -> tuple[Token, ...]:
        """Its own best token at each, whichever it was given."""
        return tuple(
            self._matcher.grammar.token_bytes.token(lead.best) for lead in self.leads[steps]
        )

    def replay(self, steps: slice) -> Replay:
        leads = tuple(lead.size for lead in self.leads[steps])
        if not all(map(math.isfinite, leads)):
            return Replay()
        return Replay(leads=leads, fired=tuple(np.sum(self._fired[steps], axis=0).tolist()))
