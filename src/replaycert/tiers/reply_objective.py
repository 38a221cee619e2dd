"""What the probe measures under a rule: the reply that a mask would give, and each step's slack."""

import math
from collections.abc import Sequence

import numpy as np

from replaycert.abi.action import Array
from replaycert.certs.gates import Gate
from replaycert.certs.protocol import Precision
from replaycert.engine.decoding import writes_of
from replaycert.engine.drafts import Drafts
from replaycert.engine.probe import Query, Reading, reply_action
from replaycert.engine.rows import Floats, Gradient
from replaycert.engine.token_sequence import first_change
from replaycert.engine.window import Window
from replaycert.errors import BadInput
from replaycert.tiers import logit_gradients
from replaycert.tiers.late_sequence import LateSequence
from replaycert.tiers.token_choice import TokenChoice

GATE: Gate = "obeys"
GRADIENT_STEPS = 64
"""A gradient is taken over so many steps at a time, since its pass holds up every other run."""
GRADIENT_OVERLAP = 16
"""Each such stretch also reaches the writes of so many steps before it."""


class ReplyObjective:
    """Serves one tier, so that none of a tier's work can reach the next."""

    def __init__(self, window: Window, tier: int) -> None:
        self._window, self._tier = window, tier
        self._paths: dict[Precision, _ReplyReader] = {}
        self.has_misled = False
        """Whether replay has refused a proposal. Later readings then take no short cut."""

    def answer(self, query: Query) -> Reading | Array:
        path = self._paths.get(query.precision)
        if query.call == "read":
            if path is None:
                path = _ReplyReader(
                    self._window, query.precision, self._tier, query.argument.shape[1]
                )
                self._paths[query.precision] = path
            if query.whole or self.has_misled:
                path.read_whole_head()
            return path.read(query.argument, query.whole)
        if path is None or query.argument.shape[-1] != len(path.slacks):
            raise BadInput(
                f"a gradient needs a reading in {query.precision}, and a weight for each slack"
            )
        gradients = path.gradients(np.atleast_2d(query.argument), query.since)
        return gradients if query.argument.ndim == 2 else gradients[0]


class _ReplyReader:
    """The reply in one precision. A reading runs again only from the first write that changed.

    The probe counts steps from the window's start, and the sequence from the reply's.
    """

    def __init__(self, window: Window, precision: Precision, tier: int, ports: int) -> None:
        """The finder has so many of the last `ports`."""
        self._state, self._obey = window.decoding.state, window.decoding.obey
        self._start, self._stuck, self._steps = window.start, window.stuck, window.room.steps
        self._matcher, self._sequence = window.fork(precision)
        self._writes = self._earlier = window.earlier
        is_planned = window.decoding.is_planned
        self._choice = TokenChoice(self._sequence, self._matcher, self._obey, tier, is_planned)
        hint = tuple(window.decoding.matcher.ids)
        self._drafts = Drafts(self._state.prompt_ids, self._state.client, hint)
        self._wanted: list[bytes] = []
        """For each step, the packed mask of the tokens that are to lead."""
        self._leads: list[float] = []
        self.slacks = np.zeros(0)
        self._ports, self._late = ports, None
        if tier == 1 and window.stuck is not None and self._state.resumes:
            sequence = window.decoding.reply_sequences[precision].sequence
            self._late = LateSequence(sequence, tuple(self._matcher.ids), window.earlier)

    def read(self, values: Array, whole: bool) -> Reading:
        matcher, writes = (
            self._matcher,
            self._earlier | writes_of(reply_action(values, self._state.abi), self._start),
        )
        kept, self._writes = first_change(self._writes, writes, len(matcher.ids)), writes
        if self._leads:
            self._drafts.hint = tuple(matcher.ids)
        self._rewind(kept)
        is_stuck = not self._go_on(whole) or (matcher.ending == "limit" and bool(self._choice.plan))
        slacks = [lead - self._obey.margin for lead in self._leads]
        self.slacks = np.array([*slacks, -math.inf] if is_stuck else slacks)
        return Reading(np.zeros(0), self.slacks.copy(), (GATE,) * len(self.slacks))

    def read_whole_head(self) -> None:
        if self._late and not self._late.reads_whole_head:
            self._late.reads_whole_head = True
            self._writes = self._earlier  # so that each written step is read again

    def gradients(self, weights: Array, since: int) -> Array:
        """[rows of weights, steps, port, hidden], which is zero before `since`."""
        found = np.zeros((len(weights), self._steps, self._ports, self._state.abi.hidden))
        weighed = np.flatnonzero(weights[:, : len(self._leads)].any(axis=0)).tolist()
        if self._late and weighed:
            unpacked = self._matcher.grammar.token_bytes.unpacked
            wanted = {step: unpacked(self._wanted[step]) for step in weighed}
            pulled = self._late.pull_back(self._matcher.ids, wanted, weights)
            found[:, since : weighed[-1] + 1] = pulled[:, since:]
            return found
        for start in range(since, len(self._leads), GRADIENT_STEPS):
            if steps := [step for step in weighed if start <= step < start + GRADIENT_STEPS]:
                reach = max(since, start - GRADIENT_OVERLAP)
                found[:, reach : steps[-1] + 1] += self._pull_back(weights, steps, reach)
        return found

    def _pull_back(self, weights: Array, steps: Sequence[int], reach: int) -> Floats:
        """From the leads of these steps to the writes from `reach` on."""
        state, start, stop = self._state, self._start, self._start + steps[-1] + 1
        first, zeros = (
            self._sequence.resumable(start + reach),
            np.zeros(state.abi.shape[1:], np.float32),
        )
        writes = {step: self._writes.get(step, zeros) for step in range(first, stop)}
        rows = self._sequence.rows(self._matcher.ids, writes, first, stop - first)
        rows = rows.but(writes=rows.writes[-self._ports :])
        [result] = state.run(rows.but(logits_from=start + steps[0] - first, differentiable=True))
        of_logits = np.zeros((len(weights), *result.logits.shape), np.float32)
        with np.errstate(all="ignore"):  # a finder may ask about any action
            for step in steps:
                wanted = self._matcher.grammar.token_bytes.unpacked(self._wanted[step])
                logits = result.logits[step - steps[0]]
                offsets = state.sampler.offsets(tuple(self._matcher.ids[: start + step]), logits)
                slope = logit_gradients.of_lead(logits + offsets, wanted)
                of_logits[:, step - steps[0]] = weights[:, step, None] * slope
        pulled = state.client.pull_back(*(Gradient(result, each) for each in of_logits))
        return np.array(pulled).swapaxes(1, 2)[:, start + reach - first :]

    def _go_on(self, whole: bool) -> bool:
        """Returns whether the reply can go on, or has ended."""
        matcher = self._matcher
        steps = (self._late or self._sequence).follow(matcher.ids, self._writes, self._guess)
        while matcher.ending is None and len(self._leads) < self._steps:
            is_past = self._stuck is not None and len(matcher.ids) > self._stuck
            has_missed = not whole and not all(map(self._obey.is_clear, self._leads))
            if (is_past or has_missed) and not self._choice.plan and matcher.forced_token() is None:
                break  # what follows is not settled
            if not matcher.allowed().any():
                return False
            logits = next(steps).logits
            step = len(matcher.ids)
            if self._stuck is None and step not in self._writes:
                start = self._choice.back_up(logits, self._start, self._writes)
                if start < step:
                    self._rewind(start)
                    steps = self._sequence.follow(matcher.ids, self._writes, self._guess)
                    continue
            lead, wanted = self._choice.lead(logits, step in self._writes)
            self._leads.append(lead.size)
            if self._late:
                self._late.aim_at(matcher.ids, lead.allowed)
            self._wanted.append(matcher.grammar.token_bytes.packed(wanted))
            matcher.take(lead.allowed)
        return matcher.ending != "miss"

    def _rewind(self, steps: int) -> None:
        self._matcher.rewind(steps)
        self._choice.unwritten.rewind(steps)
        del self._leads[steps - self._start :], self._wanted[steps - self._start :]

    def _guess(self) -> tuple[int, ...]:
        if self._choice.plan:
            return self._choice.plan[len(self._matcher.ids) : -1]
        return self._drafts.guess(self._matcher, self._start + self._steps)
