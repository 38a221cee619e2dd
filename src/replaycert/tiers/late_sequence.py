"""A finder's rows when it writes only to late ports. They cost a small part of a pass.

No such write changes what a row holds at the lowest of them, so each reading takes up there. It
computes only the logits that could lead, and keeps what its gradient needs.

The executor's sequence has mostly run these steps already. That only saves a pass: the bits are the
same either way, so what a finder proposes does not depend on which tokens were drafted.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from replaycert.abi.action import Array
from replaycert.engine.rows import Floats, Gradient, Integers, Result, ResumePoint, Rows, Site
from replaycert.engine.token_sequence import StepOutput, TokenSequence, WritesByPort, confirmed
from replaycert.engine.tree import port_writes
from replaycert.model.masks.token_bytes import Mask
from replaycert.tiers import logit_gradients
from replaycert.wire.v1 import Ids

LEADERS = 24
"""So many of a step's best tokens are computed, and so are those that it aims at."""
SAFETY = 1.0
"""The others must trail by so much, even had they risen as far as any that was computed."""


class _LateRow:
    def __init__(self, below: Floats, unwritten: Floats, offsets: Floats) -> None:
        self.below, self.unwritten, self.offsets = below, unwritten, offsets
        self.aims: set[int] = set()
        self.refer_to(self.unwritten)

    def refer_to(self, logits: Floats) -> None:
        """These stand in for the logits that are not computed."""
        count, scores = min(LEADERS, len(logits) - 1), logits + self.offsets
        least = np.partition(scores, -count - 1)[-count - 1]
        self.reference, self._next_best = logits, float(least)
        self._leaders = np.flatnonzero(scores > least)
        self.logits = logits
        """As they were last read."""

    @property
    def tokens(self) -> Integers:
        return np.union1d(self._leaders, np.fromiter(self.aims, np.int64))

    def take(self, tokens: Integers, logits: Floats) -> bool:
        """The logits of its own tokens, among others. Returns whether they are enough."""
        own = self.tokens
        found = logits[np.searchsorted(tokens, own)]
        self.logits = self.reference.copy()
        self.logits[own] = found
        with np.errstate(invalid="ignore"):
            rise = (found - self.reference[own]).max(initial=0)
        return bool(
            self._next_best + rise + SAFETY < (found + self.offsets[own]).max(initial=-np.inf)
        )


class LateSequence:
    def __init__(self, sequence: TokenSequence, said: Ids, earlier: WritesByPort) -> None:
        """`sequence` is the executor's. This one starts at the step after the tokens `said`."""
        start = len(said)
        self._sequence, self._start, self._earlier = sequence.fork(start), start, earlier
        self._state, self._abi = sequence.state, sequence.state.abi.late
        recent = sequence.recent(start, earlier).items()
        self._rows = {
            ids[start:]: self._row(ids, ran.below, ran.logits)
            for ids, ran in recent
            if ids[:start] == said
        }
        """By the tokens from the start up to each step."""
        self.reads_whole_head = False
        self._writes: WritesByPort = {}
        self._saved: tuple[Ids, Integers, Result] | None = None
        """The last differentiable rows: the tokens that they read, and those that got logits."""

    def follow(
        self, ids: list[int], writes: WritesByPort, guess: Callable[[], Ids]
    ) -> Iterator[StepOutput]:
        """As `TokenSequence.follow`."""
        self._writes, self._saved = writes, None
        while True:
            guessed, since = guess(), tuple(ids[self._start :])
            if since not in self._rows:
                self._run_below((*ids, *guessed))
            while since + guessed not in self._rows:
                guessed = guessed[:-1]
            yield from confirmed(self._read((*ids, *guessed), len(ids)), ids, guessed)

    def aim_at(self, ids: Sequence[int], token: int) -> None:
        """Its logit is needed at the step after `ids`."""
        self._rows[tuple(ids[self._start :])].aims.add(token)

    def pull_back(
        self, ids: Sequence[int], wanted: dict[int, Mask], weights: Array
    ) -> Floats:  # [rows of weights, steps through the last wanted, port, hidden]
        """From the leads of some steps. They are counted from the start, as the weights are."""
        count = max(wanted) + 1
        read = tuple(ids[: self._start + count - 1])
        rows = self._rows_through(read)
        needed = np.concatenate([rows[step].tokens for step in wanted])
        saved = self._saved
        if not (saved and saved[0][: len(read)] == read and np.isin(needed, saved[1]).all()):
            saved = self._run_above(read)
        _, tokens, result = saved
        of_logits = np.zeros((len(weights), *result.logits.shape), np.float32)
        with np.errstate(all="ignore"):
            for step, mask in wanted.items():
                own = rows[step].tokens
                places = np.searchsorted(tokens, own)
                slope = logit_gradients.of_lead(
                    result.logits[step, places] + rows[step].offsets[own], mask[own]
                )
                of_logits[:, step, places] = weights[:, step, None] * slope
        pulled = self._state.client.pull_back(*(Gradient(result, each) for each in of_logits))
        return np.array(pulled).swapaxes(1, 2)[:, :count]

    def _rows_through(self, ids: Ids) -> list[_LateRow]:
        return [self._rows[ids[self._start : step]] for step in range(self._start, len(ids) + 1)]

    def _read(self, ids: Ids, first: int) -> Iterator[StepOutput]:
        """The steps from `first` on, each only once it is asked for."""
        first_written = min((n for n in self._writes if n >= self._start), default=len(ids) + 1)
        saved, whole = None, None
        for place, row in list(enumerate(self._rows_through(ids)))[first - self._start :]:
            if self._start + place < first_written:
                yield StepOutput(self._start + place, row.unwritten, ())
                continue
            is_enough = False
            if not self.reads_whole_head:
                saved = saved or self._run_above(ids)
                is_enough = row.take(saved[1], saved[2].logits[place])
            if not is_enough:
                whole = whole or self._state.run(self._above(ids))[0]
                row.refer_to(whole.logits[place])
            yield StepOutput(self._start + place, row.logits, ())

    def _run_below(self, ids: Ids) -> None:
        """A whole pass, for steps that the executor has not run."""
        site, count = Site(self._abi.layers[0]), len(ids) + 1 - self._start
        rows = self._sequence.rows(ids, self._earlier, self._start, count)
        [result] = self._state.run(rows.but(captures=[site]))
        for place, (below, logits) in enumerate(
            zip(result.captured[site], result.logits, strict=True)
        ):
            said = ids[: self._start + place]
            self._rows.setdefault(said[self._start :], self._row(said, below, logits))

    def _row(self, said: Ids, below: Floats, logits: Floats) -> _LateRow:
        return _LateRow(below, logits, self._state.sampler.offsets(said, logits))

    def _run_above(self, ids: Ids) -> tuple[Ids, Integers, Result]:
        tokens = np.unique(np.concatenate([row.tokens for row in self._rows_through(ids)]))
        [result] = self._state.run(self._above(ids).but(logits_of=tokens, differentiable=True))
        self._saved = ids, tokens, result
        return self._saved

    def _above(self, ids: Ids) -> Rows:
        steps, abi = range(self._start, len(ids) + 1), self._abi
        values = np.zeros((len(steps), *abi.shape[1:]), np.float32)
        for step in self._writes.keys() & steps:
            values[step - self._start] = self._writes[step][-abi.ports :]
        below = np.array([row.below for row in self._rows_through(ids)])
        return self._sequence.rows(ids, {}, self._start, len(steps)).but(
            writes=port_writes(values, abi, range(len(steps))),
            midway=ResumePoint(abi.layers[0], below),
        )
